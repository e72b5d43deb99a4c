"""A gate is fused if that is all that happens to a merged layer's output, and never otherwise."""

from types import MethodType

import pytest
from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from nvfp4_dual_gemm_vllm.gates import sole_reader, take_gate


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    monkeypatch.setattr(parameter, "get_tensor_model_parallel_rank", lambda: 0)
    monkeypatch.setattr(parameter, "get_tensor_model_parallel_world_size", lambda: 1)
    with set_current_vllm_config(VllmConfig()):
        yield


def plain(self, x):
    both, _ = self.merged(x)
    return self.act(both)


def scaled(self, x):
    return self.act(2 * self.merged(x)[0])


def scaled_in_place(self, x):
    both, _ = self.merged(x)
    both.mul_(2)
    return self.act(both)


def read_again(self, x):
    both, _ = self.merged(x)
    return self.act(both) + both[:, :32]


def gating_something_else_too(self, x):
    return self.act(self.merged(x)[0]) + self.act(x)


def called_twice(self, x):
    return self.act(self.merged(x)[0]), self.merged(x)[0]


def branching_on_size(self, x):
    both, _ = self.merged(x)
    return self.act(both) if x.shape[0] > 1 else both


def branching_on_an_argument(self, x, mask=None):
    both, _ = self.merged(x)
    return self.act(both) if mask is not None else both


def taken(forward=plain, act=activation.SiluAndMul, widths=(32, 32), bias=False):
    mlp = type("MLP", (nn.Module,), {"forward": plain})()
    mlp.forward = MethodType(forward, mlp)  # As vLLM rewrites transformers' modules.
    mlp.merged = MergedColumnParallelLinear(64, list(widths), bias=bias, disable_tp=True)
    mlp.act = original = act()
    gate = take_gate(mlp, mlp.merged)
    assert (mlp.act is original) == (gate is None)
    return gate


@pytest.mark.parametrize(
    ("rest", "is_sole"),
    [
        (lambda down, hidden: down(hidden), True),
        (lambda down, hidden: down(2 * hidden), False),
        (lambda down, hidden: down(hidden)[0] + hidden.sum(), False),
        (lambda down, hidden: hidden, False),
    ],
)
def test_only_a_sole_reader_is_handed_nvfp4(rest, is_sole):
    mlp = type("MLP", (nn.Module,), {"forward": lambda self, x: rest(self.down, plain(self, x))})()
    mlp.merged = MergedColumnParallelLinear(64, [32, 32], bias=False, disable_tp=True)
    mlp.act, mlp.down = activation.SiluAndMul(), RowParallelLinear(32, 64, disable_tp=True)
    assert take_gate(mlp, mlp.merged)
    assert sole_reader(mlp, mlp.merged) is (mlp.down if is_sole else None)


def test_gates_that_the_kernels_have():
    assert taken() == ("silu", None)
    assert taken(act=lambda: activation.GeluAndMul("tanh")) == ("gelu_tanh", None)
    assert taken(act=lambda: activation.SiluAndMulWithClamp(7)) == ("silu", 7)


@pytest.mark.parametrize(
    "act",
    [
        activation.GeluAndMul,
        activation.MulAndSilu,
        lambda: activation.SiluAndMulWithClamp(7, alpha=1.702),
        lambda: activation.SiluAndMulWithClamp(7, beta=1),
        type("Subclass", (activation.SiluAndMul,), {}),
    ],
)
def test_other_gates(act):
    assert taken(act=act) is None


@pytest.mark.parametrize(
    "forward",
    [
        scaled,
        scaled_in_place,
        read_again,
        gating_something_else_too,
        called_twice,
        branching_on_size,
        branching_on_an_argument,
    ],
)
def test_other_arithmetic(forward):
    assert taken(forward) is None


def test_other_layers():
    assert taken(bias=True) is None
    assert taken(widths=(16, 48)) is None
