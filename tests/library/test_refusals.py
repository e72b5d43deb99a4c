"""One table of bad calls: on a CPU, on the way to a kernel, and on a GPU."""

import pytest
import torch
from library_data import Experts, Problem, nans, randn

import cases
from nvfp4_dual_gemm._library import registry
from nvfp4_dual_gemm._library.kernels import Kernels


def good_call(operator, device):
    """The operator's arguments, in order. The products are 128 x 136 x 128."""
    a, b1, b2, sfa, sfb1, sfb2 = Problem(128, 136, 128, device).operands
    one, rows = torch.ones((), device=device), torch.ones(128, device=device)
    gate = {"activation": "silu", "limit": 7.0}
    output = {"out_dtype": torch.float16, "out": nans(128, 136, device=device)}
    if operator == "gated_gemm_out":
        operands = {"a": a, "b1": b1, "b2": b2, "sfa": sfa, "sfb1": sfb1, "sfb2": sfb2}
        factors = {"alpha1": one, "alpha2": one, "value1": 1.0, "value2": 1.0, "row_factors": rows}
        return operands | factors | gate | output
    if operator == "gemm_out":
        operands = {"a": randn(128, 128).to(device), "b": b1, "sfa": None, "sfb": sfb1}
        bias = torch.ones(136, dtype=torch.float16, device=device)
        return operands | {"alpha": one, "value": 1.0, "row_factors": None, "bias": bias} | output
    if operator == "quantize":
        return {"x": randn(2, 32).to(device), "global_scale": one, "value": 1.0}
    experts = Experts()
    call = dict(zip(("x", "expert_ids", "weights"), experts.inputs(4, 2, device), strict=True))
    for name, weight in zip(("gate", "up", "down"), experts.module(device).packed(), strict=True):
        call |= zip((name, f"{name}_scales", f"{name}_factors"), weight(), strict=False)
    return call | {"first_expert": 0} | gate


def change(name, how):
    return lambda call: {name: how(call[name])}


def put(name, value):
    return lambda _: {name: value}


def misaligned(t):
    return cases.relaid(t, offset=1)


def freed(t):
    t = t.clone()
    t.untyped_storage().resize_(0)
    return t


# For each operator, what the error must say and the change that causes it.
REFUSALS = {
    "gated_gemm_out": {
        "a must have dtype float4_e2m1fn_x2 or uint8, but has float16": change(
            "a", torch.Tensor.half
        ),
        "sfa must be given with an a of uint8, but is None": put("sfa", None),
        "a must have shape (M, K/2), but has (1, 128, 64)": change("a", lambda t: t[None]),
        "a must have K a multiple of 64, but has K = 96": change("a", lambda t: t[:, :48]),
        "a must have M at most 2000000000": change("a", lambda t: t[:1].expand(2**31, 64)),
        "b1 must have N a multiple of 8, but has N = 132": change("b1", lambda t: t[:132]),
        "b1 must have shape (N, K/2) = (136, 64), but has (136, 32)": change(
            "b1", lambda t: t[:, :32]
        ),
        "b2 must have shape (N, K/2) = (136, 64), but has (128, 64)": change(
            "b2", lambda t: t[:128]
        ),
        "b2 must have dtype float4_e2m1fn_x2 or uint8, but has int8": change(
            "b2", torch.Tensor.char
        ),
        "sfa must be blocked": change("sfa", lambda t: t.view(128, 8)),
        "sfb1 must be blocked": change("sfb1", lambda t: t.view(32, 4, 2, 4, 2, 1)),
        "sfb1 must have dtype float8_e4m3fn or uint8": change("sfb1", torch.Tensor.float),
        "sfb2 must have 2048 elements for 136 rows and K = 128, but has 1536": change(
            "sfb2", lambda t: t[:-512]
        ),
        "alpha1 must have dtype float32, but has int32": change("alpha1", torch.Tensor.int),
        "alpha2 must have one element, but has shape (2)": change("alpha2", lambda t: t.expand(2)),
        "row_factors must have shape (M) = (128), but has (8)": change(
            "row_factors", lambda t: t[:8]
        ),
        "row_factors must have dtype float32": change("row_factors", torch.Tensor.half),
        "activation must be silu or gelu_tanh, but is gelu": put("activation", "gelu"),
        "limit must be positive, but is 0.0": put("limit", 0.0),
        "limit must be positive, but is nan": put("limit", torch.nan),
        "out_dtype must be float16 or bfloat16, but is float32": put("out_dtype", torch.float32),
        "out must have out_dtype, bfloat16, but has float16": put("out_dtype", torch.bfloat16),
        "out must have shape (M, N) = (128, 136), but has (127, 136)": change(
            "out", lambda t: t[1:]
        ),
    },
    "gemm_out": {
        "a must have dtype float16 or bfloat16, but has float32": change("a", torch.Tensor.float),
        "a must have shape (M, K), but has (128)": change("a", lambda t: t[0]),
        "a must have K a multiple of 64, but has K = 96": change("a", lambda t: t[:, :96]),
        "b must have shape (N, K/2) = (136, 32), but has (136, 64)": change(
            "a", lambda t: t[:, :64]
        ),
        "sfb must have 2048 elements": change("sfb", lambda t: t[512:]),
        "alpha must have one element or shape (N) = (136), but has shape (8)": change(
            "alpha", lambda t: t.repeat(8)
        ),
        "alpha must have dtype float32": change("alpha", torch.Tensor.double),
        "row_factors must be None with a 16-bit a": lambda call: {
            "row_factors": call["alpha"].repeat(128)
        },
        "bias must have out_dtype, float16, but has float32": change("bias", torch.Tensor.float),
        "bias must have shape (N) = (136), but has (1, 136)": change("bias", lambda t: t[None]),
    },
    "quantize": {
        "x must have dtype float16 or bfloat16, but has float32": change("x", torch.Tensor.float),
        "x must have shape (rows, K), but has (1, 2, 32)": change("x", lambda t: t[None]),
        "x must have K a multiple of 16, but has K = 24": change("x", lambda t: t[:, :24]),
        "global_scale must have one element": change("global_scale", lambda t: t.expand(2)),
    },
    "experts": {
        "x must have K a multiple of 64, but has K = 96": change("x", lambda t: t[:, :96]),
        "expert_ids must have dtype int64 or int32, but has uint8": change(
            "expert_ids", torch.Tensor.byte
        ),
        "expert_ids must have shape (T, top), but has (8)": change("expert_ids", torch.flatten),
        "expert_ids must have shape (T, top) = (3, 2), but has (4, 2)": change(
            "x", lambda t: t[1:]
        ),
        "weights must have dtype float32 or float16 or bfloat16": change(
            "weights", torch.Tensor.double
        ),
        "weights must have shape (T, top) = (4, 2), but has (3, 2)": change(
            "weights", lambda t: t[1:]
        ),
        "first_expert must be from 0 to 2000000000, but is -1": put("first_expert", -1),
        "gate must have N a multiple of 64, but has N = 8": change("gate", lambda t: t[:, :8]),
        "up must have shape (E, N, K/2) = (5, 64, 96), but has (4, 64, 96)": change(
            "up", lambda t: t[1:]
        ),
        "down must have shape (E, K, N/2) = (5, 192, 32)": lambda call: {"down": call["up"]},
        "up_scales must have shape (E, blocked) = (5, 1536)": change("up_scales", torch.flatten),
        "down_factors must have shape (E) = (5), but has ()": change(
            "down_factors", lambda t: t[0]
        ),
        "activation must be silu or gelu_tanh, but is relu": put("activation", "relu"),
        "must all be None or all be tensors, but 1 of them": put("gate_scales", None),
        "activation must be relu2 with no gate, but is silu": lambda _: dict.fromkeys(
            ("gate", "gate_scales", "gate_factors")
        ),
        "all_experts must be from 0 to 2000000000, but is -1": put("all_experts", -1),
    },
}
# A CPU takes these.
LAYOUT_REFUSALS = {
    "gated_gemm_out": {
        "b1 must start at a multiple of 16 bytes": change("b1", misaligned),
        "sfa must start at a multiple of 16 bytes": change("sfa", misaligned),
        "out must start at a multiple of 16 bytes": change("out", misaligned),
        "b2 must have stride 1 along K": change("b2", lambda t: t.T.contiguous().T),
        "sfa must lie in memory as a contiguous": change("sfa", lambda t: t.view(32, 32).T),
        "out must lie in memory as a contiguous": change("out", lambda t: t.T.contiguous().T),
        "alpha1 must have memory": change("alpha1", freed),
        "overlaps a": lambda call: {"a": call["out"].view(torch.uint8)[:, :64]},
        "overlaps row_factors": lambda call: {
            "row_factors": call["out"].view(torch.float32).flatten()[-128:]
        },
    },
    "gemm_out": {
        "overlaps a": lambda call: {"a": call["out"][:, :128]},
        "overlaps bias": lambda call: {"bias": call["out"][-1]},
        "bias must lie in memory as a contiguous": change("bias", lambda t: t[:1].expand(136)),
    },
    "experts": {
        "down must start at a multiple of 16 bytes": change("down", misaligned),
        "up must have a batch stride that is a multiple of 16": change(
            "up", lambda t: cases.relaid(t, (6152, 96, 1))
        ),
        "up_factors must lie in memory as a contiguous": change(
            "up_factors", lambda t: t[:1].expand(5)
        ),
    },
}


def each(table):
    rows = [
        pytest.param(operator, words, spoil, id=f"{operator}: {words}")
        for operator, refusals in table.items()
        for words, spoil in refusals.items()
    ]
    return pytest.mark.parametrize(("operator", "words", "spoil"), rows)


def through_torch(operator, call):
    getattr(torch.ops.nvfp4_dual_gemm, operator)(*call.values())


def as_the_layers_do(operator, call):
    getattr(registry, operator)(*call.values())


def with_no_kernel(operator, call):
    """The rules for kernels, on CPU tensors. A good call comes first, and excuses no other."""
    launches = []
    kernels = Kernels("cpu", lambda *_: lambda *arguments: launches.append(arguments))
    function = getattr(kernels, operator.removesuffix("_out"))
    function(*good_call(operator, "cpu").values())
    try:
        function(*call.values())
    except RuntimeError:
        assert len(launches) == 1
        raise
    assert len(launches) == 2


@pytest.fixture(
    params=[
        pytest.param((with_no_kernel, "cpu"), id="host"),
        pytest.param((through_torch, "cuda"), id="dispatcher", marks=pytest.mark.gpu),
        pytest.param((as_the_layers_do, "cuda"), id="direct", marks=pytest.mark.gpu),
    ]
)
def launcher(request):
    return request.param


def assert_refused(run, device, operator, words, spoil):
    call = good_call(operator, device)
    call |= spoil(call)
    with pytest.raises(RuntimeError) as refusal:
        run(operator, call)
    assert words in str(refusal.value)
    if "out" in call:
        assert call["out"].isnan().all()


@each(REFUSALS)
def test_on_a_cpu(operator, words, spoil):
    assert_refused(through_torch, "cpu", operator, words, spoil)


@each({name: rows | LAYOUT_REFUSALS.get(name, {}) for name, rows in REFUSALS.items()})
def test_in_the_launcher(operator, words, spoil, launcher):
    assert_refused(*launcher, operator, words, spoil)


@pytest.mark.parametrize("operator", REFUSALS)
def test_the_launcher_takes_the_good_call_but_no_tensor_of_it_on_a_cpu(operator, launcher):
    run, device = launcher
    call = good_call(operator, device)
    run(operator, call)
    for name in (name for name, t in call.items() if isinstance(t, torch.Tensor)):
        with pytest.raises(RuntimeError, match=f" {name} must be a CUDA tensor"):
            run(operator, call | {name: call[name].to("cpu" if device == "cuda" else "meta")})


@pytest.mark.parametrize("operator", REFUSALS)
def test_a_tensor_with_no_values_is_named(operator, device):
    """As one that a loader has not reached yet."""
    call = good_call(operator, device)
    for name in (name for name, t in call.items() if isinstance(t, torch.Tensor)):
        with pytest.raises(RuntimeError, match=f" {name} must be on .* but is on meta"):
            through_torch(operator, call | {name: call[name].to("meta")})


@pytest.mark.parametrize("name", ["b1", "b2", "sfb1", "sfb2"])
def test_an_absent_tensor_is_named(name, device):
    with pytest.raises(RuntimeError, match=f" {name} must be a tensor, but is None"):
        as_the_layers_do("gated_gemm_out", good_call("gated_gemm_out", device) | {name: None})


def test_experts_with_neither_gate_nor_up_are_refused(device):
    absent = dict.fromkeys(("gate", "gate_scales", "gate_factors", "up", "limit"))
    with pytest.raises(RuntimeError, match=" up must be a tensor, but is None"):
        as_the_layers_do("experts", good_call("experts", device) | absent | {"activation": "relu2"})


def test_no_kind_of_call_rests_on_a_tensors_value():
    with pytest.raises(TypeError, match="an option must not be a tensor"):
        with_no_kernel(
            "gated_gemm_out", good_call("gated_gemm_out", "cpu") | {"limit": torch.tensor(7.0)}
        )


@pytest.mark.parametrize("operator", REFUSALS)
def test_a_sparse_tensor_is_named(operator, device):
    call = good_call(operator, device)
    name = next(iter(call))
    for run in (through_torch, as_the_layers_do):
        with pytest.raises(
            RuntimeError, match=f" {name} must be a dense tensor, but is sparse_coo"
        ):
            run(operator, call | {name: call[name].to_sparse()})


@pytest.mark.parametrize("name", ["b1", "limit", "activation", "out_dtype", "value1"])
def test_an_argument_of_another_type_is_named(name, device):
    with pytest.raises(RuntimeError, match=f"'{name}'"):
        as_the_layers_do("gated_gemm_out", good_call("gated_gemm_out", device) | {name: [1]})
