"""Many 16-bit tokens where Hopper's kernel is not: by slabs and cuBLAS, or on the tall kernel."""

import subprocess
import sys
from functools import partial

import pytest
import torch

import products
from nvfp4_dual_gemm import _jit, _paths
from nvfp4_dual_gemm._library import checking, gpu, slabs, trials
from nvfp4_dual_gemm._library.binaries import OPERATIONS, SLABS, Binary
from nvfp4_dual_gemm._library.kernels import Kernels

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
both_types = pytest.mark.parametrize("tokens", SLABS)
both_products = pytest.mark.parametrize("operation", ["gemm", "gated_gemm"])


@pytest.mark.parametrize("tokens", ["Bfloat16", pytest.param("Float16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(1, 8, 64), (131, 328, 320)], ids=str)
def test_in_the_emulator(tokens, shape):
    for trial in trials.trials(SLABS[tokens], shape):
        assert trial.mismatch(products.kernels(80), CPU) is None


@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize("shape", [(700, 1000, 512), (130, 4104, 64), (5000, 8, 128)], ids=str)
def test_slabs_cover_the_output_once_within_their_scratch(shape, sides):
    (m, n, k), budget = shape, 1 << 19
    out, a = torch.zeros(m, n), torch.zeros(m, k, dtype=torch.bfloat16)

    def step(_, tensors):
        *_, sums, to = tensors
        size = (to if sums is None else sums).untyped_storage().nbytes()
        assert size <= budget
        to.add_(1)

    slabs.by_slabs(step, budget, b"", (a, a, a if sides == 2 else None, out))
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("target", "capability", "binary", "takes"),
    [
        ("100a", (10, 0), Binary("gemm", "Bfloat16"), True),
        ("compute_80", (9, 0), Binary("gated_gemm", "Float16"), True),
        ("90a", (9, 0), Binary("gemm", "Bfloat16"), False),
        ("89", (8, 9), Binary("gemm", "Bfloat16"), False),
        ("100a", (10, 0), Binary("gemm", "Nvfp4"), False),
        ("100a", (10, 0), Binary("experts", "Bfloat16"), False),
    ],
)
def test_who_takes_slabs(monkeypatch, target, capability, binary, takes):
    monkeypatch.setenv("NVFP4_TARGET", target)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert (slabs.least_tokens(binary, CUDA) is not None) == takes


@pytest.fixture
def kernels(monkeypatch):
    """The library's, built for any GPU. It notes the `products` that cuBLAS computes."""
    monkeypatch.setenv("NVFP4_TARGET", _jit.PTX_TARGET)
    monkeypatch.setitem(slabs._LEAST_TOKENS, torch.cuda.get_device_capability(), 256)
    monkeypatch.setattr(slabs, "SCRATCH_BYTES", 1 << 20)
    kernels, multiply = Kernels("cuda", gpu.KERNELS.launcher), slabs._multiply
    kernels.products = []
    monkeypatch.setattr(slabs, "_multiply", lambda *a: kernels.products.append(multiply(*a)))
    return kernels


@pytest.mark.gpu
@both_types
@pytest.mark.parametrize("operation", [*OPERATIONS, "slabs"])
def test_every_config_on_a_gpu(kernels, operation, tokens):
    for shape in (*trials.SHAPES, (1500, 1984, 576)):
        outcomes = list(checking.check(checking.Gpu(CUDA), Binary(operation, tokens), shape))
        assert [each for each in outcomes if each.error or not each.served_by] == []


@pytest.mark.gpu
@both_types
@both_products
@pytest.mark.parametrize("m", [255, 777])
def test_many_tokens_go_by_slabs(kernels, operation, tokens, m):
    (trial,) = trials.trials(Binary(operation, tokens), (m, 1096, 1088))
    with torch.autocast("cuda"):
        assert trial.mismatch(kernels, CUDA) is None
    assert bool(kernels.products) == (m >= 256)


def on_the_gpu(kernels, trial):
    a, *rest = (x.cuda() if isinstance(x, torch.Tensor) else x for x in trial.arguments)
    return a, lambda a: getattr(kernels, trial.operator)(a, *rest)


@pytest.mark.gpu
@both_products
def test_a_captured_graph_follows_new_tokens(kernels, operation):
    (trial,) = trials.trials(Binary(operation, "Bfloat16"), (300, 520, 1088))
    a, layer = on_the_gpu(kernels, trial)
    x, graph = torch.zeros(300, 1096, dtype=a.dtype, device=CUDA)[:, 8:], torch.cuda.CUDAGraph()
    layer(x.detach().requires_grad_())
    with torch.cuda.graph(graph):
        out = layer(x)
    x.copy_(a), graph.replay()
    assert trial.compare(out.cpu()) is None and kernels.products


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["layer(x[:1])", "prepare(operations=['gemm'])"])
def test_the_first_slab_may_be_inside_a_capture(monkeypatch, start):
    monkeypatch.setenv("NVFP4_TARGET", _jit.PTX_TARGET)
    script = f"""if True:
        import torch
        from nvfp4_dual_gemm import NVFP4Linear, prepare
        layer = NVFP4Linear.from_linear(torch.nn.Linear(512, 512)).cuda()
        x = torch.randn(4096, 512, dtype=torch.bfloat16, device="cuda")
        {start}
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(x)
        graph.replay()
        torch.testing.assert_close(out.cpu(), layer.cpu()(x.cpu()))
    """
    subprocess.run([sys.executable, "-c", script], cwd=_paths.ROOT, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "setting",
    [
        torch.use_deterministic_algorithms,
        partial(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation"),
    ],
    ids=["deterministic", "fp16_sums"],
)
def test_settings_of_torchs_matmul_change_nothing(kernels, setting):
    (trial,) = trials.trials(Binary("gemm", "Float16"), (300, 520, 1088))
    setting(True)
    try:
        assert trial.mismatch(kernels, CUDA) is None
    finally:
        setting(False)
