"""NVFP4SwiGLU: what it computes, and how it is called."""

import pytest
import torch
from library_data import PREFIX, Checkpoint, X, assert_close, linears, randn, same_bits

from nvfp4_dual_gemm import NVFP4Linear, NVFP4SwiGLU


@pytest.mark.parametrize("input_scale", [None, 4 / 2688])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_from_linears_approximates_them(dtype, input_scale, device):
    gate, up = (linear.to(device, dtype) for linear in linears())
    up.weight.data *= 50  # The two weight factors must differ.
    x = X.to(device, dtype)
    output = NVFP4SwiGLU.from_linears(gate, up, input_scale=input_scale, quantize_input=True)(x)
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
    with pytest.raises(ValueError, match="have N = 136 and K = 72"):
        NVFP4SwiGLU.from_linears(*linears(k=72))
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


@pytest.mark.parametrize("gate", [{"activation": "gelu_tanh"}, {"limit": 2.0}], ids=str)
def test_other_gates(gate, checkpoint, load, device):
    module = load(checkpoint.tensors(), quantize_input=True, **gate).to(device)
    assert_close(module(X.to(device)), checkpoint.expected(X, True, **gate))


def test_an_unknown_gate_is_refused():
    with pytest.raises(ValueError, match="activation must be silu or gelu_tanh, but is relu"):
        NVFP4SwiGLU(64, 8, activation="relu")
    with pytest.raises(ValueError, match="limit must be positive, but is -1"):
        NVFP4SwiGLU.from_linears(*linears(), limit=-1)


@pytest.mark.parametrize("quantize_input", [False, True])
def test_quantize_input_overrides_the_checkpoint(quantize_input, checkpoint, load, device):
    module = load(checkpoint.tensors(), quantize_input=quantize_input).to(device)
    assert_close(module(X.to(device)), checkpoint.expected(X, quantize_input))


def layers(device, **options):
    gate, up = (linear.to(device) for linear in linears(128, 256))
    return NVFP4SwiGLU.from_linears(gate, up, **options), NVFP4Linear.from_linear(gate, **options)


@pytest.mark.parametrize("quantize_input", [False, True])
def test_a_loud_token_spoils_no_other(quantize_input, device):
    x, noise = randn(8, 256), torch.randint(-(2**15), 2**15, (8, 256), dtype=torch.int16)
    for layer in layers(device, quantize_input=quantize_input):
        quiet, *others = (
            layer(torch.cat([x, rows]).to(device))[:8]
            for rows in (x * 0, x * 0 + 1e6, noise.view(torch.bfloat16))
        )
        assert quiet.any() and all(same_bits(other, quiet) for other in others)


def test_each_token_has_the_whole_range_of_scales(device):
    checkpoint, x = Checkpoint(input_factor=None), X[0] * 8.0 ** torch.arange(-14, 3)[:, None]
    gate = NVFP4Linear(192, 136, quantize_input=True, device=device)
    stem = f"{PREFIX}.gate_proj."
    gate.load_state_dict({k[len(stem) :]: t for k, t in checkpoint.tensors().items() if stem in k})
    exact = x.double() @ checkpoint.weights()[0].T
    error = gate(x.to(device, torch.bfloat16)).cpu() - exact
    assert (error.norm(dim=1) / exact.norm(dim=1)).max() < 0.13


@pytest.mark.parametrize("input_scale", [1e-45, 1e-42, 1e-37, 1e30])
def test_a_dead_layers_input_factor_gives_finite_outputs(input_scale, device):
    x = torch.cat([randn(8, 256), torch.zeros(8, 256)]).to(device, torch.bfloat16)
    for layer in layers(device, input_scale=input_scale):
        assert layer(x).isfinite().all()


def test_small_activations_under_a_fixed_factor(device):
    x = (randn(64, 256) * 0.005).to(device)
    both = layers(device, input_scale=1), layers(device, quantize_input=False)
    for quantised, exact in zip(*both, strict=True):
        error = (quantised(x) - exact(x)).float().norm() / exact(x).float().norm()
        assert 0.05 < error < (0.18 if isinstance(exact, NVFP4SwiGLU) else 0.13)


class Adapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.low_rank = base, torch.nn.Linear(base.in_features, 1, bias=False)
        self.weight, self.bias = base.weight, None

    def forward(self, x):
        return self.base(x) + self.low_rank(x)


class Transposing(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


def test_a_linear_that_does_more_is_refused():
    gate, up = linears()
    with pytest.raises(ValueError, match=r"up must be a plain linear .* has low_rank\.weight"):
        NVFP4SwiGLU.from_linears(gate, Adapter(up))
    hook = gate.register_forward_hook(lambda _, inputs, y: y + inputs[0][:, :1] / 100)
    with hook, pytest.raises(ValueError, match="this Linear computes something other than"):
        NVFP4Linear.from_linear(gate)


def test_a_linear_that_is_only_written_otherwise_is_taken():
    gate, up = linears()
    other = Transposing(192, 136, bias=False)
    other.weight = up.weight
    expected = NVFP4SwiGLU.from_linears(gate, up)(X)
    with gate.register_forward_hook(lambda *_: None):
        assert same_bits(NVFP4SwiGLU.from_linears(gate, other)(X), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_rounds_an_fp32_input(dtype, device):
    x = randn(8, 256, dtype=torch.float32).to(device)
    for layer in layers(device):
        with torch.autocast(device, dtype):
            output = layer(x)
        assert output.any() and same_bits(output, layer(x.to(dtype)))


def test_a_sparse_or_nested_input_is_refused(module):
    with pytest.raises(RuntimeError, match="x must be a dense tensor, but is sparse_coo"):
        module(X.to_sparse())
    with pytest.raises(RuntimeError, match="x must be a dense tensor, but is nested"):
        module(torch.nested.nested_tensor([X[0], X[1, :3]], layout=torch.jagged))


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
        assert_close(output, checkpoint.expected(x))


@pytest.mark.gpu
@pytest.mark.parametrize("input_scale", [None, 0.01])
def test_overlapped_launches_wait_for_their_inputs(input_scale):
    """Each kernel reads what the one before wrote, and writes where an earlier one read."""
    gate, up = (linear.cuda() for linear in linears(2048, 2048))
    module = NVFP4SwiGLU.from_linears(gate, up, input_scale=input_scale, quantize_input=True)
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
