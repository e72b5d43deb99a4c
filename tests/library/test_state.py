"""A layer's state: copies, loads, and the tools that reach into it."""

import copy
import pickle

import pytest
import torch
from library_data import PREFIX, Checkpoint, Experts, X, assert_close, linears, same_bits, save
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU

ROUNDS = {"quantize_input": True}


def test_conversions_and_copies_lose_nothing(module, device):
    state, output = module.state_dict(), module(X)
    moved = copy.deepcopy(module).to(device, torch.bfloat16).half().double().float().cpu()
    for other in (moved, pickle.loads(pickle.dumps(module))):
        assert all(same_bits(t, state[key]) for key, t in other.state_dict().items())
        assert same_bits(other(X), output)


def test_state_dict_is_a_modelopt_checkpoint(load):
    checkpoint = Checkpoint(factors=(0.7, 1.3))
    tensors = checkpoint.tensors()
    state = load(tensors).state_dict(prefix=PREFIX + ".")
    assert state.keys() == {*tensors, f"{PREFIX}.nvfp4_options"}
    assert all(same_bits(state[key].squeeze(), t.squeeze()) for key, t in tensors.items())
    assert same_bits(load(state)(X), load(tensors)(X))
    assert_close(load(state)(X), checkpoint.expected(X))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("input_scale", [None, 0.5])
def test_load_state_dict(input_scale, assign, module, checkpoint, device):
    x, source = X.to(device), torch.nn.Sequential(module).to(device)
    target = torch.nn.Sequential(NVFP4SwiGLU.from_linears(*linears(), input_scale=input_scale))
    target[0].quantize_input = module.quantize_input
    target.to("meta" if assign else device).load_state_dict(source.state_dict(), assign=assign)
    assert same_bits(target(x), source(x))
    assert_close(target(x), checkpoint.expected(x))


def test_load_state_dict_reports_what_does_not_fit(module):
    state, output = module.state_dict(), module(X)
    assert module.load_state_dict({}, strict=False).missing_keys == list(state)[1:]
    assert module.load_state_dict(state | {"x": X}, strict=False).unexpected_keys == ["x"]
    with pytest.raises(RuntimeError, match=r"must be \(136, 96\) for each .* are \(8, 96\)"):
        module.load_state_dict(NVFP4SwiGLU.from_linears(*linears(n=8)).state_dict())
    del state["up_proj.weight_scale"]
    with pytest.raises(RuntimeError, match=r"lacks up_proj\.weight_scale"):
        module.load_state_dict(state)
    assert same_bits(module(X), output)


def swiglu(seed, input_scale=0.003):
    return NVFP4SwiGLU.from_linears(*linears(seed=seed), input_scale=input_scale, **ROUNDS)


def linear(seed, input_scale=0.003):
    return NVFP4Linear.from_linear(
        linears(bias=True, seed=seed)[0], input_scale=input_scale, **ROUNDS
    )


def experts(seed):
    return Experts(seed=seed).module()


def padded(seed):
    return NVFP4SwiGLU.from_linears(*linears(13, 80, seed=seed))


def padded_experts(seed):
    return Experts(k=80, n=48, seed=seed).module()


EMPTY = {
    padded: lambda: NVFP4SwiGLU(80, 13),
    padded_experts: lambda: NVFP4Experts(5, 80, 48),
    swiglu: lambda: NVFP4SwiGLU(192, 136, quantize_input=True, input_scale=True),
    linear: lambda: NVFP4Linear(192, 136, True, quantize_input=True, input_scale=True),
    experts: lambda: NVFP4Experts(5, 192, 64),
}


class Pair:
    """Two layers of one kind and shape, and what each makes of the same inputs."""

    def __init__(self, make, device):
        self.old, self.new, self.empty = make(0).to(device), make(10).to(device), EMPTY[make]
        if isinstance(self.old, NVFP4Experts):
            self.inputs = tuple(Experts(k=self.old.hidden_size).inputs(9, 2, device))
        else:
            self.inputs = (X[..., : self.old.in_features].to(device),)
        self.old_output, self.new_output = self.old(*self.inputs), self.new(*self.inputs)
        assert not same_bits(self.old_output, self.new_output)

    def is_new(self, layer):
        return same_bits(layer(*self.inputs), self.new_output)


@pytest.fixture(params=EMPTY, ids=lambda make: make.__name__)
def pair(request, device):
    return Pair(request.param, device)


def test_writing_into_a_state_dict_changes_nothing_until_it_is_loaded(pair):
    state = pair.old.state_dict()
    for key, tensor in pair.new.state_dict().items():
        state[key].copy_(tensor)
    assert same_bits(pair.old(*pair.inputs), pair.old_output)
    pair.old.load_state_dict(state)
    assert pair.is_new(pair.old)


def test_a_refused_load_changes_nothing(pair):
    state = pair.new.state_dict()
    key = [key for key in state if key.endswith("weight_scale")][-1]
    state[key].view(torch.uint8)[..., 1, 1] = 0x7F
    with pytest.raises(RuntimeError, match=f"{key} must hold no NaN"):
        pair.old.load_state_dict(state)
    assert same_bits(pair.old(*pair.inputs), pair.old_output)


def test_distributed_checkpoints_state_dict(pair):
    set_model_state_dict(pair.old, get_model_state_dict(pair.new))
    assert pair.is_new(pair.old)


def test_functional_call(pair):
    for state in (pair.new.state_dict(), dict(pair.new.named_buffers())):
        assert same_bits(torch.func.functional_call(pair.old, state, pair.inputs), pair.new_output)
    assert same_bits(pair.old(*pair.inputs), pair.old_output)


def test_load_hooks_run(pair):
    def rename(module, state, *_):
        state.update({key.removeprefix("other_"): state.pop(key) for key in list(state)})

    finished = []
    pair.old.register_load_state_dict_pre_hook(rename)
    pair.old.register_load_state_dict_post_hook(lambda module, _: finished.append(module))
    pair.old.load_state_dict({f"other_{key}": t for key, t in pair.new.state_dict().items()})
    assert pair.is_new(pair.old) and finished == [pair.old]


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_offloads_it(offload_buffers, pair, device):
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(pair.new.cpu(), device, offload_buffers=offload_buffers)
    assert pair.is_new(model) and pair.is_new(model)
    assert any(buffer.is_meta for buffer in model.buffers()) == offload_buffers


def test_built_on_the_meta_device(pair, device):
    with torch.device("meta"):
        assigned, filled, by_key = (pair.empty() for _ in range(3))
    state = pair.new.state_dict()
    assert {k: t.shape for k, t in by_key.state_dict().items()} == {
        k: t.shape for k, t in state.items()
    }
    assert by_key(*(t.to("meta") for t in pair.inputs)).shape == pair.new_output.shape
    with pytest.raises(RuntimeError, match="is on the meta device: pass assign=True"):
        assigned.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    filled.to_empty(device=device).load_state_dict(state)
    for key, tensor in state.items():
        owner, _, name = key.rpartition(".")
        setattr(by_key.get_submodule(owner), name, tensor)
    assert pair.is_new(assigned) and pair.is_new(filled) and pair.is_new(by_key)

    by_projection = copy.deepcopy(by_key)
    by_key.finish_loading()
    for weight in by_projection.packed():
        weight.finish_loading()
    for layer in (by_key, by_projection):
        assert all(weight.weight_scale is None for weight in layer.packed()) and pair.is_new(layer)


def test_from_linears_on_the_meta_device():
    with torch.device("meta"):
        module = swiglu(1)
    module.load_state_dict(swiglu(0).state_dict(), assign=True)
    assert same_bits(module(X), swiglu(0)(X))


def test_accelerate_loads_a_layer_that_was_moved_to_the_meta_device(pair, device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    file = save(tmp_path, pair.new.state_dict(), {"format": "pt"}) / "model.safetensors"
    accelerate.load_checkpoint_in_model(pair.old.to("meta"), str(file), {"": "cpu"})
    assert pair.is_new(pair.old.to(device))


def test_weights_are_held_once_at_four_and_a_half_bits():
    gate, up = linears(256, 1024)
    for layer, count in (
        (NVFP4Linear.from_linear(gate), 1),
        (NVFP4SwiGLU.from_linears(gate, up), 2),
        (NVFP4Experts.from_weights(gate.weight[None], up.weight[None], up.weight.T[None]), 3),
    ):
        held = sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers())
        assert 4.5 < 8 * held / (count * 256 * 1024) < 4.501


@pytest.mark.parametrize("make", [swiglu, linear])
def test_a_load_frees_nothing_when_the_input_factor_comes_or_goes(make):
    layer = make(0)
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    for input_scale in (None, 0.01):
        state = make(1, input_scale).state_dict()
        layer.load_state_dict(state)
        assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses
        assert layer.state_dict().keys() == state.keys()
        assert same_bits(layer(X), make(1, input_scale)(X))


@pytest.mark.gpu
@pytest.mark.parametrize("make", [swiglu, linear])
def test_a_captured_graph_follows_a_load(make):
    layer, x, graph = make(0).cuda(), X.cuda(), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        output = layer(x)
    for seed, input_scale in ((1, None), (2, 0.01)):
        other = make(seed, input_scale).cuda()
        layer.load_state_dict(other.state_dict())
        litter = [torch.full((), torch.nan, device="cuda") for _ in range(100)]
        graph.replay()
        assert same_bits(output, other(x)) and output.isfinite().all()
        del litter
