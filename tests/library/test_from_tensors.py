"""Layers around tensors that an engine has loaded: merged, of any size, or one rank's share."""

import copy

import pytest
import torch
from library_data import (
    PREFIX,
    Checkpoint,
    Experts,
    as_quantised,
    assert_close,
    decode,
    randn,
    random_matrix,
    same_bits,
    save,
)

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU

FACTORS = torch.tensor([0.7, 1.3, 0.2])
INPUT_FACTORS = torch.tensor([2**-10, 2**-9, 2**-11])


def on(device, tensors):
    return {key: t.to(device) for key, t in tensors.items()}


def compiled(layer):
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")


def merged(parts, k, layout="modelopt"):
    """The tensors of q, k and v as one layer, and its weights."""
    codes, scales = random_matrix(sum(parts), k, seed=3)
    tensors = {"weight": codes, "weight_scale_2": FACTORS, "input_scale": INPUT_FACTORS}
    if layout != "modelopt":
        divisors = {"weight_global_scale": 1 / FACTORS, "input_global_scale": 1 / INPUT_FACTORS}
        tensors = {"weight_packed": codes, **divisors}
    factors = FACTORS.repeat_interleave(torch.tensor(parts))[:, None]
    return tensors | {"weight_scale": scales}, decode(codes, scales) * factors


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize(("parts", "k"), [((128, 32, 40), 192), ((5, 1, 135), 80)])
def test_each_part_keeps_its_factor(parts, k, rounds, layout, device):
    (tensors, weights), x = merged(parts, k, layout), randn(2, 9, k)
    layer = NVFP4Linear.from_tensors(on(device, tensors), parts=parts, quantize_input=rounds)
    output = layer(x.to(device))
    assert_close(output, (as_quantised(x, 2**-9) if rounds else x.double()) @ weights.T)
    assert output.is_contiguous()


def test_a_merged_layer_is_one_launch():
    layer = NVFP4Linear.from_tensors(merged((8, 8, 16), 64)[0], parts=(8, 8, 16))
    graph = torch.export.export(layer, (randn(3, 64),)).graph
    calls = [node.target for node in graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.nvfp4_dual_gemm.gemm.default]


def test_the_parts_factors_survive_the_state(device, tmp_path):
    parts, x = (5, 1, 135), randn(9, 80).to(device)
    layer = NVFP4Linear.from_tensors(on(device, merged(parts, 80)[0]), parts=parts)
    state = layer.state_dict()
    in_place, assigned = NVFP4Linear(80, 141, merged=True), NVFP4Linear(80, 141)
    with pytest.raises(RuntimeError, match="build it with merged=True, or load with assign=True"):
        assigned.load_state_dict(state)
    in_place.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    from_file = NVFP4Linear.from_checkpoint(save(tmp_path, on("cpu", state)), "")
    for other in (in_place, assigned, from_file, NVFP4Linear.from_tensors(state)):
        assert same_bits(other.to(device)(x), layer(x))


@pytest.mark.parametrize(
    ("changes", "parts", "words"),
    [
        ({}, (8, 8, 8), r"parts must be positive and add up to N = 32, but are \[8, 8, 8\]"),
        ({}, (40, -16, 8), "parts must be positive"),
        ({}, (16, 16), r"weight_scale_2 must be one float for each projection, but is \(3,\)"),
        ({}, None, "weight_scale_2 must be one float"),
        ({"weight_scale_2": torch.tensor([1, 1, 0.0])}, (8, 8, 16), "positive and finite"),
        ({"input_scale": torch.tensor([1, torch.nan, 1])}, (8, 8, 16), "positive and finite"),
        ({"pre_quant_scale": torch.ones(64)}, (8, 8, 16), "cannot be ignored"),
    ],
)
def test_parts_that_do_not_fit_are_refused(changes, parts, words):
    with pytest.raises(ValueError, match=words):
        NVFP4Linear.from_tensors(merged((8, 8, 16), 64)[0] | changes, parts=parts)


def fused(experts):
    """Gate and up as one stack, with a pair of factors for each expert."""
    tensors = {key: t for key, t in experts.state.items() if "down" in key}
    for name, join in (("", torch.cat), ("_scale", torch.cat), ("_scale_2", torch.stack)):
        halves = [experts.state[f"{half}_proj.weight{name}"] for half in ("gate", "up")]
        tensors[f"gate_up_proj.weight{name}"] = join(halves, dim=1)
    return tensors


def test_the_codes_are_not_copied(device):
    linear = on(device, merged((8, 8, 16), 64)[0])
    mlp = on(device, Checkpoint().tensors(names=["gate_up_proj"]))
    experts = on(device, fused(Experts()))
    for layer, tensors in (
        (NVFP4Linear.from_tensors(linear, parts=(8, 8, 16)), linear),
        (NVFP4SwiGLU.from_tensors(mlp, PREFIX, activation="silu"), mlp),
        (NVFP4Experts.from_tensors(experts, activation="silu"), experts),
    ):
        given = {t.untyped_storage().data_ptr() for t in tensors.values() if t.dtype == torch.uint8}
        assert {w.weight.untyped_storage().data_ptr() for w in layer.packed()} == given


def test_codes_that_the_kernels_cannot_read_are_copied(device):
    (tensors, weights), x = merged((8, 8, 16), 64), randn(3, 64)
    codes = tensors["weight"].to(device)
    for odd in (
        codes.T.contiguous().T,
        torch.cat([codes[0, :1], codes.flatten()])[1:].view(32, 32),
    ):
        given = on(device, tensors) | {"weight": torch.nn.Parameter(odd, requires_grad=False)}
        layer = NVFP4Linear.from_tensors(given, parts=(8, 8, 16), quantize_input=False)
        assert layer.weight.is_contiguous() and layer.weight.data_ptr() % 16 == 0
        assert_close(layer(x.to(device)), x.double() @ weights.T)


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize(("n", "k"), [(1, 16), (127, 80), (136, 176), (130, 128)])
def test_a_gated_layer_of_any_size(n, k, rounds, device):
    checkpoint, x = Checkpoint(n, k), randn(2, 9, k)
    tensors = on(device, checkpoint.tensors(names=["gate_up_proj"]))
    layer = NVFP4SwiGLU.from_tensors(tensors, PREFIX, activation="silu", quantize_input=rounds)
    assert_close(layer(x.to(device)), checkpoint.expected(x, rounds))
    assert layer(x[:0].to(device)).shape == (0, 9, n)
    assert layer.state_dict()["up_proj.weight"].shape == (n, k // 2)


def test_the_gate_is_not_guessed():
    with pytest.raises(ValueError, match="activation must be given"):
        NVFP4SwiGLU.from_tensors(Checkpoint().tensors(), PREFIX)
    tensors = Checkpoint().tensors() | {f"{PREFIX}.suv_gate": torch.ones(136)}
    with pytest.raises(ValueError, match="suv_gate"):
        NVFP4SwiGLU.from_tensors(tensors, PREFIX, activation="silu")


@pytest.mark.parametrize("tokens", [0, 2, 300])
@pytest.mark.parametrize(("k", "n"), [(192, 64), (128, 352), (80, 16)])
def test_fused_experts_of_any_size(k, n, tokens, device):
    experts = Experts(3, k, n)
    layer = NVFP4Experts.from_tensors(on(device, fused(experts)), activation="silu")
    inputs = experts.inputs(tokens, 2, device)
    for each in (layer, copy.deepcopy(layer)):
        experts.assert_right(each(*inputs), *inputs)
    assert all(same_bits(layer.state_dict()[key], t) for key, t in experts.state.items())


@pytest.mark.parametrize("tokens", [2, 300])
def test_the_shares_of_experts_add_up(tokens, device):
    experts = Experts(count=6)
    x, ids, weights = experts.inputs(tokens, 3, device)
    ids[0] = torch.tensor([-1, 6, -3])
    for own in ([2, 3, 4], [5, 0, 3]):
        share = on(device, {key: t[own] for key, t in experts.state.items()})
        place = torch.full((6,), -1, dtype=torch.int32)
        place[own] = torch.arange(3, dtype=torch.int32)
        layer = NVFP4Experts.from_tensors(share, activation="silu", first_expert=2, all_experts=6)
        outputs = [layer(x, ids, weights, place.to(device))]
        outputs += [layer(x, ids, weights)] * (own == [2, 3, 4])
        local = ids.where(torch.isin(ids, torch.tensor(own, device=device)), -1)
        for output in outputs:
            experts.assert_right(output, x, local, weights)
    with pytest.raises(
        ValueError, match="must place the 3 experts among all_experts = 6, but is 4"
    ):
        NVFP4Experts.from_tensors(share, activation="silu", first_expert=4, all_experts=6)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("parts", [(8, 8, 16), (5, 1, 135)])
def test_a_bias_for_one_call(parts, own, device):
    (tensors, weights), n = merged(parts, 80), sum(parts)
    x, bias, kept = randn(9, 80), torch.arange(n) / 4, torch.arange(n) % 3 / 2 * own
    tensors = on(device, tensors | ({"bias": kept} if own else {}))
    layer = NVFP4Linear.from_tensors(tensors, parts=parts, quantize_input=False)
    assert_close(layer(x.to(device), bias.to(device)), x.double() @ weights.T + kept + bias)
    assert_close(layer(x.to(device)), x.double() @ weights.T + kept)
    with pytest.raises(RuntimeError, match=rf"bias must have shape \(N\) = \({n}\), but has \(1\)"):
        layer(x.to(device), bias[:1].to(device))


def test_the_compiler_knows_that_the_weights_stay_in_place():
    """Otherwise its CUDA graphs would copy them at every call."""
    moving = []

    def backend(graph, _):
        inputs = graph.graph.find_nodes(op="placeholder")
        moving.extend(
            n for n in inputs if not n.meta["tensor_dict"].get("_dynamo_static_input_type")
        )
        return graph

    inputs = Experts().inputs(9, 2)
    for layer in (NVFP4Linear(192, 8, True), NVFP4SwiGLU(192, 8, quantize_input=True)):
        torch.compiler.reset()
        torch.compile(layer, backend=backend, fullgraph=True)(inputs[0])
    torch.compile(Experts().module(), backend=backend, fullgraph=True)(*inputs)
    assert len(moving) == 1 + 1 + 3


def test_all_of_it_is_one_graph_for_any_number_of_tokens(device):
    experts = Experts(3, 80, 16)
    linear = NVFP4Linear.from_tensors(merged((5, 1, 74), 80)[0], parts=(5, 1, 74))
    mlp = NVFP4SwiGLU.from_tensors(Checkpoint(77, 80).tensors(), PREFIX, activation="silu")
    routed = NVFP4Experts.from_tensors(fused(experts), activation="silu")
    torch.nn.ModuleList([linear, mlp, routed]).to(device)
    bias, place = randn(80).to(device), torch.tensor([2, -1, 0], device=device)

    def layers(x, ids, weights):
        return mlp(routed(linear(x, bias), ids, weights, place))

    graph = compiled(layers)
    for tokens, stance in ((9, "default"), (300, "fail_on_recompile")):
        inputs = experts.inputs(tokens, 2, device)
        with torch.compiler.set_stance(stance):
            assert same_bits(graph(*inputs), layers(*inputs))
