"""The library's gated_gemm and gemm on random data, against float64, mostly in the emulator."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

import cases
import reference
from benchmarks.fit.forcing import forcing
from nvfp4_dual_gemm._library.binaries import Binary
from nvfp4_dual_gemm.emulator import api, library

SOFTWARE_WGMMA = Path(__file__).with_name("software_wgmma")
DTYPES = {"Nvfp4": torch.float16, "Float16": torch.float16, "Bfloat16": torch.bfloat16}


def call(source, arguments, arch, include=(), also=(), **options):
    """`api.call` in strict mode, but for one departure on Hopper.

    There CTAs signal each other at CTA scope, as CUTLASS's do: a wider release costs a GPU-wide
    fence. `also` names any that one kernel alone makes. wgmma is done in software.
    """
    if arch != 90:
        return api.call(source, arguments, arch=arch, include=include, **options)
    with warnings.catch_warnings():
        for departure in ("cta-scope", *also):
            warnings.filterwarnings("ignore", rf"\[{departure}\]")
        report = api.call(
            source,
            arguments,
            arch=arch,
            include=[SOFTWARE_WGMMA, *include],
            strict=False,
            **options,
        )
    assert set(report.departures) <= {"cta-scope", *also}, report.departures
    return report


def kernels(arch, config=None, variant=None, **options):
    """The library's operators on an emulated GPU. `variant` replaces the one that is chosen."""

    def call_and_overrule(source, arguments, **options):
        report = call(source, arguments, **options)
        gpu.decision.variant = variant or gpu.decision.variant
        return report

    gpu = library.EmulatedKernels(config or "", call_and_overrule, arch=arch, **options)
    return gpu


@dataclass(frozen=True)
class Product:
    name: str  # gated_gemm or gemm.
    tokens: str  # A key of DTYPES.
    arch: int | None  # None is the GPU present.

    def __str__(self):
        return f"{self.name}-{self.tokens}-" + (f"sm{self.arch}" if self.arch else "gpu")

    def config_names(self):
        include = [SOFTWARE_WGMMA] if self.arch == 90 else []
        return library.config_names(Binary(self.name, self.tokens), arch=self.arch, include=include)

    def run(self, arguments, config=None, **options):
        """Takes CPU tensors, of which the last is the output, and returns that."""
        if self.arch:
            gpu = kernels(self.arch, config, **options)
        else:
            gpu = forcing(config or "", options.get("variant"))
            arguments = [x.cuda() if isinstance(x, torch.Tensor) else x for x in arguments]
        getattr(gpu, self.name)(*arguments)
        return arguments[-1].cpu()

    def check(
        self,
        m,
        n,
        k,
        *,
        config=None,
        dtype=None,
        alphas=(1.0, 1.0),
        row_factors=False,
        gelu=False,
        limit=math.inf,
        bias=False,
        magnitude=1.0,
        **options,
    ):
        """Runs one call and returns c. Each alpha is a float or a tensor.

        `magnitude` multiplies 16-bit tokens, and `options` go to `api.call`.
        """
        generator = torch.Generator().manual_seed(m + n + k)
        data = cases.random_data(m, n, k, seed=m + n + k)
        codes = [cases.bits(t)[..., 0] for t in data[:3]]
        values = [reference.decode(codes[i], cases.bits(data[3 + i])[..., 0]) for i in range(3)]
        scales = [cases.bits(t)[..., 0].permute(2, 4, 0, 1, 3).flatten() for t in data[6:9]]
        if self.tokens != "Nvfp4":
            wide = torch.randn(m, k + 8, generator=generator) * magnitude / k**0.25
            codes[0], scales[0] = wide.to(DTYPES[self.tokens])[:, :k], None
            values[0] = codes[0].double()

        c = torch.full((m, n), torch.nan, dtype=dtype or DTYPES[self.tokens])
        rows = torch.rand(m, generator=generator) + 0.5 if row_factors else None
        biases = torch.randn(n, generator=generator).to(c.dtype) if bias else None
        tensors = [alpha if isinstance(alpha, torch.Tensor) else None for alpha in alphas]
        floats = [1.0 if isinstance(alpha, torch.Tensor) else float(alpha) for alpha in alphas]
        if self.name == "gemm":
            arguments = *codes[:2], *scales[:2], tensors[0], floats[0], rows, biases, c.dtype, c
        else:
            gate = "gelu_tanh" if gelu else "silu", limit
            arguments = *codes, *scales, *tensors, *floats, rows, *gate, c.dtype, c
        c = self.run(arguments, config, **options)

        a = values[0] * rows[:, None] if row_factors else values[0]
        x, y = (alpha * (a @ b.T) for alpha, b in zip(alphas, values[1:], strict=True))
        if self.name == "gemm":
            expected = x + biases.double() if bias else x
        else:
            x = x.clamp(max=limit)
            argument = (8 / math.pi) ** 0.5 * (x + 0.044715 * x**3) if gelu else x
            expected = x * argument.sigmoid() * y.clamp(-limit, limit)
        # One rounding to the output's type, and a little for the fp32 sums.
        rtol, atol = torch.finfo(c.dtype).eps / 2 + 1e-4, 2e-5 * expected.square().mean().sqrt()
        assert expected.any()
        torch.testing.assert_close(c.double(), expected, rtol=rtol, atol=atol.item())
        return c
