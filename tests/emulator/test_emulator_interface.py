"""The emulator's arguments, its builds and its counts."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cases
import reference
from nvfp4_dual_gemm import emulator
from nvfp4_dual_gemm.emulator import api
from nvfp4_dual_gemm.emulator.report import Report

# A stranger's kernel: it sets c to a constant, with a stride between threads.
FILL = """// Flags: -O3 -DSTRIDE=2 -gencode=arch=compute_100a,code=sm_100a
#include "value.h"
__global__ void fill(short* c) { c[(blockIdx.x * 32 + threadIdx.x) * STRIDE] = kValue; }
extern "C" void dual_gemm_entry(void*, void*, void*, void*, void*, void*, short* c,
                                int m, int n, int) {
  fill<<<m * n / 32 / STRIDE, 32>>>(c);
}
"""


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spaces, and a comma")
    (folder / "value.h").write_text("constexpr short kValue = 0x3C00;")
    (folder / "fill.cu").write_text(FILL)
    return folder / "fill.cu"


def test_our_kernel_is_the_default():
    data = cases.random_data(130, 136, 320, 2)
    data[-1].fill_(torch.nan)
    assert emulator.custom_kernel(data) is data[-1]
    assert reference.check_implementation(data, data[-1]) == (True, "")


def test_every_instruction_of_our_kernel_is_supported():
    assert "tcgen05.mma" in api.ptx()
    assert api.unsupported() == []


def test_a_source_runs_with_its_own_flags_and_headers(stranger):
    data = cases.random_data(8, 16, 64)
    data[-1].fill_(2)
    report = api.run(data, source=str(stranger), clusters=[1])
    assert data[-1].flatten().tolist() == [2] * 64 + [1, 2] * 32
    assert report.launches[0]["grid"] == [2, 1, 1]
    assert report.counts["store_sector_efficiency"] == 0.5


def test_an_edited_header_is_rebuilt_once_however_many_ask(stranger, tmp_path):
    source = shutil.copy(stranger, tmp_path)
    (tmp_path / "value.h").write_text("constexpr short kValue = 0x4200;")
    inputs = [cases.random_data(8, 16, 64) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda data: emulator.custom_kernel(data, source), inputs))
    assert [output[0, 0].item() for output in outputs] == [3, 3, 3]
    (tmp_path / "value.h").write_text("constexpr short kValue = 0x4400;")
    assert emulator.custom_kernel(inputs[0], source)[0, 0].item() == 4


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("this is not CUDA", r"could not compile .*broken.cu:\n.*error"),
        ("void f() { cudaDeviceReset(); }", r"(?s)must define dual_gemm_entry.*cudaDeviceReset"),
    ],
)
def test_a_source_that_does_not_build_says_why(tmp_path, text, words):
    (tmp_path / "broken.cu").write_text(text)
    with pytest.raises(RuntimeError, match=words):
        emulator.custom_kernel(cases.random_data(8, 8, 64), tmp_path / "broken.cu")


def test_bad_arguments_are_refused_by_name(stranger):
    data = cases.random_data(8, 16, 128)
    before = cases.bits(data[-1]).clone()
    shuffled = cases.bits(data[7]).contiguous().view(data[7].dtype)
    for spoiled, options, words in [
        (data[:9], {}, "ten tensors"),
        (cases.replaced(data, 1, data[1].to("meta")), {}, "b1 must be a CPU tensor"),
        (cases.replaced(data, 2, None), {}, "b2 must be a CPU tensor"),
        (data, {"config": "none"}, "config must be one of"),
        (data, {"arch": 75}, "arch must be one of"),
        (data, {"clusters": [5], "config": "256x64"}, "cluster 5 was asked for"),
        (data, {"source": "nowhere.cu"}, "nowhere.cu is no file"),
        (data, {"source": stranger, "config": "256x64"}, "for our kernel"),
        (cases.random_data(8, 16, 128, 2), {"source": stranger}, "a must have L = 1"),
        (cases.replaced(data, 7, shuffled), {"source": stranger}, "sfb1_blocked must"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            api.run(spoiled, **options)
    assert torch.equal(cases.bits(data[-1]), before)


def test_counts_add_up_over_the_waves_of_an_sm():
    fields = ("smem_fill_bytes", "mma_cycles", "sfu_ops", "tail_sfu_ops", "store_sectors")

    def cta(sm, work):
        others = {"sm": sm, "store_bytes": 8 * work, "instructions_before_first_load": work}
        return dict.fromkeys(fields, work) | others

    counts = Report({}, [cta(0, 3), cta(1, 5), cta(0, 4)], [], []).counts
    assert (counts["ctas"], counts["smem_fill_bytes"], counts["tail_sfu_ops"]) == (3, 7, 7)
    assert counts["instructions_before_first_load"] == 5
    assert counts["store_sector_efficiency"] == 0.25
