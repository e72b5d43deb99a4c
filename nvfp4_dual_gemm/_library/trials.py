"""A random problem for each binary, and how far its result may lie from the CPU's.

`check --library` and the check at first load both run these. Each operation has a line in _TRIALS.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from . import arithmetic, cpu, slabs
from .binaries import FORMATS, FP8, SLABS, Binary
from .entry import Launch
from .kernels import Kernels
from .layout import GROUP, block

# (M, N, K). The first wraps every ring of stages, and ends inside one. The second has several tiles
# each way, and whole blocks of scales. The third's tokens end in their second block. The last
# reaches the kernels that take only a few tokens.
SHAPES = ((41, 128, 2112), (384, 320, 128), (150, 64, 64), (1, 320, 576))
EXPERTS, TOP = 4, 2
_PAST_PAIRWISE = 257  # As a top: one more than kMostTerms of csrc/kernels/pairwise/tile.cuh.
_NUDGE = 2.0**-17


@dataclass(frozen=True)
class Trial:
    operator: str  # Its name in cpu.py and kernels.py.
    arguments: tuple[Any, ...]

    @cached_property
    def expected(self) -> Any:
        return getattr(cpu, self.operator)(*self.arguments)

    def mismatch(self, kernels: Kernels, device: torch.device) -> str | None:
        """Runs it there, and says what is wrong with the result, if anything is."""
        moved = [each.to(device) if isinstance(each, Tensor) else each for each in self.arguments]
        result = getattr(kernels, self.operator)(*moved)
        return self.compare(result.cpu() if isinstance(result, Tensor) else _on_cpu(result))

    def compare(self, result: Any) -> str | None:
        return describe_errors(result.float(), self.expected.float(), self.allowed())

    def allowed(self) -> Tensor:
        """A step of the output's type, and one of a typical output for the sums that cancel."""
        sizes = self.expected.float().abs()
        return torch.finfo(self.expected.dtype).eps * (sizes + sizes.square().mean().sqrt())


class ExactTrial(Trial):
    """Each of several outputs must have the CPU's bytes."""

    def compare(self, result: Any) -> str | None:
        for number, pair in enumerate(zip(result, self.expected, strict=True)):
            got, right = (output.view(torch.uint8).int() for output in pair)
            if errors := describe_errors(got, right, 0):
                return f"in the bytes of result {number}, {errors}"
        return None


class Fp8Trial(Trial):
    def allowed(self) -> Tensor:
        """An expert's hidden value that rounds the other way in E4M3 moves by a sixteenth."""
        return super().allowed() * (32 if self.operator == "fp8_experts" else 2)


class SlabTrial(Trial):
    """A product, cut into the smallest slabs."""

    def mismatch(self, kernels: Kernels, device: torch.device) -> str | None:
        def launcher(binary: Binary, device: torch.device) -> Launch:
            return partial(slabs.by_slabs, kernels.launcher(SLABS[binary.tokens], device), 0)

        return super().mismatch(Kernels(device.type, launcher), device)


class RoundingTrial(Trial):
    """Hidden values are rounded to NVFP4 on the way, where their last bit can change a code.

    So a row may also be off by as much as it moves on the CPU when they all change by a few ulp.
    """

    up_factor = 8  # Its place among the arguments.

    def values(self, result: Any) -> Tensor:
        return result.float()

    def compare(self, result: Any) -> str | None:
        return describe_errors(
            self.values(result), self.values(self.expected), self.allowed() + self.sway
        )

    @cached_property
    def sway(self) -> Tensor:
        def nudged(by: float) -> Tensor:
            arguments = list(self.arguments)
            arguments[self.up_factor] = arguments[self.up_factor] * by
            return self.values(getattr(cpu, self.operator)(*arguments)) - self.values(self.expected)

        return (nudged(1 + _NUDGE).abs() + nudged(1 - _NUDGE).abs()).amax(dim=1, keepdim=True)


class EncodingTrial(RoundingTrial):
    """The rounded hidden values are the result."""

    up_factor = 7

    def compare(self, result: Any) -> str | None:
        is_padding = block(torch.ones_like(result[0][:, :: GROUP // 2])) == 0
        if result[1].view(torch.uint8)[is_padding].any():
            return "the padding of the scales is not zero"
        return super().compare(result)

    def values(self, result: Any) -> Tensor:
        codes, scales, row_factors = result
        return arithmetic.dequantize(codes, scales) * row_factors[:, None]

    def allowed(self) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device="cpu")


def describe_errors(got: Tensor, right: Tensor, allowed: Tensor | float) -> str | None:
    places = (~((got - right).abs() <= allowed)).nonzero()
    if not len(places):
        return None
    first, low, high = (tuple(t.tolist()) for t in (places[0], *places.aminmax(dim=0)))
    return (
        f"{len(places)} of {right.numel()} values are wrong, between {low} and {high}: "
        f"that at {first} is {got[first].item():.6g}, but should be {right[first].item():.6g}"
    )


def _on_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.cpu() for each in tensors]


class Draw:
    """Random CPU tensors, whatever torch's defaults are, and without touching its generator."""

    def __init__(self, binary: Binary) -> None:
        self.is_packed = binary.tokens == FORMATS[torch.uint8]
        self.dtype = torch.float16 if binary.tokens == FORMATS[torch.float16] else torch.bfloat16
        self._options: Any = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, shape, dtype=dtype, **self._options)

    def factors(self, size: float, *shape: int) -> Tensor:
        return (torch.rand(shape, dtype=torch.float32, **self._options) + 0.5) * size

    def tokens(self, *shape: int) -> Tensor:
        """They fit bf16, so that no setting of torch's matmul precision moves the CPU's result."""
        return torch.randn(shape, dtype=torch.bfloat16, **self._options).to(self.dtype)

    def matrix(self, *shape: int) -> tuple[Tensor, Tensor]:
        """Codes, and blocked scales from 1/4 to 3/2. The values have a size of about 2.5."""
        *rows, k = shape
        codes = self.integers(0, 256, *rows, k // 2, dtype=torch.uint8)
        return codes, block(self.integers(10, 16, *rows, k // GROUP, dtype=torch.uint8) * 4)

    def weights(self, *shape: int) -> tuple[Tensor, Tensor, Tensor]:
        """With factors that keep a product's outputs at the size of its inputs."""
        return *self.matrix(*shape), self.factors(0.4 / shape[-1] ** 0.5, *shape[:-2])

    def first_operand(self, m: int, k: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self.is_packed:
            return *self.matrix(m, k), self.factors(0.4, m)
        return self.tokens(m, k), None, None

    def routing(self, tokens: int, top: int) -> tuple[Tensor, Tensor]:
        """Expert 1 has every token and expert 2 has none. Some ids are out of range."""
        ids = self.integers(-1, EXPERTS + 1, tokens, top, dtype=torch.int64)
        ids[:, 0] = 1
        return ids.where(ids != 2, 0), self.factors(1 / top, tokens, top)


def _gemm(draw: Draw, m: int, n: int, k: int) -> list[Trial]:
    (a, sfa, rows), (b, sfb, alpha) = draw.first_operand(m, k), draw.weights(n, k)
    alphas = alpha * draw.factors(1, n)
    return [Trial("gemm", (a, b, sfa, sfb, alphas, 1.0, rows, draw.tokens(n), draw.dtype))]


def _gated_gemm(draw: Draw, m: int, n: int, k: int, limit: float | None = 2.0) -> list[Trial]:
    a, sfa, rows = draw.first_operand(m, k)
    (b1, sfb1, alpha1), (b2, sfb2, alpha2) = draw.weights(n, k), draw.weights(n, k)
    operands = a, b1, b2, sfa, sfb1, sfb2, alpha1, alpha2, 1.0, 1.0, rows
    return [Trial("gated_gemm", (*operands, "silu", limit, draw.dtype))]


def _slabs(draw: Draw, m: int, n: int, k: int) -> list[Trial]:
    both = *_gemm(draw, m, n, k), *_gated_gemm(draw, m, n, k)
    return [SlabTrial(trial.operator, trial.arguments) for trial in both]


def _experts(draw: Draw, m: int, n: int, k: int, gated: bool) -> list[Trial]:
    """A lone token's pairs are not sorted. Their number decides which of two kernels takes them."""
    gate = draw.weights(EXPERTS, n, k) if gated else (None,) * 3
    stacks = *gate, *draw.weights(EXPERTS, n, k), *draw.weights(EXPERTS, k, n)
    options = 0, "silu" if gated else "relu2", None, 0
    return [
        Trial("experts", (draw.tokens(m, k), *draw.routing(m, top), *stacks, *options))
        for top in ((TOP, _PAST_PAIRWISE) if m == 1 else (TOP,))
    ]


def _quantized_gated_gemm(draw: Draw, m: int, n: int, k: int) -> list[Trial]:
    (plain,) = _gated_gemm(draw, m, n, k, limit=None)  # A clamp would hide the nudge.
    return [EncodingTrial("quantized_gated_gemm", (*plain.arguments, draw.factors(0.002)))]


def _quantized_experts(draw: Draw, m: int, n: int, k: int, gated: bool) -> list[Trial]:
    """Expert 0 has no fixed factors."""
    plain = _experts(draw, m, n, k, gated)[0]
    gate, up, down = inputs = [draw.factors(size, EXPERTS) for size in (0.002, 0.002, 0.01)]
    for factors in inputs:
        factors[0] = 0
    arguments = *plain.arguments, gate if gated else None, up, down
    return [RoundingTrial("quantized_experts", arguments)]


def _quantize(draw: Draw, m: int, n: int, k: int) -> list[Trial]:
    x, factor = draw.tokens(m, k), draw.factors(0.002)
    return [
        ExactTrial("quantize", (x, factor, 1.0)),
        ExactTrial("quantize_tokens", (x, None, None)),
        ExactTrial("quantize_tokens", (x.half(), factor, None)),
    ]


_TRIALS: dict[str, Callable[[Draw, int, int, int], list[Trial]]] = {
    "gemm": _gemm,
    "gated_gemm": _gated_gemm,
    "experts": partial(_experts, gated=True),
    "ungated_experts": partial(_experts, gated=False),
    "quantize": _quantize,
    "slabs": _slabs,
    "quantized_gated_gemm": _quantized_gated_gemm,
    "quantized_experts": partial(_quantized_experts, gated=True),
    "quantized_ungated_experts": partial(_quantized_experts, gated=False),
}


def trials(binary: Binary, shape: Sequence[int]) -> list[Trial]:
    """Of M tokens and weights of N x K. Experts also map those N values back to K."""
    drawn = _TRIALS[binary.operation.removeprefix("fp8_")](Draw(binary), *shape)
    if binary in FP8.values():
        return [Fp8Trial(f"fp8_{trial.operator}", trial.arguments) for trial in drawn]
    return drawn
