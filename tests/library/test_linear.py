"""NVFP4Linear. What it shares with the other layers is tested with them."""

import pytest
import torch
from library_data import (
    PREFIX,
    Checkpoint,
    X,
    as_quantised,
    assert_close,
    linears,
    randn,
    same_bits,
    save,
)

from nvfp4_dual_gemm import NVFP4Linear

UP = f"{PREFIX}.up_proj"
BIAS = randn(136, seed=1)


@pytest.mark.parametrize("quantize_input", [None, False, True])
@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
@pytest.mark.usefixtures("as_on_a_b200")
def test_from_checkpoint(layout, quantize_input, checkpoint, device, tmp_path):
    extras = {f"{UP}.bias": BIAS, f"{UP}.k_scale": torch.ones(())}
    save(tmp_path, checkpoint.tensors(layout) | extras)
    layer = NVFP4Linear.from_checkpoint(tmp_path, UP, quantize_input=quantize_input).to(device)
    quantised = checkpoint.input_factor if quantize_input is None else quantize_input
    a = as_quantised(X, checkpoint.input_factor) if quantised else X.double()
    assert_close(layer(X.to(device)), a @ checkpoint.weights()[1].T + BIAS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("quantize_input", "error"), [(True, 0.14), (None, 0.1)])
def test_from_linear_approximates_it(quantize_input, error, dtype, device):
    linear, x = linears(bias=True)[0].to(device), X.to(device, dtype)
    output = NVFP4Linear.from_linear(linear, quantize_input=quantize_input)(x)
    exact = linear(x.float())
    assert output.dtype == dtype and not output.requires_grad
    assert 0.85 * error < (output - exact).norm() / exact.norm() < 1.1 * error


def test_only_the_bias_is_converted():
    layer = NVFP4Linear.from_linear(linears(bias=True)[0])
    before, after = layer.state_dict(), layer.half().state_dict()
    assert same_bits(after.pop("bias"), before["bias"].half())
    assert all(same_bits(t, before[key]) for key, t in after.items())


def test_a_bias_is_never_dropped_or_made_up(tmp_path):
    biased, bare = (NVFP4Linear.from_linear(linears(bias=bias)[0]) for bias in (True, False))
    with pytest.raises(RuntimeError, match="bias is a bias, but the module has none"):
        bare.load_state_dict(biased.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="lacks bias"):
        biased.load_state_dict(bare.state_dict())
    save(tmp_path, Checkpoint().tensors() | {f"{UP}.bias": BIAS[:8]})
    with pytest.raises(ValueError, match=r"bias must have shape \(N,\), \(136,\), but has \(8,\)"):
        NVFP4Linear.from_checkpoint(tmp_path, UP)


def test_compiles_to_one_graph(device):
    linear = linears(bias=True)[0].to(device, torch.bfloat16)
    layer = NVFP4Linear.from_linear(linear, quantize_input=True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (X.to(device), X[0, :5].to(device)):
        assert same_bits(compiled(x), layer(x))
