"""dual_gemm and to_blocked: results, refusals, and their standing as torch operators."""

import subprocess
import sys
import threading

import pytest
import torch
from library_data import Problem, assert_close, bits, random_matrix, same_bits, unblock

import cases
from nvfp4_dual_gemm import dual_gemm, to_blocked

DTYPES = [torch.float16, torch.bfloat16]


def nans(*shape, device, dtype=torch.float16):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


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


@pytest.mark.parametrize("case", cases.CASES, ids=cases.name_of)
def test_case(case, device):
    def kernel(data):
        for batch, out in enumerate(data[9].unbind(-1)):
            scales = [cases.bits(t)[..., batch].permute(2, 4, 0, 1, 3).flatten() for t in data[6:9]]
            dual_gemm(*(t[..., batch] for t in data[:3]), *scales, out=out)
        return data[9]

    case(kernel, device)


def change(name, how):
    return lambda arguments: {name: how(arguments[name])}


def misaligned(t):
    return cases.relaid(t, offset=1)


# By what the error must say: a change to the arguments of a 128 x 136 x 128 problem.
REFUSALS = {
    "a must have dtype float4_e2m1fn_x2 or uint8, but has float16": change("a", torch.Tensor.half),
    "a must have shape (M, K/2), but has (1, 128, 64)": change("a", lambda t: t[None]),
    "a must have K a multiple of 64, but has K = 96": change("a", lambda t: t[:, :48]),
    "b1 must have N a multiple of 8, but has N = 132": change("b1", lambda t: t[:132]),
    "b1 must have shape (N, K/2) = (136, 64), but has (136, 32)": change("b1", lambda t: t[:, :32]),
    "b2 must have shape (N, K/2) = (136, 64), but has (128, 64)": change("b2", lambda t: t[:128]),
    "sfa must be blocked": change("sfa", lambda t: t.view(128, 8)),
    "sfb1 must be blocked": change("sfb1", lambda t: t.view(32, 4, 2, 4, 2, 1)),
    "sfb1 must have dtype float8_e4m3fn or uint8": change("sfb1", torch.Tensor.float),
    "sfb2 must have 2048 elements for 136 rows and K = 128, but has 1536": change(
        "sfb2", lambda t: t[:-512]
    ),
    "alpha1 must have dtype float32, but has int32": change("alpha1", torch.Tensor.int),
    "alpha2 must have one element": change("alpha2", lambda t: t.expand(2)),
    "out_dtype must be float16 or bfloat16, but is float32": lambda _: {"out_dtype": torch.float32},
    "out must have out_dtype, bfloat16, but has float16": lambda _: {"out_dtype": torch.bfloat16},
    "out must have shape (M, N) = (128, 136), but has (127, 136)": change("out", lambda t: t[1:]),
}
GPU_REFUSALS = {
    "a must be a CUDA tensor": change("a", torch.Tensor.cpu),
    "sfb2 must be a CUDA tensor": change("sfb2", torch.Tensor.cpu),
    "alpha1 must be a CUDA tensor": change("alpha1", torch.Tensor.cpu),
    "out must be a CUDA tensor": change("out", torch.Tensor.cpu),
    "b1 must start at a multiple of 16 bytes": change("b1", misaligned),
    "sfa must start at a multiple of 16 bytes": change("sfa", misaligned),
    "out must start at a multiple of 16 bytes": change("out", misaligned),
    "b2 must have stride 1 along K": change("b2", lambda t: t.T.contiguous().T),
    "sfa must lie in memory as a contiguous": change("sfa", lambda t: t.view(32, 32).T),
    "out must lie in memory as a contiguous": change("out", lambda t: t.T.contiguous().T),
    "out must not share memory with an input, but overlaps a": lambda arguments: {
        "a": arguments["out"].view(torch.uint8)[:, :64]
    },
}


def assert_refused(words, spoil, device):
    names = ("a", "b1", "b2", "sfa", "sfb1", "sfb2")
    arguments = dict(zip(names, Problem(128, 136, 128, device).operands, strict=True))
    one = torch.ones((), device=device)
    arguments |= {"alpha1": one, "alpha2": one, "out": nans(128, 136, device=device)}
    arguments |= spoil(arguments)
    with pytest.raises(RuntimeError) as refusal:
        dual_gemm(**arguments)
    assert words in str(refusal.value)
    assert arguments["out"].isnan().all()


@pytest.mark.parametrize("words", REFUSALS)
def test_refusal(words, device):
    assert_refused(words, REFUSALS[words], device)


@pytest.mark.gpu
@pytest.mark.parametrize("words", GPU_REFUSALS)
def test_refusal_on_a_gpu(words):
    assert_refused(words, GPU_REFUSALS[words], "cuda")


def test_a_factor_of_another_type_is_refused():
    with pytest.raises(TypeError, match="alpha2 must be a tensor or a float, but is '1'"):
        dual_gemm(*Problem(1, 8, 64, "cpu").operands, alpha2="1")


def test_autocast_changes_nothing(device):
    problem = Problem(8, 64, 256, device)
    with torch.autocast(device, torch.bfloat16):
        output = dual_gemm(*problem.operands)
    assert same_bits(output, dual_gemm(*problem.operands))
    assert_close(output, problem.expected())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_opcheck(dtype, device):
    """On bytes, since opcheck compares its inputs with operators that the small floats lack."""
    operands = [t.view(torch.uint8) for t in Problem(33, 72, 128, device).operands]
    arguments = (*operands, torch.tensor(0.5, device=device), None, 1.0, 0.25, dtype)
    out = torch.zeros(33, 72, dtype=dtype, device=device)
    library = torch.ops.nvfp4_dual_gemm
    for operator, extra in ((library.dual_gemm, ()), (library.dual_gemm_out, (out,))):
        report = torch.library.opcheck(operator.default, (*arguments, *extra))
        assert set(report.values()) == {"SUCCESS"}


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
assert "torch" not in sys.modules
sys.modules.update(safetensors=None, transformers=None, torchao=None)
import torch
linear = torch.nn.Linear(64, 8, bias=False)
print(library.NVFP4SwiGLU.from_linears(linear, linear)(torch.ones(3, 64).half()).shape)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert output.strip() == b"torch.Size([3, 8])"
    assert not list(tmp_path.iterdir())
