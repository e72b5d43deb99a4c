"""NVFP4SwiGLU: its result, its checkpoints, and what it survives."""

import copy
import json
import pickle

import pytest
import torch
from library_data import PREFIX, Checkpoint, assert_close, decode, randn, same_bits, swiglu, unblock

from nvfp4_dual_gemm import NVFP4SwiGLU, quantize

save_file = pytest.importorskip("safetensors.torch").save_file

GATE, UP = f"{PREFIX}.gate_proj.", f"{PREFIX}.up_proj."
X = randn(2, 17, 192)


@pytest.fixture
def load(tmp_path_factory):
    def load(tensors):
        file = tmp_path_factory.mktemp("checkpoint") / "model.safetensors"
        save_file(tensors, file)
        return NVFP4SwiGLU.from_checkpoint(file, PREFIX)

    return load


@pytest.fixture(params=[2**-9, None], ids=["static", "weight_only"])
def checkpoint(request):
    return Checkpoint(factors=(0.7, 1.3), input_factor=request.param)


@pytest.fixture
def module(checkpoint, load):
    """Known to be right on a CPU, since most tests then compare it only with itself."""
    module = load(checkpoint.tensors())
    assert_close(module(X), expected(X, checkpoint))
    return module


def expected(x, checkpoint):
    rows = x.cpu().reshape(-1, x.shape[-1])
    factor = checkpoint.input_factor
    if factor is None:
        return swiglu(x.cpu().double(), *checkpoint.weights())
    codes, scales = quantize(rows, factor)
    a = decode(codes, unblock(scales, len(rows), rows.shape[1] // 16)) * factor
    assert (a - rows).norm() < 0.15 * rows.double().norm()  # Rounding to NVFP4 costs about 10%.
    return swiglu(a, *checkpoint.weights()).view(*x.shape[:-1], -1)


def linears(n=136, k=192, bias=False):
    torch.manual_seed(0)
    return torch.nn.Linear(k, n, bias), torch.nn.Linear(k, n, bias)


@pytest.mark.parametrize("input_factor", [2**-9, None])
@pytest.mark.parametrize("names", [("gate_proj", "up_proj"), ("gate_up_proj",), ("w1", "w3")])
@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_every_layout(layout, names, input_factor, load, device):
    for factors in ((0.75, 1.5), (0.75, 0.75)):
        checkpoint = Checkpoint(factors=factors, input_factor=input_factor)
        module = load(checkpoint.tensors(layout, names)).to(device)
        assert_close(module(X.to(device)), expected(X, checkpoint))


def test_the_larger_of_two_input_factors_serves_both(load):
    checkpoint = Checkpoint(input_factor=0.003)
    tensors = checkpoint.tensors() | {GATE + "input_scale": torch.tensor(1e-5)}
    assert_close(load(tensors)(X), expected(X, checkpoint))


@pytest.fixture
def shards(tmp_path):
    """Alternate keys in two files, and a third file that is listed but is of no use and absent."""
    tensors = Checkpoint().tensors() | {"model.layers.10.mlp.gate_proj.bias": torch.ones(1)}
    homes = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({key: t for key, t in tensors.items() if homes[key] == file}, tmp_path / file)
    index = {"weight_map": homes | {"lm_head.weight": "part-2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


def test_sharded_files_with_and_without_their_index(shards):
    index, right = shards / "model.safetensors.index.json", expected(X, Checkpoint())
    assert_close(NVFP4SwiGLU.from_checkpoint(str(index), PREFIX + ".")(X), right)
    assert_close(NVFP4SwiGLU.from_checkpoint(shards, PREFIX)(X), right)
    index.unlink()
    assert_close(NVFP4SwiGLU.from_checkpoint(shards, PREFIX)(X), right)


@pytest.mark.parametrize("kept", [0, 20, -1])
@pytest.mark.parametrize("name", ["part-1.safetensors", "model.safetensors.index.json"])
def test_a_truncated_file_is_named(name, kept, shards):
    (shards / name).write_bytes((shards / name).read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        NVFP4SwiGLU.from_checkpoint(shards, PREFIX)


def test_a_missing_file_or_layer_is_named(shards):
    with pytest.raises(ValueError, match=r"must hold model\.layers\.7\.mlp\.gate_proj and"):
        NVFP4SwiGLU.from_checkpoint(shards, "model.layers.7.mlp")
    (shards / "part-0.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"part-0\.safetensors does not exist"):
        NVFP4SwiGLU.from_checkpoint(shards, PREFIX)


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_each_missing_key_is_named(layout, load):
    tensors = Checkpoint().tensors(layout)
    for key in tensors:
        with pytest.raises(ValueError, match=f"lacks {key}"):
            load({other: t for other, t in tensors.items() if other != key})


def zeros(*shape, dtype=torch.float8_e4m3fn):
    return torch.zeros(shape, dtype=dtype)


# A key, what stands there instead, and what the error must say after naming it.
FOREIGN = {
    "bias": (UP + "bias", torch.ones(136), "is a bias"),
    "unquantised": (GATE + "weight", randn(136, 192), "unquantised or uses another scheme"),
    "fp8": (GATE + "weight", zeros(136, 192), "but is torch.float8_e4m3fn"),
    "int4": (GATE + "weight_packed", zeros(136, 24, dtype=torch.int32), "but is torch.int32"),
    "mxfp4": (GATE + "weight_scale", zeros(136, 6, dtype=torch.uint8), "another scheme"),
    "groups_of_32": (UP + "weight_scale", zeros(136, 6), "one scale for 16 weights"),
    "awq": (GATE + "pre_quant_scale", torch.ones(192), "cannot be ignored"),
    "experts": (GATE + "weight", zeros(2, 136, 96, dtype=torch.uint8), r"must be \(N, K/2\)"),
    "factor_per_row": (UP + "weight_scale_2", torch.ones(136), "must be one float"),
    "uncalibrated": (UP + "input_scale", torch.tensor(0.0), "must be positive and finite"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_what_is_not_plain_nvfp4_is_named(name, load):
    key, tensor, words = FOREIGN[name]
    with pytest.raises(ValueError, match=f"{key} .*{words}"):
        load(Checkpoint().tensors() | {key: tensor})


@pytest.mark.parametrize("input_scale", [None, 4 / 2688])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_from_linears_approximates_them(dtype, input_scale, device):
    gate, up = (linear.to(device, dtype) for linear in linears())
    up.weight.data *= 50  # The two weight factors must differ.
    x = X.to(device, dtype)
    output = NVFP4SwiGLU.from_linears(gate, up, input_scale=input_scale)(x)
    exact = (torch.nn.functional.silu(gate(x)) * up(x)).float()
    assert output.dtype == dtype and output.shape == exact.shape
    # Four roundings to NVFP4, of about 10% each, add in quadrature.
    assert (output - exact).norm() / exact.norm() < 0.23


def test_unfit_linears_and_inputs_are_refused():
    gate, up = linears()
    module = NVFP4SwiGLU.from_linears(gate, up)
    with pytest.raises(RuntimeError, match=r"x must have shape \(..., 192\), but has \(3, 64\)"):
        module(randn(3, 64))
    with pytest.raises(RuntimeError, match="x must have dtype float16 or bfloat16"):
        module(X.float())
    with pytest.raises(RuntimeError, match="x must be on the module's device, cpu, but is on meta"):
        module(X.to("meta"))
    with pytest.raises(ValueError, match="gate has a bias"):
        NVFP4SwiGLU.from_linears(*linears(bias=True))
    with pytest.raises(ValueError, match="have N = 136 and K = 80"):
        NVFP4SwiGLU.from_linears(*linears(k=80))
    with pytest.raises(ValueError, match="up must have gate's shape"):
        NVFP4SwiGLU.from_linears(gate, linears(n=8)[1])
    with pytest.raises(ValueError, match="input_scale must be positive and finite, but is 0"):
        NVFP4SwiGLU.from_linears(gate, up, input_scale=0)
    up.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"up\.weight must be finite"):
        NVFP4SwiGLU.from_linears(gate, up)


def test_any_leading_shape_and_zeros(module, device):
    module.to(device)
    for leading in ((), (0,), (3, 0), (2, 1, 3)):
        output = module(torch.zeros(*leading, 192, dtype=torch.float16, device=device))
        assert output.shape == (*leading, 136) and (output == 0).all()


def test_a_bad_token_spoils_no_other(module, device):
    x = X[0].to(device, copy=True)
    x[5, 9] = 0
    clean = module.to(device)(x)
    x[5, 9] = torch.nan
    output = module(x)
    assert output[5].isnan().all()
    output[5] = clean[5]
    assert same_bits(output, clean)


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
    assert state.keys() == tensors.keys()
    assert all(same_bits(state[key].squeeze(), t.squeeze()) for key, t in tensors.items())
    assert same_bits(load(state)(X), load(tensors)(X))
    assert_close(load(state)(X), expected(X, checkpoint))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("input_scale", [None, 0.5])
def test_load_state_dict(input_scale, assign, module, checkpoint, device):
    x, source = X.to(device), torch.nn.Sequential(module).to(device)
    target = torch.nn.Sequential(NVFP4SwiGLU.from_linears(*linears(), input_scale=input_scale))
    target[0].quantize_input = module.quantize_input
    target.to("meta" if assign else device).load_state_dict(source.state_dict(), assign=assign)
    assert same_bits(target(x), source(x))
    assert_close(target(x), expected(x, checkpoint))


def test_load_state_dict_reports_what_does_not_fit(module):
    state, output = module.state_dict(), module(X)
    assert module.load_state_dict({}, strict=False).missing_keys == list(state)
    assert module.load_state_dict(state | {"x": X}, strict=False).unexpected_keys == ["x"]
    with pytest.raises(RuntimeError, match=r"must be \(136, 96\) for each .* are \(8, 96\)"):
        module.load_state_dict(NVFP4SwiGLU.from_linears(*linears(n=8)).state_dict())
    del state["up_proj.weight_scale"]
    with pytest.raises(RuntimeError, match=r"lacks up_proj\.weight_scale"):
        module.load_state_dict(state)
    assert same_bits(module(X), output)


def test_compiles_to_one_graph(module, device):
    """With the compiler's front end only on a CPU, where its back end is slow to start."""
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(module.to(device), fullgraph=True, dynamic=True, backend=backend)
    for x in (X.to(device), randn(3, 50, 192).to(device)):
        assert same_bits(compiled(x), module(x))


@pytest.mark.gpu
def test_a_captured_graph_follows_new_inputs(module, checkpoint):
    module, x, graph = module.cuda(), X.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(x)
    for seed, size in ((1, 1.0), (2, 0.01)):
        x.copy_(randn(*x.shape, seed=seed) * size)
        graph.replay()
        assert same_bits(output, module(x))
        assert_close(output, expected(x, checkpoint))


@pytest.mark.gpu
@pytest.mark.parametrize("input_scale", [None, 0.01])
def test_overlapped_launches_wait_for_their_inputs(input_scale):
    """Each kernel reads what the one before wrote, and writes where an earlier one read."""
    gate, up = (linear.cuda() for linear in linears(2048, 2048))
    module = NVFP4SwiGLU.from_linears(gate, up, input_scale=input_scale)
    inputs = [randn(256, 2048, seed=seed).cuda() * 4 for seed in range(3)]

    def chain(x, between=lambda: None):
        first = module(x)
        between()
        return module(first)

    right = [chain(x, torch.cuda.synchronize) for x in inputs]
    torch.cuda._sleep(100_000_000)  # Lets the queue fill, so that the kernels run back to back.
    outputs = [chain(inputs[i % 3]) for i in range(300)]
    assert all(torch.equal(output, right[i % 3]) for i, output in enumerate(outputs))
    assert not torch.equal(right[0], right[1])
