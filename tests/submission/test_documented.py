"""A program that follows the last release's manual keeps its names, arguments and flags.

tests/library/test_stored.py pins what such a program stored.
"""

import inspect
import pkgutil

import pytest
import torch

import task
from nvfp4_dual_gemm._commands import main

# Each function's parameters, as the manual gave them.
GATE = 'activation="silu", limit=None'
CONFIGS_GATE = "activation=None, limit=None"
FROM_CHECKPOINT = "path, prefix, *, quantize_input=None"
SIGNATURES = {
    "submission:custom_kernel": "data",
    "reference:generate_input": "m, n, k, l, seed",
    "reference:ref_kernel": "data",
    "reference:check_implementation": "data, output",
    "nvfp4_dual_gemm:dual_gemm": "a, b1, b2, sfa, sfb1, sfb2, *, alpha1=None, alpha2=None, "
    f"{GATE}, out_dtype=None, out=None",
    "nvfp4_dual_gemm:gemm": "a, b, sfa, sfb, *, alpha=None, bias=None, out_dtype=None, out=None",
    "nvfp4_dual_gemm:quantize": "x, global_scale=None",
    "nvfp4_dual_gemm:dequantize": "codes, scales, global_scale=None, *, dtype=torch.float32",
    "nvfp4_dual_gemm:to_blocked": "scales",
    "nvfp4_dual_gemm:NVFP4SwiGLU.from_linears": "gate, up, *, input_scale=None, "
    f"quantize_input=None, {GATE}",
    "nvfp4_dual_gemm:NVFP4SwiGLU.from_checkpoint": f"{FROM_CHECKPOINT}, {CONFIGS_GATE}",
    "nvfp4_dual_gemm:NVFP4SwiGLU.shard": "self, mesh",
    "nvfp4_dual_gemm:NVFP4Linear.from_linear": "linear, *, input_scale=None, quantize_input=None",
    "nvfp4_dual_gemm:NVFP4Linear.from_checkpoint": FROM_CHECKPOINT,
    "nvfp4_dual_gemm:NVFP4Linear.shard": 'self, mesh, by="columns"',
    "nvfp4_dual_gemm:NVFP4Experts.from_weights": f"gate, up, down, *, {GATE}",
    "nvfp4_dual_gemm:NVFP4Experts.from_checkpoint": f"path, prefix, *, {CONFIGS_GATE}",
    "nvfp4_dual_gemm:NVFP4Experts.forward": "self, x, expert_ids, weights",
    "nvfp4_dual_gemm:NVFP4Experts.shard": "self, mesh",
    "nvfp4_dual_gemm.emulator:custom_kernel": "data, source=None, strict=True",
}
COMMAND_LINES = [
    "check",
    "check --shape 8x8x64 --shape 0x8x64x2 FILE",
    "check --emulate --lenient --source FILE --shape 8x8x64",
    "bench",
    "bench --json --shape 8x8x64 --shape 8x8x64x2 FILE",
    "cost --shape 8x8x64",
    "cost --json --source FILE --shape 8x8x64",
    "tune",
    "tune --shape 8x8x64 --shape 16x8x64",
    "bundle",
    "bundle --check",
]


def takes_every_call_of(released, function):
    old, new = (inspect.signature(each).parameters for each in (released, function))
    defaults = {name: each.default for name, each in old.items() if each.default is not each.empty}
    in_order = [name for name, each in old.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    inspect.signature(function).bind(*in_order)
    inspect.signature(function).bind(*(name for name in in_order if name not in defaults))
    inspect.signature(function).bind(**dict.fromkeys(old))
    return list(new)[: len(in_order)] == in_order and all(
        new[name].default == default for name, default in defaults.items() if name in new
    )


@pytest.mark.parametrize("name", SIGNATURES)
def test_function(name):
    released = eval(f"lambda {SIGNATURES[name]}: ...")
    assert takes_every_call_of(released, pkgutil.resolve_name(name))


def test_a_changed_signature_is_noticed():
    def released(x, y, *, z=1): ...

    assert takes_every_call_of(released, lambda x, y=0, w=0, z=1: ...)
    assert not takes_every_call_of(released, lambda y, x, *, z=1: ...)
    assert not takes_every_call_of(released, lambda x, y, *, z=2: ...)
    for broken in (lambda x, y: ..., lambda x, y, *, w, z=1: ..., lambda x, *, y, z=1: ...):
        with pytest.raises(TypeError):
            takes_every_call_of(released, broken)


def test_types():
    assert list(task.TestSpec.__annotations__) == ["m", "n", "k", "l", "seed"]
    assert task.input_t.__args__ == (task.output_t,) * 10 and task.output_t is torch.Tensor


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_command_line(monkeypatch, line):
    calls = []
    words = [__file__ if word == "FILE" else word for word in line.split()]
    run = pkgutil.resolve_name(target := f"nvfp4_dual_gemm._commands.{words[0]}.run")
    monkeypatch.setattr(target, lambda **options: calls.append(options) or True)
    monkeypatch.setattr("nvfp4_dual_gemm._commands.child.isolated", lambda file, words, run: run())
    assert main(words) == 0
    (options,) = calls
    inspect.signature(run).bind(**options)
