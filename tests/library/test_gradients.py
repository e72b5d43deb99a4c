"""A forward pass works outside no_grad, and differentiating any of ours raises."""

import pytest
import torch
from library_data import Experts, Problem, assert_close, linears, nans, randn, same_bits
from torch.autograd import forward_ad

from nvfp4_dual_gemm import NVFP4Linear, NVFP4SwiGLU, dequantize, gemm, quantize


def linear(device, **options):
    return NVFP4Linear.from_linear(linears(64, 192)[0], **options).to(device)


def swiglu(device, **options):
    return NVFP4SwiGLU.from_linears(*linears(64, 192), **options).to(device)


def experts(device):
    layer = Experts()
    module, (_, ids, weights) = layer.module(device), layer.inputs(4, 2, device)
    return lambda x: module(x, ids, weights)


def routing_weights(device):
    layer = Experts()
    module, (tokens, ids, _) = layer.module(device), layer.inputs(4, 2, device)
    return lambda x: module(tokens, ids, x[:, :2])


def into_out(device):
    _, *weights = Problem(4, 64, 192, device, dtype=torch.bfloat16).single
    return lambda x: gemm(x, *weights, out=nans(4, 64, dtype=x.dtype, device=device))


WAYS = {
    "linear": lambda device: linear(device, quantize_input=False),
    "linear_rounding": lambda device: linear(device, quantize_input=True),
    "swiglu": lambda device: swiglu(device, quantize_input=False),
    "swiglu_rounding": lambda device: swiglu(device, quantize_input=True),
    "experts": experts,
    "routing_weights": routing_weights,
    "into_out": into_out,
    "round_trip": lambda _: lambda x: dequantize(*quantize(x)),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("way", WAYS)
def test_backward_raises_where_it_would_skip_a_branch(way, compiled, device):
    function = WAYS[way](device)
    x = randn(4, 192, dtype=torch.bfloat16).to(device).requires_grad_()
    with torch.no_grad():
        expected = function(x)
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    y = function(x)
    assert expected.any() and same_bits(y.detach(), expected)
    with pytest.raises(RuntimeError, match="is for inference and has no gradient"):
        (y.sum() + x.sum()).backward()


def test_what_out_held_before_gets_no_gradient(device):
    problem = Problem(4, 64, 192, device, dtype=torch.bfloat16)
    before = torch.ones(4, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    out = gemm(*problem.single, out=2 * before)
    out.sum().backward()
    assert same_bits(out.detach(), gemm(*problem.single)) and not before.grad.any()
    assert_close(out.detach(), problem.product())


@pytest.mark.parametrize(
    ("words", "spoil"),
    [
        ("have shape", lambda out: out.repeat(2, 1, 1)),
        ("have out_dtype", torch.Tensor.float),
        ("be on a's device", lambda out: out.to("meta")),
    ],
)
def test_out_is_held_to_its_rules_when_gradients_are_wanted(words, spoil, device):
    a, *weights = Problem(4, 64, 192, device, dtype=torch.bfloat16).single
    out = spoil(nans(4, 64, dtype=a.dtype, device=device))
    with pytest.raises(RuntimeError, match=f"out must {words}"):
        gemm(a.requires_grad_(), *weights, out=out)
    assert out.is_meta or out.isnan().all()


def with_dual_numbers(function, x):
    with forward_ad.dual_level(), torch.no_grad():  # Which does not stop tangents.
        function(forward_ad.make_dual(x, x))


def with_jvp(function, x):
    torch.func.jvp(function, (x,), (x,))


def with_an_outer_jvp(function, x):
    with_jvp(lambda outer: torch.func.jvp(lambda inner: function(outer), (x,), (x,))[0], x)


def with_compiled_jvp(function, x):
    torch.compiler.reset()
    torch.compile(with_jvp, backend="aot_eager")(function, x)


@pytest.mark.parametrize(
    "mode", [with_dual_numbers, with_jvp, with_an_outer_jvp, with_compiled_jvp]
)
@pytest.mark.parametrize("way", WAYS)
def test_forward_mode_raises_where_it_would_give_zero(way, mode, device):
    function, x = WAYS[way](device), randn(4, 192, dtype=torch.bfloat16).to(device)
    with pytest.raises(RuntimeError, match="forward-mode differentiation reached it"):
        mode(function, x)


def assert_as_on_a_cpu(y, x):
    """Two calls on a GPU may get the same memory, and so agree though neither wrote it."""
    torch.testing.assert_close(y.cpu(), linear("cpu")(x.cpu()), rtol=2**-6, atol=1e-3)


def test_an_input_with_no_tangent_passes(device):
    layer, x = linear(device), randn(4, 192, dtype=torch.bfloat16).to(device)
    with forward_ad.dual_level():
        y = layer(x)
    assert y.any() and same_bits(y, layer(x))
    assert_as_on_a_cpu(y, x)


def test_vmap_gives_each_slice_its_result(device):
    layer, x = linear(device), randn(12, 192, dtype=torch.bfloat16).to(device).view(3, 4, 192)
    y = torch.vmap(layer)(x)
    assert same_bits(y, torch.stack([layer(each) for each in x]))
    assert_as_on_a_cpu(y, x)


def test_what_follows_our_layers_can_be_trained(device):
    head = torch.nn.Linear(64, 1, device=device, dtype=torch.bfloat16)
    hidden = linear(device)(randn(4, 192, dtype=torch.bfloat16).to(device))
    head(hidden).sum().backward()
    torch.testing.assert_close(head.weight.grad[0], hidden.sum(0))
