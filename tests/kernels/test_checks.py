"""The contest's argument rules, compiled for the CPU: they see addresses, sizes and strides."""

import ctypes
import re
import subprocess

import pytest

import cases
from nvfp4_dual_gemm import _build, _paths
from nvfp4_dual_gemm.emulator import binding

HARNESS = """
#include "bindings/contest/arguments.h"
extern "C" const char* check(const nvfp4::TensorView (&t)[7], int64_t* out) try {
  const nvfp4::Problem p = nvfp4::contest_problem(t);
  for (int64_t x : {p.m, p.n, p.k, p.l}) *out++ = x;
  for (auto x : {p.a, p.b1, p.b2}) *out++ = x.row_stride_bytes, *out++ = x.batch_stride_bytes;
  for (auto x : {p.a, p.b1, p.b2}) *out++ = x.scales_batch_stride_bytes;
  return nullptr;
} catch (const std::exception& error) {
  static std::string message;
  return (message = error.what()).c_str();
}
"""


def view_on(tensor, device):
    view = binding.view_of(tensor, tensor.dtype)
    view.device = device
    return view


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Returns the sizes and strides of the Problem, or raises the refusal."""
    path = tmp_path_factory.mktemp("checks") / "checks.so"
    flags = ["-std=c++17", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{_paths.CSRC}"]
    command = ["c++", *flags, "-isystem", _build.cuda_home() / "include", "-xc++", "-", "-o", path]
    subprocess.run(command, input=HARNESS, text=True, check=True)
    function = ctypes.CDLL(path).check
    function.restype = ctypes.c_char_p

    def check(data, devices=(0,) * 7):
        views = (binding.TensorView * 7)(*map(view_on, (*data[:3], *data[6:]), devices))
        fields = (ctypes.c_int64 * 13)()
        if refusal := function(views, fields):
            raise RuntimeError(refusal.decode())
        return list(fields)

    return check


@pytest.mark.parametrize("name", cases.REFUSALS)
def test_refusal(check, name):
    """Only the words. That c stays untouched is tested where a kernel could run."""
    spoil, words = cases.REFUSALS[name]
    with pytest.raises(RuntimeError, match=re.escape(words)):
        check(spoil(cases.random_data(*cases.REFUSED_SHAPE)))


@pytest.mark.parametrize(
    ("devices", "words"),
    [
        ((-1,) * 7, "a must be a CUDA tensor"),
        ((0, 0, 0, 0, -1, 0, 0), "sfb1_blocked must be a CUDA tensor"),
        ((1, 1, 1, 1, 1, 1, 0), "c must be on a's device, cuda:1, but is on cuda:0"),
    ],
)
def test_devices(check, devices, words):
    with pytest.raises(RuntimeError, match=words):
        check(cases.random_data(8, 8, 64), devices)


def test_a_tensor_whose_memory_was_freed(check):
    data = cases.random_data(8, 8, 64)
    data[cases.B2].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="b2 must have memory"):
        check(data)


def test_strides_reach_the_kernel(check):
    data = cases.random_data(130, 72, 128, 2)
    data = cases.replaced(data, cases.B2, cases.relaid(data[cases.B2], (80, 1, 6400)))
    assert check(data) == [130, 72, 128, 2, 64, 8320, 64, 4608, 80, 6400, 2048, 1024, 1024]


def test_strides_that_are_never_used_become_ones_that_tma_takes(check):
    data = cases.random_data(1, 8, 64)
    data = cases.replaced(data, cases.A, cases.relaid(data[cases.A], (3, 1, 5)))
    assert check(data) == [1, 8, 64, 1, 32, 32, 32, 256, 32, 256, 512, 512, 512]


@pytest.mark.parametrize("sizes", [(0, 8, 64, 1), (8, 0, 64, 1), (8, 8, 0, 1), (8, 8, 64, 0)])
def test_empty_sizes_pass(check, sizes):
    assert tuple(check(cases.random_data(*sizes))[:4]) == sizes
