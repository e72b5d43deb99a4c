"""The wheel installs one name, and works away from the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from nvfp4_dual_gemm import _paths


def test_the_wheel_stands_alone(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=_paths.ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == [
        "nvfp4_dual_gemm"
    ]

    def run(*arguments):
        command = [sys.executable, "-m", "nvfp4_dual_gemm", *arguments]
        environment = os.environ | {"PYTHONPATH": f"{site}:{os.environ.get('PYTHONPATH', '')}"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert f"{site}/nvfp4_dual_gemm/_shipped/submission.py" in run("bundle")
    assert "1 of 1 shapes pass" in run("check", "--emulate", "--shape", "8x8x64")
