"""Which target a GPU gets, and that the contest's kernels compile cleanly for every one."""

import subprocess

import pytest
import torch

from disassembly import assert_clean, slowdowns
from nvfp4_dual_gemm import _build, _jit, _paths
from nvfp4_dual_gemm._sources import CONTEST_KERNELS


@pytest.mark.parametrize("target", sorted({*_jit.ALL_TARGETS} - {"90a", "100a", "120f"}))
def test_target_compiles_cleanly(tmp_path, target):
    """With nvcc alone. test_build.py builds 90a and 100a whole, and the launcher is the same."""
    if target == "88" and int(_jit.toolkit()[1].partition(".")[0]) < 13:
        pytest.skip("sm_88 needs nvcc 13")
    image = tmp_path / "kernels.fatbin"
    command = [
        _build.nvcc(),
        *_jit.nvcc_flags(target),
        "-fatbin",
        "-Xfatbin=-compress=false",
    ]
    result = subprocess.run(
        [*command, "-o", image, CONTEST_KERNELS], cwd=_paths.CSRC, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    if target == _jit.PTX_TARGET:
        assert b".target sm_80" in image.read_bytes() and b"mma.sync" in image.read_bytes()
    else:
        assert_clean(result.stderr, target)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("volatile float x[999]; x[int(p[1])] = 1; *p = x[int(*p)];", "stack"),
        (
            """float d[4] = {};
            for (int i = 0; i < *p; ++i, d[0] *= p[i])
              asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, "
                           "%4, %4, 1, 1, 1, 0, 0;"
                           : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(p));
            *p = d[0] + d[1] + d[2] + d[3];""",
            "is injected",
        ),
    ],
    ids=["local_memory", "serialised_wgmma"],
)
def test_slowdowns_are_noticed(tmp_path, body, words):
    (tmp_path / "slow.cu").write_text(f"__global__ void slow(float* p) {{ {body} }}")
    command = [_build.nvcc(), "-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v", "-cubin"]
    result = subprocess.run([*command, "slow.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert any(words in line for line in slowdowns(result.stderr)), result.stderr


@pytest.mark.parametrize(
    ("capability", "target"), [((10, 3), "103a"), ((8, 9), "89"), ((12, 0), "120a"), ((7, 5), None)]
)
def test_the_gpu_present_decides_the_target(monkeypatch, capability, target):
    monkeypatch.delenv("NVFP4_TARGET", raising=False)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "This GPU")
    if target:
        assert _jit.targets() == [target]
    else:
        with pytest.raises(RuntimeError, match=r"needs compute capability 8\.0, .* GPU has 7\.5"):
            _jit.targets()


def test_a_named_target_overrides_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("NVFP4_TARGET", "compute_80")
    assert _jit.arch(_build.target()) == 80
    monkeypatch.setenv("NVFP4_TARGET", "sm_80")
    with pytest.raises(RuntimeError, match=r"must be one of compute_80, 80, .* but is sm_80"):
        _build.target()
