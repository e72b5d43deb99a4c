"""An MLP or a layer of experts is fused only if it computes what the kernels do."""

import pickle

import pytest
import torch
from small_models import assert_computes, build, count, decoded_model, read_config, write_config
from torch import nn
from torch.nn.functional import gelu, silu

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU, load_model, quantize_model
from nvfp4_dual_gemm._models.gate_probes import mlp_form


class MLP(nn.Module):
    def __init__(self, function, sizes):
        super().__init__()
        self.function = function
        for name, (k, n) in sizes.items():
            self.add_module(name, nn.Linear(k, n, bias=False))

    def forward(self, x):
        return self.function(self, x)


APART = {"c": (64, 64), "b": (64, 64), "a": (64, 64)}  # Square, so that no size gives a role away.
JOINED = {"c": (96, 64), "a": (64, 192)}


def joined(combine):
    return lambda m, x: m.c(combine(m.a(x)))


@pytest.mark.parametrize(
    ("function", "sizes", "inputs", "gate"),
    [
        (lambda m, x: m.c(m.b(x) * silu(m.a(x))), APART, ("a", "b"), ("silu", None)),
        (lambda m, x: m.c(m.a(x) * silu(m.b(x))), APART, ("b", "a"), ("silu", None)),
        (
            lambda m, x: m.c(gelu(m.a(x), approximate="tanh") * m.b(x)),
            APART,
            ("a", "b"),
            ("gelu_tanh", None),
        ),
        (
            lambda m, x: m.c(silu(m.a(x).clamp(max=1.7)) * m.b(x).clamp(-1.7, 1.7)),
            APART,
            ("a", "b"),
            ("silu", 1.7),
        ),
        (joined(lambda y: silu(y[..., :96]) * y[..., 96:]), JOINED, ("a",), ("silu", None)),
    ],
)
def test_a_gated_mlp_is_recognised_under_any_names(function, sizes, inputs, gate):
    assert mlp_form(MLP(function, sizes)) == (inputs, "c", gate)


OTHERS = {
    "exact GELU": lambda m, x: m.c(gelu(m.a(x)) * m.b(x)),
    "ReLU": lambda m, x: m.c(m.a(x).relu() * m.b(x)),
    "up plus one": lambda m, x: m.c(silu(m.a(x)) * (m.b(x) + 1)),
    "a scaled input": lambda m, x: m.c(silu(m.a(1.01 * x)) * m.b(x)),
    "a scaled output": lambda m, x: 1.01 * m.c(silu(m.a(x)) * m.b(x)),
    "a clamped output": lambda m, x: m.c(silu(m.a(x)) * m.b(x)).clamp(-1000, 1000),
    "a residual": lambda m, x: x + m.c(silu(m.a(x)) * m.b(x)),
    "only the gate clamped": lambda m, x: m.c(silu(m.a(x).clamp(max=7)) * m.b(x)),
    "a clamp after SiLU": lambda m, x: m.c(silu(m.a(x)).clamp(max=7) * m.b(x).clamp(-7, 7)),
    "a norm": lambda m, x: m.c(nn.functional.rms_norm(silu(m.a(x)) * m.b(x), (64,))),
    "a pair of results": lambda m, x: (m.c(silu(m.a(x)) * m.b(x)), None),
    "a weight used directly": lambda m, x: m.c(silu(x @ m.a.weight.T) * m.b(x)),
    "joined, up first": joined(lambda y: silu(y[..., 96:]) * y[..., :96]),
    "joined, interleaved": joined(lambda y: silu(y[..., ::2]) * y[..., 1::2]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_near_miss_is_not(name):
    assert mlp_form(MLP(OTHERS[name], JOINED if "joined" in name else APART)) is None


@pytest.mark.parametrize("settings", [{"hidden_act": "gelu"}, {"mlp_bias": True}])
def test_an_mlp_that_cannot_be_fused_runs_on_linear_layers(settings, folder, device):
    quantize_model(build("llama", **settings)).save_pretrained(folder)
    model = load_model(folder, device_map=device)
    assert (count(model, NVFP4SwiGLU), count(model, NVFP4Linear)) == (0, 14)
    assert_computes(model, decoded_model(folder))


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_experts_that_cannot_be_fused_run_on_linear_layers(kind, folder, device, caplog):
    quantize_model(build(kind)).save_pretrained(folder)
    write_config(folder, read_config(folder) | {"hidden_act": "relu2"})
    model = load_model(folder, device_map=device)
    assert (count(model, NVFP4Experts), count(model, NVFP4Linear)) == (0, 8 + 24)
    assert "one at a time, slowly" in caplog.text and "lack their activation" in caplog.text
    assert_computes(model, decoded_model(folder))
    model.save_pretrained(folder)
    assert_computes(pickle.loads(pickle.dumps(model)), decoded_model(folder))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, NameError])
def test_a_failure_that_says_nothing_of_the_form_is_raised(error):
    def fail(_mlp, _x):
        raise error("planted")

    with pytest.raises(error, match="planted"):
        mlp_form(MLP(fail, APART))


def test_recognising_leaves_the_module_and_the_random_state_alone():
    mlp = build("llama", torch.float32).model.layers[0].mlp.train()
    x, children = torch.randn(3, 128), list(mlp.children())
    y, state = mlp(x), torch.get_rng_state()
    assert mlp_form(mlp)
    assert mlp.training and list(mlp.children()) == children
    assert torch.equal(mlp(x), y) and torch.equal(torch.get_rng_state(), state)
