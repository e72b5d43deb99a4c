"""How `tune` chooses, survives bad configs and rewrites a table, with made-up times."""

import math
import os
import shutil
import subprocess
import sysconfig
import time

import pytest

from nvfp4_dual_gemm import _paths
from nvfp4_dual_gemm._bench import table
from nvfp4_dual_gemm._bench.shapes import RANKED, Shape
from nvfp4_dual_gemm._commands import tune

SMALL, LARGE = Shape(16, 8, 64), RANKED[1]


def made_up(config, shape):
    """Each other config is the fastest on the first shape, and has no time on the second."""
    if config in ("narrow", "wide"):
        return 2.0 if (config == "narrow") == (shape == SMALL) else 3.0
    if shape == SMALL:
        return 1.0
    if config == "declines":
        return math.inf
    if config == "hangs":
        time.sleep(600)
    if config == "faults":
        os._exit(1)
    raise RuntimeError("wrong result")


@pytest.fixture(params=["sm90", "sm100"])
def path(request, tmp_path):
    name = f"{request.param}_table.h"
    return shutil.copy(_paths.CSRC / "ops/contest" / name, tmp_path / name)


def test_only_timed_rows_change_and_they_name_the_gpu(path):
    before = table.parse(path.read_text())
    assert set(RANKED) <= set(before)
    assert tune.tune(path, [SMALL, LARGE], ["narrow", "wide"], made_up, "One GPU")
    assert tune.tune(path, [SMALL], ["wide"], made_up, "Another")
    assert table.parse(path.read_text()) == before | {
        SMALL: table.Row("wide", "Timed on Another."),
        LARGE: table.Row("wide", "Timed on One GPU."),
    }


@pytest.mark.parametrize("path", ["sm90"], indirect=True)
def test_a_config_may_decline_one_shape_and_win_another(path):
    assert tune.tune(path, [SMALL, LARGE], ["declines", "wide"], made_up, "GPU")
    rows = table.parse(path.read_text())
    assert (rows[SMALL].config, rows[LARGE].config) == ("declines", "wide")
    with pytest.raises(RuntimeError, match=f"failed or declined {LARGE}"):
        tune.tune(path, [LARGE], ["declines"], made_up, "GPU")


def test_the_portable_build_has_no_table():
    with pytest.raises(RuntimeError, match="only Hopper and Blackwell have a table"):
        table.path_for(80)


def test_the_table_is_laid_out_as_clang_format_would(path):
    clang_format = shutil.which("clang-format", path=sysconfig.get_path("scripts"))
    if not clang_format:
        pytest.skip("needs clang-format")
    assert tune.tune(path, [SMALL], ["narrow"], made_up, "NVIDIA H100 80GB HBM3")
    style = f"--style=file:{_paths.ROOT / '.clang-format'}"
    assert subprocess.check_output([clang_format, style, path], text=True) == path.read_text()


@pytest.mark.parametrize("path", ["sm90"], indirect=True)
def test_a_bad_config_costs_only_itself(path, monkeypatch, capsys):
    monkeypatch.setattr(tune, "TIMEOUT_SECONDS", 10)
    configs = ["wrong", "faults", "hangs", "narrow", "wide"]
    assert not tune.tune(path, [SMALL, LARGE], configs, made_up, "GPU")
    rows, output = table.parse(path.read_text()), capsys.readouterr().out
    assert (rows[SMALL].config, rows[LARGE].config) == ("narrow", "wide")
    for why in ("wrong result", "its process died", "no answer in 10 s"):
        assert f"FAILED on {LARGE}: {why}" in output

    before = path.read_text()
    with pytest.raises(RuntimeError, match="every config failed"):
        tune.tune(path, [LARGE], ["wrong"], made_up, "GPU")
    assert path.read_text() == before
