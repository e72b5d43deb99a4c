"""The GeForce kernel in the emulator's strict mode, as the contest and the library run it."""

from functools import partial

import pytest
import torch

import cases
from nvfp4_dual_gemm._commands import main
from nvfp4_dual_gemm.emulator import api
from products import SOFTWARE_WGMMA, Product
from sources import edited

CONFIGS = ["32x64", "64x64", "128x64", "128x128"]
GATED_GEMM, GEMM = Product("gated_gemm", "Nvfp4", 120), Product("gemm", "Nvfp4", 120)

every_config = pytest.mark.parametrize("config", CONFIGS)


def kernel(**options):
    return partial(api.run, **{"arch": 120, "sms": 3, **options})


def test_these_are_all_the_configs():
    assert api.config_names(arch=120) == [*CONFIGS, "mma8", "mma16", "mma24"]


@pytest.mark.parametrize(
    "config", ["128x128", *(pytest.param(each, marks=pytest.mark.slow) for each in CONFIGS[:-1])]
)
@pytest.mark.parametrize("case", cases.CASES, ids=cases.name_of)
def test_case(case, config):
    case(kernel(config=config), "cpu")


@every_config
@pytest.mark.parametrize(
    ("shape", "sms", "seed"),
    [
        pytest.param((1, 8, 64, 1), 1, None, id="half_a_stage"),
        pytest.param((33, 72, 2112, 1), 2, None, id="the_ring_wraps"),
        pytest.param((200, 136, 320, 2), 1, 1, id="a_cta_takes_many_tiles"),
        pytest.param((2100, 8, 64, 1), 7, 2, id="several_bands"),
    ],
)
def test_every_config(config, shape, sms, seed):
    cases.assert_right(kernel(config=config, sms=sms, seed=seed), cases.random_data(*shape))


@pytest.mark.parametrize(
    ("shape", "words"), [((1, 4096, 7168), "portable"), ((512, 4096, 7168), "Li128ELi128E")]
)
def test_what_an_rtx_5090_chooses(shape, words):
    run = kernel(sms=None, clusters=[0])
    (launch,) = run(cases.random_data(*shape)).launches
    assert words in launch["kernel"]


def test_the_command_takes_the_target(capsys):
    check = ["check", "--emulate", "--shape", "129x136x320", "--target"]
    assert (main([*check, "120f"]), main([*check, "90a"])) == (0, 1)
    assert "must be one of 100a, 120f here, but is 90a" in capsys.readouterr().err


@every_config
def test_gemm_with_all_that_its_epilogue_takes(config):
    options = {"bias": True, "row_factors": True, "alphas": (torch.linspace(-1, 2, 328), 1.0)}
    GEMM.check(150, 328, 320, config=config, dtype=torch.bfloat16, sms=2, **options)


@every_config
@pytest.mark.parametrize("n", [8, 64, 72, 128, 136, 256, 264])
def test_gemm_ends_on_either_side(config, n):
    GEMM.check(9, n, 64, config=config, bias=True)


@pytest.mark.slow
@every_config
def test_a_gate_with_all_that_it_takes(config):
    options = {"gelu": True, "limit": 1.5, "row_factors": True, "alphas": (torch.tensor(0.3), 2.0)}
    GATED_GEMM.check(150, 200, 576, config=config, sms=2, **options)


@pytest.mark.slow
def test_the_stand_in_for_hopper_computes_the_same():
    run = kernel(config="128x128", include=[SOFTWARE_WGMMA.with_name("software_fp4")])
    cases.assert_right(run, cases.random_data(70, 136, 192))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        pytest.param("kernel", "ptx::griddepcontrol_wait();", "", id="reads_too_soon"),
        pytest.param("kernel", "&barrier), kMmaWarps)", "&barrier), 4)", id="freed_by_half"),
        pytest.param("loader", "loaded, sizeof stage", "loaded, 1024", id="too_few_bytes"),
        pytest.param("multiply", "stage]); __syncwarp();", "stage]);", id="freed_by_one_lane"),
        pytest.param("multiply", "own.put_in_order(sums[strip]);", "", id="columns_swapped"),
        pytest.param("multiply", "lane / 4, lane % 2", "lane / 4, lane / 2 % 2", id="scale_lanes"),
    ],
)
def test_a_broken_kernel_is_caught(tmp_path, file, old, new):
    broken = edited(tmp_path, f"kernels/sm120/{file}.cuh", old, new)
    run, data = kernel(config="128x128", include=[broken]), cases.random_data(70, 40, 1024)
    with pytest.raises((api.Fault, AssertionError)):
        cases.assert_right(run, data)
