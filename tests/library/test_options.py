"""One default for rounding the input, and a state that remembers what its layer computes."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from library_data import PREFIX, Checkpoint, Experts, X, linears, same_bits, save
from safetensors.torch import load, load_file
from safetensors.torch import save as to_bytes
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)

KEY = "nvfp4_options"


def converted(kind, **options):
    gate, up = linears()
    if kind is NVFP4Linear:
        return kind.from_linear(gate, **options)
    return kind.from_linears(gate, up, **options)


@pytest.fixture(params=[NVFP4Linear, NVFP4SwiGLU])
def kind(request):
    return request.param


def test_no_layer_rounds_its_input_where_that_gains_nothing(kind, tmp_path):
    save(tmp_path, Checkpoint().tensors(), config={"model_type": "llama", "hidden_act": "silu"})
    prefix = f"{PREFIX}.up_proj" if kind is NVFP4Linear else PREFIX
    for build in (
        lambda **options: converted(kind, **options),
        lambda **options: kind.from_checkpoint(tmp_path, prefix, **options),
    ):
        assert same_bits(build()(X), build(quantize_input=False)(X))
        assert not same_bits(build()(X), build(quantize_input=True)(X))


def test_the_default_follows_the_factor_and_the_device(kind, request):
    static, dynamic = converted(kind, input_scale=0.002), converted(kind)
    layer = kind(192, 136)
    layer.load_state_dict({key: t for key, t in static.state_dict().items() if key != KEY})
    pickled = pickle.dumps(layer)
    assert not layer.quantize_input and not same_bits(layer(X), static(X))

    request.getfixturevalue("as_on_a_b200")
    for moved in (layer.to("cpu"), pickle.loads(pickled)):
        assert moved.quantize_input and same_bits(moved(X), static(X))
    layer.load_state_dict(dynamic.state_dict())
    assert not layer.quantize_input and same_bits(layer(X), dynamic(X))


def test_a_factor_that_the_caller_passes_turns_rounding_on(kind):
    assert converted(kind, input_scale=0.002).quantize_input
    assert not converted(kind, input_scale=0.002, quantize_input=False).quantize_input
    with pytest.raises(ValueError, match=r"None, False, True or .fp8., but is 'false'"):
        converted(kind, quantize_input="false")


def by_state_dict(source, target, inputs, folder):
    target.load_state_dict(source.state_dict())
    return target(*inputs)


def by_safetensors(source, target, inputs, folder):
    nested = torch.nn.Sequential(source).state_dict()
    torch.nn.Sequential(target).to("meta").load_state_dict(load(to_bytes(nested)), assign=True)
    return target(*inputs)


def by_functional_call(source, target, inputs, folder):
    return torch.func.functional_call(target, source.state_dict(), inputs)


def by_distributed_checkpoint(source, target, inputs, folder):
    dcp.save(get_model_state_dict(source), checkpoint_id=folder)
    state = get_model_state_dict(target)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(target, state)
    return target(*inputs)


def by_accelerate(source, target, inputs, folder):
    accelerate = pytest.importorskip("accelerate")
    file = save(folder, source.state_dict(), {"format": "pt"}) / "model.safetensors"
    accelerate.load_checkpoint_in_model(target.to("meta"), str(file), {"": "cpu"})
    return target(*inputs)


@pytest.fixture(
    params=[
        by_state_dict,
        by_safetensors,
        by_functional_call,
        by_distributed_checkpoint,
        by_accelerate,
    ]
)
def carry(request, tmp_path):
    """What `target` computes with `source`'s state."""
    return lambda source, target, *inputs: request.param(source, target, inputs, tmp_path)


@pytest.mark.parametrize("options", [{}, {"quantize_input": True}, {"input_scale": 0.002}], ids=str)
def test_an_empty_layer_takes_the_states_choice_of_input(options, kind, carry):
    source, empty = converted(kind, **options), kind(192, 136, input_scale="input_scale" in options)
    assert same_bits(carry(source, empty, X), source(X))


def test_a_choice_of_input_that_clashes_is_refused(kind, carry):
    with pytest.raises((RuntimeError, ValueError), match="quantize_input is True, but the layer's"):
        carry(converted(kind, quantize_input=True), kind(192, 136, quantize_input=False), X)


def test_the_callers_choice_outlasts_a_load_and_a_states_does_not(kind):
    free, rounding = converted(kind), converted(kind, quantize_input=True)
    chosen, empty = kind(192, 136, quantize_input=True), kind(192, 136)
    for state in (rounding.state_dict(), free.state_dict()):
        chosen.load_state_dict(state)
        empty.load_state_dict(state)
    assert same_bits(chosen(X), rounding(X)) and same_bits(empty(X), free(X))


GELU, CLAMPED = {"activation": "gelu_tanh"}, {"limit": 0.3}


@pytest.mark.parametrize(
    ("saved", "built"),
    [(GELU, {}), ({}, GELU), (CLAMPED, {}), ({}, CLAMPED), (CLAMPED, {"limit": 0.31})],
    ids=str,
)
def test_another_gate_is_refused(saved, built, carry):
    words = f"{KEY} says that the state's {next(iter(saved | built))} is"
    with pytest.raises((RuntimeError, ValueError), match=words):
        carry(converted(NVFP4SwiGLU, **saved), NVFP4SwiGLU(192, 136, **built), X)


def test_experts_remember_their_gate(carry):
    source, inputs = Experts().module(**GELU, **CLAMPED), Experts().inputs(9, 2)
    same = NVFP4Experts(5, 192, 64, **GELU, **CLAMPED)
    assert same_bits(carry(source, same, *inputs), source(*inputs))
    with pytest.raises((RuntimeError, ValueError), match="activation is gelu_tanh, but the"):
        carry(source, NVFP4Experts(5, 192, 64, **CLAMPED), *inputs)


def test_a_refused_state_changes_nothing():
    layer = NVFP4SwiGLU.from_linears(*linears(seed=1))
    before = layer(X)
    with pytest.raises(RuntimeError, match="activation is gelu_tanh"):
        state = converted(NVFP4SwiGLU, quantize_input=True, **GELU).state_dict()
        layer.load_state_dict(state, strict=False)
    assert same_bits(layer(X), before)


def test_two_linear_layers_states_make_a_gated_one(tmp_path):
    def state(*choices):
        named = zip(
            ("gate_proj", "up_proj", "down_proj"), (*linears(), linears()[0]), choices, strict=True
        )
        layers = {name: NVFP4Linear.from_linear(x, quantize_input=q) for name, x, q in named}
        return torch.nn.ModuleDict(layers).state_dict()

    tensors, empty = state(None, True, False), NVFP4SwiGLU(192, 136)
    empty.load_state_dict(tensors, strict=False)
    plain = {key: t for key, t in tensors.items() if KEY not in key}
    expected = NVFP4SwiGLU.from_tensors(plain, activation="silu", quantize_input=True)(X)
    from_file = NVFP4SwiGLU.from_checkpoint(save(tmp_path, tensors), "", activation="silu")
    for layer in (empty, from_file, NVFP4SwiGLU.from_tensors(tensors, activation="silu")):
        assert same_bits(layer(X), expected)
    with pytest.raises(ValueError, match=f"up_proj.{KEY} says that the state's quantize_input is"):
        NVFP4SwiGLU.from_tensors(state(False, True, None), activation="silu")


def test_options_alone_are_no_weights(kind):
    layer = converted(kind)
    state = layer.state_dict()
    assert layer.load_state_dict({KEY: state.pop(KEY)}, strict=False) == (list(state), [])


def test_a_saved_state_needs_no_config(tmp_path):
    source = converted(NVFP4SwiGLU, quantize_input=True, **GELU, **CLAMPED)
    save(tmp_path, source.state_dict(prefix="mlp."))
    assert same_bits(NVFP4SwiGLU.from_checkpoint(tmp_path, "mlp")(X), source(X))
    tensors = load_file(tmp_path / "model.safetensors")
    assert same_bits(NVFP4SwiGLU.from_tensors(tensors, "mlp")(X), source(X))
    with pytest.raises(ValueError, match="activation is gelu_tanh, but the layer's is silu"):
        NVFP4SwiGLU.from_checkpoint(tmp_path, "mlp", activation="silu")


@pytest.mark.parametrize(
    "stored", [[9.0, 1.0, 0.0], [1.5, 1.0, 0.0], [1.0, -1.0, 0.0], [1.0, 1.0, 4.0], [1.0, 1.0]]
)
def test_damaged_options_are_refused(stored):
    layer = converted(NVFP4SwiGLU)
    with pytest.raises(RuntimeError, match=f"{KEY} (is damaged|must be)"):
        layer.load_state_dict(layer.state_dict() | {KEY: torch.tensor(stored).double()})


def test_a_compiled_layer_checks_what_it_is_given():
    layer, source = NVFP4SwiGLU(192, 136), converted(NVFP4SwiGLU)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def call(state):
        return torch.func.functional_call(layer, state, (X,))

    assert same_bits(call(dict(source.state_dict())), source(X))
    with pytest.raises(RuntimeError, match=f"must have the {KEY} it is given"):
        call(dict(converted(NVFP4SwiGLU, **GELU).state_dict()))


def test_a_distributed_checkpoint_without_options_loads_in_part(kind, tmp_path):
    """Version 0.1 wrote such ones."""
    source, target = converted(kind), kind(192, 136)
    dcp.save({k: t for k, t in source.state_dict().items() if k != KEY}, checkpoint_id=tmp_path)
    state = get_model_state_dict(target)
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_model_state_dict(target, state)
    assert same_bits(target(X), source(X))
