"""What each release stored still opens whole, and gives the outputs that it gave then.

released/ has a folder for each release: every layer as a state_dict and as a pickle, and
outputs.safetensors with the inputs and each one's output. Nothing there may change.
"""

import copy
from pathlib import Path

import pytest
import torch
from library_data import as_quantised, assert_close, decode, same_bits, swiglu
from safetensors.torch import load_file

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU, load_model

RELEASED = Path(__file__).with_name("released")

# Each layer's class, its sizes, and the options that its state_dict did not hold.
ROUNDS, SILU = {"quantize_input": True}, {"activation": "silu"}
LAYERS = {
    "d5662a9/static": (NVFP4SwiGLU, (128, 40), ROUNDS | SILU),
    "d5662a9/dynamic": (NVFP4SwiGLU, (128, 40), ROUNDS | SILU),
    "292ec37/linear": (NVFP4Linear, (128, 72, True), {}),
    "292ec37/linear_static": (NVFP4Linear, (128, 72), ROUNDS),
    "292ec37/swiglu": (NVFP4SwiGLU, (128, 72), {"activation": "gelu_tanh", "limit": 0.5}),
    "292ec37/experts": (NVFP4Experts, (3, 128, 64), SILU),
}


def from_pickle(name):
    return torch.load(RELEASED / f"{name}.pt", weights_only=False)


def from_state_dict(name):
    kind, sizes, options = LAYERS[name]
    layer = kind(*sizes, **options).bfloat16()
    layer.load_state_dict(load_file(RELEASED / f"{name}.safetensors"))
    return layer


def from_file(name):
    kind, _, options = LAYERS[name]
    return kind.from_checkpoint(RELEASED / f"{name}.safetensors", "", **options)


def assert_as_stored(output, stored):
    """They were computed on a CPU. Another order of summing can move the last bit."""
    atol = stored.abs().max().item() * 2**-9
    torch.testing.assert_close(output.cpu(), stored, rtol=2**-7, atol=atol)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("read", [from_pickle, from_state_dict, from_file])
def test_a_layer(read, name, device):
    layer = copy.deepcopy(read(name)).to(device)
    saved, state = load_file(RELEASED / f"{name}.safetensors"), layer.state_dict()
    assert state.keys() - {"nvfp4_options"} == saved.keys()
    assert all(same_bits(state[key], tensor) for key, tensor in saved.items())
    layer.load_state_dict(state)

    release, kind = name.split("/")
    stored = load_file(RELEASED / release / "outputs.safetensors")
    inputs = ("x", "expert_ids", "weights") if kind == "experts" else ("x",)
    output = layer(*(stored[key].to(device) for key in inputs))
    if kind == "dynamic":  # Its factor was the batch's, and is now each token's.
        weights = (
            decode(saved[f"{p}.weight"], saved[f"{p}.weight_scale"]) * saved[f"{p}.weight_scale_2"]
            for p in ("gate_proj", "up_proj")
        )
        assert_close(output, swiglu(as_quantised(stored["x"]), *weights))
        assert (output.cpu() - stored[kind]).norm() < 0.15 * stored[kind].norm()
    elif device == "cpu":
        assert same_bits(output, stored[kind])
    else:
        assert_as_stored(output, stored[kind])


def test_a_saved_model(device):
    pytest.importorskip("transformers")
    stored = load_file(RELEASED / "292ec37" / "outputs.safetensors")
    model = load_model(RELEASED / "292ec37" / "model").to(device)
    with torch.no_grad():
        logits = model(stored["input_ids"].to(device)).logits.cpu()
    # Attention and norms are torch's, in bf16, and differ a little from one machine to the next.
    assert (logits - stored["model"]).float().norm() < 0.02 * stored["model"].float().norm()


@pytest.mark.parametrize("name", ["linear", "padded", "mlp", "experts"])
def test_the_layers_of_a_pickled_model(name, device):
    """The rest of such a pickle is transformers', and does not outlast its versions."""
    pytest.importorskip("transformers")
    layers = torch.load(RELEASED / "292ec37" / "model_layers.pt", weights_only=False)
    layer, inputs, stored = layers[name]
    layer.to(device).load_state_dict(layer.state_dict())
    assert_as_stored(layer(*(t.to(device) for t in inputs)), stored)
    if name == "padded":
        assert layer.state_dict()["weight"].shape == (13, 40) and layer.requested_input is None


def test_the_quantizer_of_a_pickled_model_saves_it(tmp_path):
    pytest.importorskip("transformers")
    folder = RELEASED / "292ec37"
    model = load_model(folder / "model")
    model.hf_quantizer = torch.load(folder / "model_quantizer.pt", weights_only=False)
    model.save_pretrained(tmp_path)
    saved, stored = (load_file(at / "model.safetensors") for at in (tmp_path, folder / "model"))
    assert saved.keys() == stored.keys()
    assert all(same_bits(saved[key], tensor) for key, tensor in stored.items())
