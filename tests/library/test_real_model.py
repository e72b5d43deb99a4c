"""SmolLM2: a layer that compressed-tensors itself quantised and saved, and the example."""

import copy
import runpy

import pytest
import torch
from library_data import assert_close, decode, swiglu, unblock

from nvfp4_dual_gemm import NVFP4SwiGLU, quantize

transformers = pytest.importorskip("transformers")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 3
PREFIX = f"model.layers.{LAYER}.mlp"
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the wind, "
    "the tide and the names of passing ships in a book that nobody else had read for forty years."
)


def download(kind, **options):
    try:
        return kind.from_pretrained(MODEL, **options)
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")


def quantise_and_save(folder):
    """Returns the layer's real input, and its MLP in fp32 as compressed-tensors simulates it."""
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = download(transformers.AutoModelForCausalLM, dtype=torch.float32)
    model.model.layers = model.model.layers[: LAYER + 1]
    mlp, inputs = model.get_submodule(PREFIX), []
    with torch.no_grad(), mlp.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
        model(**download(transformers.AutoTokenizer)(TEXT, return_tensors="pt"), use_cache=False)
    x = inputs[0][0].bfloat16()

    targets = [f"{PREFIX}.gate_proj", f"{PREFIX}.up_proj"]
    config = quantization.QuantizationConfig(config_groups={"NVFP4": targets})
    quantization.apply_quantization_config(model, config)
    for linear in (mlp.gate_proj, mlp.up_proj):
        weight = linear.weight.detach()
        linear.weight_global_scale.data = generate_gparam(*weight.aminmax())
        linear.input_global_scale.data = generate_gparam(*x.float().aminmax())
        linear.weight_scale.data, _ = calculate_qparams(
            *weight.unflatten(1, (-1, 16)).aminmax(dim=-1),
            linear.quantization_scheme.weights,
            linear.weight_global_scale,
        )
    simulated = copy.deepcopy(mlp)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="20MB")
    compressor.update_config(folder)
    return x, simulated


def simulate(mlp, x):
    """The package's own quantised input, gate weights and up weights."""
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    gate, up, scheme = mlp.gate_proj, mlp.up_proj, mlp.gate_proj.quantization_scheme
    with torch.no_grad():
        return (
            forward_quantize(gate, x.float(), "input", scheme.input_activations).double(),
            forward_quantize(gate, gate.weight, "weight", scheme.weights).double(),
            forward_quantize(up, up.weight, "weight", scheme.weights).double(),
        )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    x, mlp = quantise_and_save(folder)
    return folder, x, simulate(mlp, x)


def assert_matches(module, x, theirs, device):
    a, gate, up = theirs
    state = module.state_dict()
    for name, weight in (("gate_proj", gate), ("up_proj", up)):
        ours = decode(state[f"{name}.weight"], state[f"{name}.weight_scale"])
        torch.testing.assert_close(
            ours * state[f"{name}.weight_scale_2"], weight, rtol=3e-7, atol=0
        )

    def quantised(factor):
        codes, scales = quantize(x.to(device), factor.to(device))
        return decode(codes, unblock(scales, len(x), x.shape[1] // 16)) * factor

    # The package divides where torchao multiplies by a reciprocal, so an exact tie can fall either
    # way. Nudging the factor by a millionth tips the ties, and must explain every difference.
    ours, *nudged = (quantised(state["gate_proj.input_scale"] * f) for f in (1, 0.999999, 1.000001))
    agree, *agree_nudged = (torch.isclose(q, a, rtol=1e-5, atol=0) for q in (ours, *nudged))
    assert (agree | agree_nudged[0] | agree_nudged[1]).all()

    output, rows = module.to(device)(x.to(device)).cpu(), agree.all(dim=1)
    assert rows.sum() >= len(x) // 4
    assert_close(output[rows], swiglu(a, gate, up)[rows])
    assert_close(output, swiglu(ours, gate, up))


def test_a_layer_saved_by_compressed_tensors_matches_its_arithmetic(saved, device):
    folder, x, theirs = saved
    assert_matches(
        NVFP4SwiGLU.from_checkpoint(folder, PREFIX, quantize_input=True), x, theirs, device
    )


def test_an_unquantised_layer_of_that_checkpoint_is_refused(saved):
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.gate_proj\.weight .* unquantised"):
        NVFP4SwiGLU.from_checkpoint(saved[0], "model.layers.0.mlp")


def test_the_example_answers_a_question(device, pytestconfig):
    download(transformers.AutoConfig)
    example = runpy.run_path(pytestconfig.rootpath / "examples" / "smollm2.py")
    model = example["load"](device)
    assert sum(isinstance(module, NVFP4SwiGLU) for module in model.modules()) == 30
    assert "Paris" in example["answer"](model, "What is the capital of France?", tokens=8)
