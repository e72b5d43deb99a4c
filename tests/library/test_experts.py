"""NVFP4Experts: its result under any routing, and its checkpoints."""

import pytest
import torch
from library_data import PREFIX, Experts, Problem, randn, same_bits, save, swiglu

from nvfp4_dual_gemm import NVFP4Experts, gemm
from nvfp4_dual_gemm._bench import layers
from nvfp4_dual_gemm._bench.peers import require_close
from nvfp4_dual_gemm._library import checking
from nvfp4_dual_gemm._library.binaries import Decision

EXPERTS = Experts()
RELU2 = {"activation": "relu2"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gate", [{}, {"activation": "gelu_tanh"}, {"limit": 0.5}, RELU2], ids=str)
@pytest.mark.parametrize(("tokens", "top"), [(0, 2), (3, 0), (1, 1), (9, 3), (300, 4)])
def test_result(tokens, top, gate, dtype, device):
    inputs = EXPERTS.inputs(tokens, top, device, dtype)
    EXPERTS.assert_right(EXPERTS.module(device, **gate)(*inputs), *inputs, **gate)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gate", [{}, RELU2], ids=str)
@pytest.mark.parametrize(
    ("tokens", "top", "count", "k", "n"),
    [(1, 8, 9, 2048, 512), (3, 4, 48, 576, 320), (32, 1, 128, 64, 64), (1, 130, 3, 192, 320)],
    ids=["one_token", "ragged", "many_tokens", "too_many_for_pairwise"],
)
def test_pairs_that_are_not_sorted(tokens, top, count, k, n, gate, dtype):
    experts = Experts(count, k, n)
    x, ids, weights = experts.inputs(tokens, top, "cuda", dtype)
    ids.view(-1)[2::5] = -1
    module = experts.module("cuda", **gate)
    first, *repeats = (module(x, ids, weights) for _ in range(10))  # None gets another's memory.
    experts.assert_right(first, x, ids, weights, **gate)
    assert all(same_bits(repeat, first) for repeat in repeats)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "is_sorted"), [(256, False), (2048, True)])
def test_few_pairs_are_sorted_if_their_experts_are_large(n, is_sorted):
    layer, decision = layers.Layer(n, 2048, 32, 4), Decision()
    with torch.device("cuda"):
        weights, batch = layers.Weights.random(layer), layers.Batch.random(layer, 4)
    stacks = [t for weight in weights.experts_module().packed() for t in weight.operands()[:3]]
    kernels = checking.Gpu(batch.x.device).kernels("", decision)
    out = kernels.experts(*batch, *stacks, 0, "silu", None, 0)
    require_close(out, layers.expected(weights.gate_up.in_bf16(), weights.down.in_bf16(), batch))
    assert (decision.config >= 0) == is_sorted


@pytest.mark.gpu
def test_one_token_reads_what_the_launch_before_wrote():
    """A long gemm lets the layer start, and only then writes what down would like to read early."""
    module, (x, ids, weights) = EXPERTS.module("cuda"), EXPERTS.inputs(1, 8, "cuda")
    weights, slow = weights.bfloat16(), Problem(1, 8, 2**18, "cuda", dtype=torch.bfloat16)
    codes = module.down_proj.weight[ids[0, 0]].view(-1)[:16]

    def overwrite_and_run(target):
        gemm(*slow.single, out=target)
        return module(x, ids, weights)

    for target in weights, codes.view(torch.bfloat16)[None]:
        overwrite_and_run(target)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = overwrite_and_run(target)
        target.zero_()
        stale = module(x, ids, weights)
        graph.replay()
        torch.cuda.synchronize()
        assert same_bits(output, module(x, ids, weights)) and not same_bits(output, stale)


def test_the_check_notices_one_wrong_factor():
    inputs, module = EXPERTS.inputs(9, 3), EXPERTS.module()
    module.up_proj.weight_scale_2[3] *= 1.05
    with pytest.raises(AssertionError):
        EXPERTS.assert_right(module(*inputs), *inputs)


@pytest.mark.parametrize("ids_dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("weights_dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_routers_dtypes_and_strides(weights_dtype, ids_dtype, device):
    x, ids, weights = EXPERTS.inputs(9, 4, device)
    inputs = x.T.contiguous().T, ids.to(ids_dtype)[:, :3], weights.to(weights_dtype)[:, 1:]
    EXPERTS.assert_right(EXPERTS.module(device)(*inputs), *inputs)


@pytest.mark.parametrize("tokens", [2, 300])
def test_one_expert_takes_every_token_and_no_other_is_read(tokens, device):
    module, (x, ids, weights) = EXPERTS.module(device), EXPERTS.inputs(tokens, 2, device)
    for weight in module.packed():
        weight.blocked_scales[[0, 1, 2, 4]] = 0x7F
    EXPERTS.assert_right(module(x, ids.fill_(3), weights), x, ids, weights)


@pytest.mark.parametrize("tokens", [4, 300])
@pytest.mark.parametrize("bad", [-1, 5, 2**31, 2**32 + 1, -(2**63)])
def test_an_id_out_of_range_adds_nothing(bad, tokens, device):
    x, ids, weights = EXPERTS.inputs(tokens, 3, device)
    ids[::2, 1], ids[1] = bad, bad
    output = EXPERTS.module(device)(x, ids, weights.where(ids != bad, torch.nan))
    EXPERTS.assert_right(output, x, ids, weights)
    assert (output[1] == 0).all()


def test_every_run_gives_the_same_bits_and_a_bad_token_spoils_no_other(device):
    module, (x, ids, weights) = EXPERTS.module(device), EXPERTS.inputs(300, 4, device)
    first = module(x, ids, weights)
    x[0] = torch.nan
    assert first.any() and all(same_bits(module(x, ids, weights)[1:], first[1:]) for _ in range(9))


def test_from_weights_approximates_them(device):
    gate, up, down = randn(3, 64, 192) / 14, randn(3, 64, 192, seed=1), randn(3, 192, 64, seed=2)
    up[1] *= 1000
    x, ids = randn(30, 192, seed=3), torch.arange(30)[:, None] % 3
    module = NVFP4Experts.from_weights(*(t.to(device) for t in (gate, up, down)))
    output = module(x.to(device), ids.to(device), torch.ones(30, 1, device=device)).cpu()
    for e in range(3):
        exact = swiglu(x[e::3].float(), gate[e].float(), up[e].float()) @ down[e].float().T
        assert (output[e::3] - exact).norm() < 0.2 * exact.norm()


def test_unfit_weights_are_refused():
    with pytest.raises(ValueError, match=r"down \(E, K, N\), but are .* \(2, 64, 128\)$"):
        NVFP4Experts.from_weights(*[randn(2, 64, 128)] * 3)
    with pytest.raises(ValueError, match="but have E = 2, K = 64 and N = 72"):
        NVFP4Experts(2, 64, 72)
    with pytest.raises(ValueError, match="quantize_input must be None, False, True or"):
        NVFP4Experts(2, 64, 64, quantize_input="fp4")


def test_experts_without_a_gate(device, tmp_path):
    up, down = randn(3, 48, 80) / 9, randn(3, 80, 48, seed=2)
    x, ids, ones = randn(30, 80, seed=3), torch.arange(30)[:, None] % 3, torch.ones(30, 1)
    module = NVFP4Experts.from_weights(None, up, down, **RELU2)
    save(tmp_path, module.state_dict())
    for layer in (module, NVFP4Experts.from_checkpoint(tmp_path, "")):
        output = layer.to(device)(*(t.to(device) for t in (x, ids, ones))).cpu()
        for e in range(3):
            exact = (x[e::3].float() @ up[e].float().T).relu() ** 2 @ down[e].float().T
            assert (output[e::3] - exact).norm() < 0.2 * exact.norm()


def test_a_gate_is_never_dropped_or_made_up():
    with pytest.raises(ValueError, match="gate must be None with activation relu2, and only then"):
        NVFP4Experts.from_weights(*[randn(2, 64, 64)] * 3, **RELU2)
    with pytest.raises(ValueError, match="limit must be None with no gate"):
        NVFP4Experts(2, 64, 64, limit=7, **RELU2)
    with pytest.raises(ValueError, match="gate_proj"):
        NVFP4Experts.from_tensors(EXPERTS.state, **RELU2)
    with pytest.raises(ValueError, match="gate_proj"):
        NVFP4Experts.from_tensors(EXPERTS.ungated(), activation="silu")


def test_input_factors_are_kept_and_not_used(device):
    factors = {f"{name}.input_scale": torch.rand(5) for name in EXPERTS.NAMES}
    factors["up_proj.input_scale"][2] = 0  # Calibration never reached that expert.
    module, inputs = EXPERTS.module(device), EXPERTS.inputs(9, 2, device)
    expected = module(*inputs)
    module.load_state_dict(EXPERTS.state | factors)
    for layer in (module, NVFP4Experts.from_tensors(module.state_dict()).half()):
        assert all(same_bits(layer.state_dict()[key], t) for key, t in factors.items())
        assert same_bits(layer(*inputs), expected)
    module.load_state_dict(EXPERTS.state)
    assert not module.state_dict().keys() & factors.keys()


def renamed(tensors, *pairs):
    for old, new in pairs:
        tensors = {key.replace(old, new): t for key, t in tensors.items()}
    return tensors


def fused():
    state = {f"{PREFIX}.{key}": t for key, t in EXPERTS.state.items() if "down" in key}
    for name in ("weight", "weight_scale", "weight_scale_2"):
        halves = [EXPERTS.state[f"{half}_proj.{name}"] for half in ("gate", "up")]
        join = torch.stack if name == "weight_scale_2" else torch.cat
        state[f"{PREFIX}.gate_up_proj.{name}"] = join(halves, dim=1)
    return state


def compressed():
    tensors = {k: 1 / t[None] if k.endswith("_2") else t for k, t in EXPERTS.apart(PREFIX).items()}
    tensors = {k + "_packed" * k.endswith("weight"): t for k, t in tensors.items()}
    stems = (key.removesuffix("weight_scale_2") for key in tensors if key.endswith("_2"))
    uncalibrated = {stem + "input_global_scale": torch.full((1,), torch.inf) for stem in stems}
    return uncalibrated | renamed(tensors, ("scale_2", "global_scale"))


LAYOUTS = {
    "apart": lambda: EXPERTS.apart(PREFIX),
    "mixtral": lambda: renamed(
        EXPERTS.apart(PREFIX), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")
    ),
    "compressed-tensors": compressed,
    "stacked": lambda: {f"{PREFIX}.{key}": t for key, t in EXPERTS.state.items()},
    "fused": fused,
    "fused_parameters": lambda: renamed(fused(), (".weight_", "_weight_"), (".weight", "")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(layout, tmp_path):
    tensors, inputs = LAYOUTS[layout](), EXPERTS.inputs(20, 2)
    save(tmp_path, tensors, config={"hidden_act": "silu", "num_experts": 5, "swiglu_limit": 0.5})
    module = NVFP4Experts.from_checkpoint(tmp_path, PREFIX)
    EXPERTS.assert_right(module(*inputs), *inputs, limit=0.5)
    empty = NVFP4Experts(5, 192, 64, limit=0.5)
    empty.load_state_dict(renamed(tensors, (PREFIX + ".", "")))
    assert same_bits(empty(*inputs), module(*inputs))


def without(text):
    return {key: t for key, t in EXPERTS.apart(PREFIX).items() if text not in key}


REFUSED = {
    f"lacks the expert {PREFIX}.2": lambda: without("mlp.2."),
    f"num_experts = 5, but {PREFIX} has 4": lambda: without("mlp.4."),
    f"must hold {PREFIX}.3.down_proj": lambda: without("3.down"),
    "1's gate must have the first's shape": lambda: (
        EXPERTS.apart(PREFIX) | Experts(1, n=128).apart(PREFIX)
    ),
    "down_proj.bias is a bias": lambda: fused() | {f"{PREFIX}.down_proj_bias": randn(5, 192)},
    "0.norm.weight is no part of an expert": lambda: (
        EXPERTS.apart(PREFIX) | {f"{PREFIX}.0.norm.weight": randn(8)}
    ),
    "stands beside experts": lambda: EXPERTS.apart(PREFIX) | fused(),
    "one scale for 16 weights": lambda: {
        key: t.mT.contiguous() if t.dim() == 3 else t for key, t in fused().items()
    },
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_not_a_whole_layer_is_named(words, tmp_path):
    save(tmp_path, REFUSED[words](), config={"hidden_act": "silu", "num_experts": 5})
    with pytest.raises(ValueError, match=words):
        NVFP4Experts.from_checkpoint(tmp_path, PREFIX)


def test_opcheck_and_fullgraph(device):
    module, inputs = EXPERTS.module(device), EXPERTS.inputs(9, 2, device)
    operands = [t for weight in module.packed() for t in weight()[:3]]
    operator = torch.ops.nvfp4_dual_gemm.experts.default
    report = torch.library.opcheck(operator, (*inputs, *operands, 1, "silu", None))
    assert set(report.values()) == {"SUCCESS"}
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for inputs in (EXPERTS.inputs(tokens, 2, device) for tokens in (9, 40)):
        EXPERTS.assert_right(compiled(*inputs), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
def test_a_captured_graph_follows_new_choices(tokens):
    module, inputs = EXPERTS.module("cuda"), EXPERTS.inputs(tokens, 3, "cuda")
    module(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(*inputs)
    for seed in (1, 2):
        for old, new in zip(inputs, EXPERTS.inputs(tokens, 3, seed=seed), strict=True):
            old.copy_(new)
        graph.replay()
        EXPERTS.assert_right(output, *inputs)
