"""dual_gemm, gemm and to_blocked: results, and their standing as torch operators."""

import subprocess
import sys
import threading

import pytest
import torch
from library_data import Problem, assert_close, bits, nans, randn, random_matrix, same_bits, unblock
from torch.utils._python_dispatch import TorchDispatchMode

import cases
from nvfp4_dual_gemm import dequantize, dual_gemm, gemm, quantize, to_blocked

DTYPES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("shape", [(1, 4), (128, 16), (129, 5), (464, 180), (0, 4), (8, 0)])
def test_to_blocked_places_each_scale_and_pads_with_zeros(shape, device):
    scales = torch.randint(1, 127, shape, dtype=torch.uint8).view(torch.float8_e4m3fn)
    blocked = to_blocked(scales.to(device))
    assert blocked.shape == (-(-shape[0] // 128) * -(-shape[1] // 4) * 512,)
    assert same_bits(unblock(blocked, *shape), scales)
    assert bits(blocked).count_nonzero() == scales.numel()


@pytest.mark.parametrize("scales", [torch.ones(8, 4), torch.ones(512, dtype=torch.uint8)])
def test_to_blocked_refuses_other_tensors(scales):
    with pytest.raises(RuntimeError, match=r"scales must be a \(rows, K/16\) matrix"):
        to_blocked(scales)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 8, 64), (33, 464, 576), (257, 256, 2880)], ids=str)
def test_result(shape, dtype, device):
    problem = Problem(*shape, device)
    output = dual_gemm(*problem.operands, out_dtype=dtype)
    assert output.dtype == dtype
    assert_close(output, problem.expected())

    out = nans(*shape[:2], dtype=dtype, device=device)
    packed = [t.view(torch.float4_e2m1fn_x2) for t in problem.operands[:3]]
    assert dual_gemm(*packed, *problem.operands[3:], out_dtype=dtype, out=out) is out
    assert same_bits(out, output)
    assert out._version == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize("factors", [(0.01, 0.1), (0.1, 0.01)], ids=str)
def test_each_factor_goes_to_its_own_product(factors, as_tensors, dtype, device):
    problem = Problem(130, 136, 256, device)
    codes, scales = problem.matrices[0]
    problem.matrices[0] = codes, (scales.float() * 64).to(scales.dtype)  # So that SiLU still bends.
    problem.operands[3] = to_blocked(problem.matrices[0][1].to(device))
    alpha1, alpha2 = torch.tensor(factors, device=device) if as_tensors else factors
    output = dual_gemm(*problem.operands, alpha1=alpha1, alpha2=alpha2, out_dtype=dtype)
    assert_close(output, problem.expected(*factors))
    with pytest.raises(AssertionError):
        assert_close(output, problem.expected(*reversed(factors)))


def test_bf16_holds_what_overflows_fp16(device):
    problem = Problem(8, 64, 64, device)
    output = dual_gemm(*problem.operands, alpha2=2.0**30, out_dtype=torch.bfloat16)
    assert_close(output * 2.0**-30, problem.expected())


FORMATS = pytest.mark.parametrize("dtype", [None, *DTYPES], ids=["nvfp4", "fp16", "bf16"])


def test_the_output_is_fp16_unless_a_is_bf16():
    for dtype in (None, *DTYPES):
        problem = Problem(1, 8, 64, "cpu", dtype=dtype)
        assert dual_gemm(*problem.operands).dtype == (dtype or torch.float16)
        assert gemm(*problem.single).dtype == (dtype or torch.float16)


@FORMATS
@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gates(activation, limit, dtype, device):
    problem = Problem(33, 136, 256, device, dtype=dtype)
    output = dual_gemm(*problem.operands, alpha2=0.5, activation=activation, limit=limit)
    assert_close(output, problem.expected(1, 0.5, activation=activation, limit=limit))


@FORMATS
@pytest.mark.parametrize("out_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 8, 64), (130, 264, 576), (3, 8, 0), (0, 8, 64)], ids=str)
def test_gemm(shape, out_dtype, dtype, device):
    problem, out = Problem(*shape, device, dtype=dtype), nans(*shape[:2], device=device)
    bias, alpha = randn(shape[1], dtype=out_dtype), torch.tensor(0.5, device=device)
    assert_close(gemm(*problem.single, out_dtype=out_dtype), problem.product())
    out = out.to(out_dtype)
    gemm(*problem.single, alpha=alpha, bias=bias.to(device), out_dtype=out_dtype, out=out)
    assert_close(out, problem.product() / 2 + bias)


@FORMATS
@pytest.mark.parametrize("m", [1, 130])
def test_gemm_with_a_factor_for_each_column(m, dtype, device):
    problem, factors = Problem(m, 264, 192, device, dtype=dtype), torch.linspace(-1, 2, 264)
    assert_close(gemm(*problem.single, alpha=factors.to(device)), problem.product() * factors)


@pytest.mark.parametrize("power", [-100, 100])
def test_bf16_activations_keep_their_whole_range(power, device):
    problem = Problem(9, 72, 128, device, dtype=torch.bfloat16)
    problem.operands[0] = problem.operands[0] * 2.0**power
    alphas = {"alpha1": 2.0**-power, "alpha2": 2.0**-power}
    assert_close(dual_gemm(*problem.operands, **alphas), problem.expected())
    assert_close(gemm(*problem.single) * 2.0**-power, problem.product())


@pytest.mark.parametrize("m", [1, 130])
def test_the_largest_bf16_tokens_that_the_manual_allows(m, device):
    k = 256
    codes = torch.full((8, k // 2), 0x77, dtype=torch.uint8, device=device)  # All 6.
    scales = to_blocked(torch.full((8, k // 16), 448.0, device=device).to(torch.float8_e4m3fn))
    x = torch.full((m, k), 1e35 / k, dtype=torch.bfloat16, device=device)
    output = gemm(x, codes, None, scales, alpha=2.0**-20)
    assert_close(output * 2.0**-100, x.cpu().double()[:, :8] * k * 2688 * 2.0**-120)


@pytest.mark.parametrize(
    "relay",
    [
        lambda t: t.repeat(1, 2)[:, :128],
        lambda t: torch.nn.functional.pad(t, (1, 7))[:, 1:129],
        lambda t: torch.nn.functional.pad(t, (0, 4))[:, :128],
        lambda t: t.T.contiguous().T,
        lambda t: t[:1].expand(9, 128),
    ],
    ids=["gaps", "misaligned", "odd_row_stride", "transposed", "broadcast"],
)
def test_16_bit_activations_in_any_memory_layout(relay, device):
    problem = Problem(9, 72, 128, device, dtype=torch.bfloat16)
    problem.x, problem.operands[0] = relay(problem.x), relay(problem.operands[0])
    assert_close(dual_gemm(*problem.operands), problem.expected())


@FORMATS
def test_factors_meet_the_sums_before_each_other(dtype, device):
    problem = Problem(8, 64, 64, device, dtype=dtype)
    large = {"alpha1": 2.0**36, "alpha2": 2.0**36, "out_dtype": torch.bfloat16}
    output = dual_gemm(*problem.operands, **large)
    assert_close(output * 2.0**-72, problem.expected(2.0**36, 2.0**36) * 2.0**-72)
    problem.operands[0].zero_()
    assert (dual_gemm(*problem.operands, alpha1=1e30, alpha2=1e30) == 0).all()


@pytest.mark.parametrize("case", cases.CASES, ids=cases.name_of)
def test_case(case, device):
    def kernel(data):
        for batch, out in enumerate(data[9].unbind(-1)):
            scales = [cases.bits(t)[..., batch].permute(2, 4, 0, 1, 3).flatten() for t in data[6:9]]
            dual_gemm(*(t[..., batch] for t in data[:3]), *scales, out=out)
        return data[9]

    case(kernel, device)


def test_a_limit_in_a_tensor_is_read_at_each_call(device):
    problem, limit = Problem(8, 64, 64, device), torch.zeros(())
    outputs = [dual_gemm(*problem.operands, limit=limit.fill_(value)) for value in (0.25, 2.0)]
    assert same_bits(outputs[1], dual_gemm(*problem.operands, limit=2.0))
    assert not same_bits(*outputs)
    assert_close(outputs[1], problem.expected(limit=2.0))


def test_a_factor_of_another_type_is_refused():
    with pytest.raises(TypeError, match="alpha2 must be a tensor or a float, but is '1'"):
        dual_gemm(*Problem(1, 8, 64, "cpu").operands, alpha2="1")


def test_autocast_changes_nothing(device):
    problem = Problem(8, 64, 256, device)
    with torch.autocast(device, torch.bfloat16):
        output = dual_gemm(*problem.operands)
    assert same_bits(output, dual_gemm(*problem.operands))
    assert_close(output, problem.expected())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["nvfp4", "bf16"])
def test_opcheck(dtype, device):
    """On bytes, since opcheck compares its inputs with operators that the small floats lack."""
    operands = Problem(33, 72, 128, device, dtype=dtype).operands
    a, b1, b2, sfa, sfb1, sfb2 = (
        t.view(torch.uint8) if t is not None and t.element_size() == 1 else t for t in operands
    )
    out, half = torch.zeros(33, 72, dtype=torch.half, device=device), torch.full((), 0.5).to(device)
    rows = None if dtype else torch.rand(33, device=device)
    dual = a, b1, b2, sfa, sfb1, sfb2, half, None, 1.0, 0.25
    calls = {
        "gated_gemm": (*dual, rows, "gelu_tanh", 3.0, out.dtype),
        "gemm": (a, b1, sfa, sfb1, half, 2.0, rows, out[0] + 1, out.dtype),
    }
    for name, arguments in calls.items():
        for suffix, extra in (("", ()), ("_out", (out,))):
            operator = getattr(torch.ops.nvfp4_dual_gemm, name + suffix).default
            report = torch.library.opcheck(operator, (*arguments, *extra))
            assert set(report.values()) == {"SUCCESS"}


def test_a_dispatch_mode_sees_the_operator(device):
    """Under one such as FakeTensorMode, a kernel would be given an output with no memory."""
    problem, seen = Problem(8, 64, 64, device), []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    with Watching():
        output = dual_gemm(*problem.operands)
    assert seen == [torch.ops.nvfp4_dual_gemm.gated_gemm.default]
    assert_close(output, problem.expected())


def test_float_factors_may_vary_under_fullgraph(device):
    problem, x = Problem(8, 64, 64, device), randn(8, 64).to(device)

    def every_factor(value):
        codes, scales = quantize(x, value)
        return (
            dual_gemm(*problem.operands, alpha1=value, alpha2=value),
            gemm(*problem.single, alpha=value),
            dequantize(codes, scales, value),
        )

    compiled = torch.compile(every_factor, fullgraph=True, backend="aot_eager")
    for i in range(1, 13):
        for output, expected in zip(compiled(i / 7), every_factor(i / 7), strict=True):
            assert expected.any() and same_bits(output, expected)


def test_compiles_to_one_graph_for_any_m(device):
    @torch.compile(fullgraph=True, dynamic=True)
    def both_forms(operands, alpha, out):
        dual_gemm(*operands, alpha1=alpha, alpha2=0.25, out=out)
        return dual_gemm(*operands, alpha1=0.25, alpha2=alpha, out_dtype=torch.bfloat16)

    for m in (33, 130):
        problem, out = Problem(m, 72, 128, device), nans(m, 72, device=device)
        operands = [t.view(torch.float4_e2m1fn_x2) for t in problem.operands[:3]]
        output = both_forms(operands + problem.operands[3:], torch.tensor(0.5, device=device), out)
        assert_close(out, problem.expected(0.5, 0.25))
        assert_close(output, problem.expected(0.25, 0.5))


@pytest.mark.gpu
def test_follows_the_current_stream_without_waiting():
    problem = Problem(128, 256, 512, "cuda")
    a, *others = problem.operands
    dual_gemm(a, *others)
    late, alpha = torch.zeros_like(a), torch.zeros((), device="cuda")
    out, side = nans(128, 256, device="cuda"), torch.cuda.Stream()
    late.copy_(late), alpha.fill_(0), torch.cuda._sleep(1)  # Loading a kernel may synchronise.
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        late.copy_(a), alpha.fill_(0.5)
        dual_gemm(late, *others, alpha1=alpha, out=out)
    assert not side.query()
    side.synchronize()
    assert_close(out, problem.expected(0.5))


@pytest.mark.gpu
def test_a_captured_graph_follows_new_inputs():
    problem, alpha = Problem(128, 256, 512, "cuda"), torch.ones((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = dual_gemm(*problem.operands, alpha2=alpha)
    for seed in (10, 20):
        problem.matrices[0] = codes, scales = random_matrix(128, 512, seed)
        problem.operands[0].copy_(codes)
        problem.operands[3].copy_(to_blocked(scales))
        alpha.fill_(1 / seed)
        graph.replay()
        assert_close(output, problem.expected(1, 1 / seed))


@pytest.mark.gpu
def test_first_call_on_a_new_thread():
    problem, out = Problem(8, 64, 64, "cuda"), nans(8, 64, device="cuda")
    thread = threading.Thread(target=lambda: dual_gemm(*problem.operands, out=out))
    thread.start()
    thread.join()
    assert_close(out, problem.expected())


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device_not_the_current_one():
    problem = Problem(8, 64, 64, "cuda:1")
    assert_close(dual_gemm(*problem.operands), problem.expected())
    with pytest.raises(RuntimeError, match="sfb2 must be on a's device, cuda:1, but is on cuda:0"):
        dual_gemm(*problem.operands[:5], problem.operands[5].to("cuda:0"))


def test_works_on_a_cpu_with_no_build_and_no_extra(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    script = """
import sys
import nvfp4_dual_gemm as library
assert not {"safetensors", "transformers"} & sys.modules.keys()
sys.modules.update(safetensors=None, transformers=None, torchao=None)
import torch
linear = torch.nn.Linear(64, 8, bias=False)
print(library.NVFP4SwiGLU.from_linears(linear, linear)(torch.ones(3, 64).half()).shape)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert output.strip() == b"torch.Size([3, 8])"
    assert not list(tmp_path.iterdir())
