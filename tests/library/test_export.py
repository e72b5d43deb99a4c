"""A program that torch.export saved runs in a fresh process."""

import subprocess
import sys

import pytest
import torch
from library_data import linears, randn

from nvfp4_dual_gemm import NVFP4Linear, NVFP4SwiGLU


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("n", "k"), [(40, 128), (13, 80)])
def test_a_linear_layer_exports(n, k, strict):
    layer, x = NVFP4Linear.from_linear(linears(n, k, bias=True)[0]), randn(5, k)
    assert torch.equal(torch.export.export(layer, (x,), strict=strict).module()(x), layer(x))


def test_an_exported_program_loads_once_the_package_is_imported(tmp_path, pytestconfig):
    module, x = NVFP4SwiGLU.from_linears(*linears(40, 128), quantize_input=True), randn(5, 128)
    program, call = tmp_path / "program.pt2", tmp_path / "call.pt"
    torch.export.save(torch.export.export(module, (x,)), program)
    torch.save((x, module(x)), call)
    script = """
import sys, nvfp4_dual_gemm, torch
x, expected = torch.load(sys.argv[2])
assert torch.equal(torch.export.load(sys.argv[1]).module()(x), expected)
"""
    command = [sys.executable, "-c", script, program, call]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
