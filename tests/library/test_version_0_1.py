"""What was written against version 0.1, or saved by it, keeps working.

released/ holds a static and a dynamic NVFP4SwiGLU that it saved, each as a state_dict and as a
pickle, and their outputs. tests/submission/test_released.py pins the functions' arguments.
"""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from library_data import (
    Problem,
    as_quantised,
    assert_close,
    decode,
    linears,
    nans,
    randn,
    same_bits,
    swiglu,
)
from safetensors.torch import load_file

from nvfp4_dual_gemm import NVFP4SwiGLU

RELEASED = Path(__file__).with_name("released") / "d5662a9"
OPERATORS = torch.ops.nvfp4_dual_gemm
GEMM = (
    "Tensor a, Tensor b1, Tensor b2, Tensor sfa, Tensor sfb1, Tensor sfb2, Tensor? alpha1, "
    "Tensor? alpha2, float value1, float value2, ScalarType out_dtype"
)
SCHEMAS = {
    "dual_gemm": f"({GEMM}) -> Tensor",
    "dual_gemm_out": f"({GEMM}, Tensor(a!) out) -> ()",
    "quantize": "(Tensor x, Tensor? global_scale, float value) -> (Tensor, Tensor)",
    "_dynamic_scale": "(Tensor x) -> Tensor",
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_schema(name):
    assert (
        str(getattr(OPERATORS, name).default._schema) == f"nvfp4_dual_gemm::{name}{SCHEMAS[name]}"
    )


def test_operators(device):
    problem, out = Problem(33, 72, 128, device), nans(33, 72, device=device)
    arguments = *problem.operands, torch.tensor(0.5, device=device), None, 1.0, 0.25, out.dtype
    OPERATORS.dual_gemm_out(*arguments, out)
    assert_close(out, problem.expected(0.5, 0.25))
    assert same_bits(OPERATORS.dual_gemm(*arguments), out)

    x = randn(300, 208).to(device)
    x[130, 17], x[7, 1], x[7, 2] = -77, torch.nan, torch.inf
    assert same_bits(OPERATORS._dynamic_scale(x), torch.tensor(77.0) / 2688)
    assert OPERATORS._dynamic_scale(torch.zeros_like(x)) > 0


def from_pickle(kind):
    return torch.load(RELEASED / f"{kind}.pt", weights_only=False)


def from_state_dict(kind):
    module = NVFP4SwiGLU.from_linears(*linears(40, 128))
    module.load_state_dict(load_file(RELEASED / f"{kind}.safetensors"))
    return module


def from_file(kind):
    return NVFP4SwiGLU.from_checkpoint(RELEASED / f"{kind}.safetensors", "", quantize_input=True)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
@pytest.mark.parametrize("read", [from_pickle, from_state_dict, from_file])
def test_saved_state_opens_whole(read, kind, device):
    module = copy.deepcopy(read(kind)).to(device)
    saved, state = load_file(RELEASED / f"{kind}.safetensors"), module.state_dict()
    assert state.keys() == saved.keys()
    assert all(same_bits(state[key], tensor) for key, tensor in saved.items())

    outputs = load_file(RELEASED / "outputs.safetensors")
    output = module(outputs["x"].to(device))
    if kind == "static":
        assert same_bits(output, outputs[kind])
    else:  # Its factor was the batch's, and is now each token's.
        weights = (
            decode(saved[f"{p}.weight"], saved[f"{p}.weight_scale"]) * saved[f"{p}.weight_scale_2"]
            for p in ("gate_proj", "up_proj")
        )
        assert_close(output, swiglu(as_quantised(outputs["x"]), *weights))
        assert (output.cpu() - outputs[kind]).norm() < 0.15 * outputs[kind].norm()


@pytest.mark.parametrize("imports", ["nvfp4_dual_gemm, torch", "torch, nvfp4_dual_gemm"])
def test_an_exported_program_loads_once_the_package_is_imported(imports, tmp_path, pytestconfig):
    module, x = from_pickle("dynamic"), randn(5, 128)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "program.pt2")
    torch.save((x, module(x)), tmp_path / "call.pt")
    script = f"""
import {imports}
x, expected = torch.load({str(tmp_path / "call.pt")!r})
assert torch.equal(torch.export.load({str(tmp_path / "program.pt2")!r}).module()(x), expected)
"""
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)
