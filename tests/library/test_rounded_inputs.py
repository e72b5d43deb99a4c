"""Layers that multiply in FP4 throughout: a whole MLP, and experts."""

import pytest
import torch
from library_data import linears, randn, same_bits
from torch import nn

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU

OPERATORS = torch.ops.nvfp4_dual_gemm
E, K, N = 3, 128, 64

pytestmark = pytest.mark.usefixtures("as_on_a_b200")


def mlp(n=N, **down_options):
    torch.manual_seed(0)
    swiglu = NVFP4SwiGLU.from_linears(*linears(n, K), input_scale=0.002)
    return swiglu, NVFP4Linear.from_linear(
        nn.Linear(n, 41), **{"input_scale": 0.001} | down_options
    )


@pytest.mark.parametrize("shape", [(0, K), (K,), (2, 70, K)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_handing_over_changes_no_bit(shape, dtype, device):
    swiglu, down = (layer.to(device) for layer in mlp())
    x = torch.randn(shape).to(device, dtype)
    hidden = swiglu(x, into=down)
    assert not isinstance(hidden, torch.Tensor)
    torch.testing.assert_close(down(hidden), down(swiglu(x)), rtol=0, atol=0)


def test_any_other_layer_gets_a_tensor():
    hooked = mlp()
    hooked[1].register_forward_pre_hook(lambda *_: None)
    unrounded = mlp()
    unrounded[0].quantize_input = False
    for swiglu, down in (
        hooked,
        unrounded,
        mlp(n=80),
        mlp(quantize_input=False),
        mlp(quantize_input="fp8"),
        mlp(input_scale=None, quantize_input=True),
        (mlp()[0], nn.Linear(N, 8)),
    ):
        assert same_bits(swiglu(randn(3, K), into=down), swiglu(randn(3, K)))


def test_a_layer_refuses_what_was_rounded_for_another():
    swiglu, down = mlp()
    hidden = swiglu(randn(3, K), into=down)
    with pytest.raises(RuntimeError, match=r"x must have shape \(..., 128\), but has \(3, 64\)"):
        mlp(n=128)[1](hidden)
    with pytest.raises(RuntimeError, match="x must be a tensor while quantize_input is False"):
        mlp(quantize_input=False)[1](hidden)


def experts(factors=(0.002, 0.0, 0.004), activation="silu", **options):
    torch.manual_seed(0)
    gate, up, down = (torch.randn(E, *shape) / 9 for shape in ((N, K), (N, K), (K, N)))
    gate = None if activation == "relu2" else gate
    state = NVFP4Experts.from_weights(gate, up, down, activation=activation).state_dict()
    for i, name in enumerate(("gate_proj", "up_proj", "down_proj")):
        if factors and f"{name}.weight" in state:
            state[f"{name}.input_scale"] = torch.tensor(factors) * (3, 1, 2)[i]
    return NVFP4Experts.from_tensors(state, **options)


def routed(tokens, device="cpu"):
    weights, ids = torch.rand(tokens, E, generator=torch.Generator().manual_seed(0)).topk(2)
    return randn(tokens, K).to(device), ids.to(device), weights.to(device)


def one_by_one(layer, x, ids, weights):
    """Each expert as dense layers that round their inputs."""
    state, total = layer.state_dict(), 0
    for e in range(E):
        own = {key: t[e] for key, t in state.items() if "_proj" in key}
        own = {key: t for key, t in own.items() if "input" not in key or t > 0}
        if layer.activation == "relu2":
            up = NVFP4Linear.from_tensors(own, "up_proj", quantize_input=True)
            hidden = up(x).relu().square()
        else:
            firsts = {key: t for key, t in own.items() if "down" not in key}
            hidden = NVFP4SwiGLU.from_tensors(firsts, activation="silu", quantize_input=True)(x)
        down = NVFP4Linear.from_tensors(own, "down_proj", quantize_input=True)
        total += down(hidden).float() * (weights * (ids == e)).sum(1, keepdim=True)
    return total


@pytest.mark.parametrize("factors", [(0.002, 0.0, 0.004), None], ids=["fixed", "none"])
def test_experts_round_as_dense_layers_do(factors, device):
    layer, inputs = experts(factors, quantize_input=True), routed(40)
    expected = one_by_one(layer, *inputs)
    output = layer.to(device)(*routed(40, device)).float().cpu()
    unrounded = experts(factors, quantize_input=False)(*inputs).float()
    assert (output - expected).norm() < 0.01 * expected.norm() < (unrounded - expected).norm() / 5


def test_ungated_experts_round_too(device):
    layer, inputs = experts(activation="relu2"), routed(40)
    expected = one_by_one(layer, *inputs)  # It rounds once more, which changes some codes.
    output = layer.to(device)(*routed(40, device)).float().cpu()
    unrounded = experts(activation="relu2", quantize_input=False)(*inputs).float()
    assert (output - expected).norm() < 0.4 * (unrounded - expected).norm()


def test_experts_round_by_default_only_with_factors_and_fp4_tensor_cores(monkeypatch):
    assert experts().quantize_input and not experts(None).quantize_input
    assert same_bits(experts()(*routed(9)), experts(quantize_input=True)(*routed(9)))
    monkeypatch.undo()
    assert same_bits(experts()(*routed(9)), experts(None)(*routed(9)))


def test_both_compile_whole():
    (swiglu, down), layer = mlp(), experts()

    def both(x, ids, weights):
        return down(swiglu(layer(x, ids, weights), into=down))

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 130):
        assert same_bits(compiled(*routed(tokens)), both(*routed(tokens)))


@pytest.mark.gpu
def test_a_graph_of_experts_follows_new_routing():
    layer, (x, ids, weights) = experts().cuda(), routed(200, "cuda")
    layer(x, ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = layer(x, ids, weights)
    for new in (ids.flip(1), ids * 0 + 2, ids * 0 - 1):
        ids.copy_(new)
        graph.replay()
        assert same_bits(output, layer(x, ids, weights))


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        (-3, None, "gate_input must be None with no gate, and only then, but is None with one"),
        (-2, torch.ones(E + 1), r"up_input must have shape \(E\) = \(3\), but has \(4\)"),
        (-1, torch.ones(E).double(), "down_input must have dtype float32, but has float64"),
    ],
)
def test_the_experts_factors_are_held_to_the_rules(place, value, words, device):
    operands = [weight.operands() for weight in experts().to(device).packed()]
    stacks, inputs = [t for each in operands for t in each[:3]], [each[3] for each in operands]
    inputs[place] = value if value is None else value.to(device)
    with pytest.raises(RuntimeError, match=words):
        OPERATORS.quantized_experts(*routed(2, device), *stacks, 0, "silu", None, 0, *inputs)
