"""The Hopper kernel without a GPU: its PTX in the emulator, with wgmma alone done in software.

This checks the decode, the layouts and every barrier. The real wgmma is left to the GPU tests.
"""

import re
import shutil
from pathlib import Path

import pytest

import cases
from nvfp4_dual_gemm._paths import CSRC
from nvfp4_dual_gemm.emulator import api
from sources import edited

CONFIGS = re.findall(r'sm90::config.*"(.+?)"', (CSRC / "contest/kernels.cu").read_text())
# The ragged ones take minutes here, and the ragged tiles below stand in for them.
SHORT_CASES = [case for case in cases.CASES if not cases.name_of(case).startswith("ragged")]

# CTAs signal each other at CTA scope, as CUTLASS's do: a wider release costs a GPU-wide fence.
pytestmark = pytest.mark.filterwarnings("ignore:\\[cta-scope\\]")


def for_the_emulator(folder, *fault):
    csrc = edited(
        folder / "hopper",
        "contest/kernels.cu",
        '#include "contest/kernels.h"',
        '#undef NVFP4_ARCH\n#define NVFP4_ARCH 90\n#include "contest/kernels.h"',
    )
    shutil.copy(Path(__file__).with_name("software_wgmma.cuh"), csrc / "ptx/wgmma.cuh")
    return edited(folder / "faulty", *fault, source=csrc) if fault else csrc


@pytest.fixture(scope="module")
def csrc(tmp_path_factory):
    return for_the_emulator(tmp_path_factory.mktemp("sm90"))


def emulated(csrc, config, **options):
    def kernel(data):
        report = api.run(data, csrc=csrc, config=config, sms=132, strict=False, **options)
        assert set(report.departures) <= {"cta-scope"}

    return kernel


def check(csrc, config, shape, seed=None):
    cases.assert_right(emulated(csrc, config, seed=seed), cases.random_data(*shape))


@pytest.mark.parametrize("case", SHORT_CASES, ids=cases.name_of)
def test_case(csrc, case):
    case(emulated(csrc, None), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("case", SHORT_CASES, ids=cases.name_of)
@pytest.mark.parametrize("config", CONFIGS)
def test_case_in_every_config(csrc, config, case):
    case(emulated(csrc, config), "cpu")


@pytest.mark.parametrize("config", CONFIGS)
def test_ragged_tile(csrc, config):
    check(csrc, config, (100, 104, 192))


@pytest.mark.parametrize(("config", "k"), [("128x96", 1088), ("32x64/2", 4672)])
def test_ring_wraps(csrc, config, k):
    check(csrc, config, (20, 40, k), seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 2])
@pytest.mark.parametrize("shape", [(130, 200, 320, 2), (100, 72, 4672)], ids=str)
@pytest.mark.parametrize("config", CONFIGS)
def test_every_config_at_length(csrc, config, shape, seed):
    check(csrc, config, shape, seed)


def test_a_stage_reloaded_while_in_use_is_caught(tmp_path):
    fault = "sm90/feed.cuh", "next = index - 1 + Tile::kStages", "next = index + Tile::kStages"
    with pytest.raises(api.Fault, match=r"\[race\]"):
        check(for_the_emulator(tmp_path, *fault), "128x96", (20, 40, 1280))
