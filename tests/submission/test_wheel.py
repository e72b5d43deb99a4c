"""The wheel and an install from git each bring two names, and work away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from nvfp4_dual_gemm import _paths
from nvfp4_dual_gemm._library import binaries, entry

pytest.importorskip("hatchling")


def run_in(site, *arguments):
    """Runs a command of the package that is installed in `site`, and nothing else may be."""
    names = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert names - {"bin"} == {"nvfp4_dual_gemm", "nvfp4_dual_gemm_vllm"}
    command = [sys.executable, "-m", "nvfp4_dual_gemm", *arguments]
    environment = os.environ | {"PYTHONPATH": f"{site}:{os.environ.get('PYTHONPATH', '')}"}
    return subprocess.check_output(command, cwd=site.parent, env=environment, text=True)


def test_the_wheel_stands_alone(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=_paths.ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    assert f"{site}/nvfp4_dual_gemm/_shipped/submission.py" in run_in(site, "bundle")
    assert "1 of 1 shapes pass" in run_in(site, "check", "--emulate", "--shape", "8x8x64")
    file = tmp_path / "entry.py"
    file.write_text("import utils\nfrom reference import ref_kernel as custom_kernel")
    assert "1 of 1 shapes pass" in run_in(site, "check", "--shape", "8x8x64", file)


def test_a_wheel_with_binaries_needs_no_compiler_and_no_cache(tmp_path):
    (prebuilt := tmp_path / "prebuilt").mkdir()
    shutil.copy(binaries.QUANTIZE.path("80"), prebuilt)
    shutil.copy(entry.path(), prebuilt)
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    environment = os.environ | {"NVFP4_PREBUILT": str(prebuilt)}
    subprocess.run(build, cwd=_paths.ROOT, env=environment, check=True)
    (wheel,) = tmp_path.glob("*-py3-none-linux_*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    script = """
from nvfp4_dual_gemm._library import binaries, entry
entry.load()
print(binaries.load(binaries.QUANTIZE, "80")._name)
"""
    environment = {"PYTHONPATH": str(site), "PATH": "", "TORCH_EXTENSIONS_DIR": "/dev/null/cache"}
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.startswith(f"{site}/nvfp4_dual_gemm/_prebuilt/quantize_80_")


@pytest.mark.skipif(not (_paths.ROOT / ".git").exists(), reason="needs a git clone")
def test_the_last_commit_installs_from_git(tmp_path):
    site = tmp_path / "site"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", site, f"git+{_paths.ROOT.as_uri()}"], check=True)
    assert f"{site}/nvfp4_dual_gemm/_shipped/submission.py" in run_in(site, "bundle")
    assert (site / "bin/nvfp4-dual-gemm").is_file()
