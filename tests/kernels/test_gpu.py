"""submission.py on whichever GPU is present, with its own choice of config and with each forced."""

import os
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import cases
import reference
import submission
from cases import B1, A, C, assert_right, bits, random_data, replaced
from machine import WHY_NO_GPU
from nvfp4_dual_gemm import _build
from nvfp4_dual_gemm._bench.shapes import RANKED, SEED, TESTED, Shape
from submission import custom_kernel

pytestmark = pytest.mark.gpu

CONFIGS = [] if WHY_NO_GPU else submission.operators().config_names()
RISKS = {
    "one_k_step": Shape(128, 128, 64),
    "smallest": Shape(1, 8, 64),
    "ring_wraps": Shape(256, 256, 7168),
    "ragged": Shape(257, 200, 1088),
    "batches": Shape(70, 136, 576, 3),
    "more_tiles_than_sms": Shape(2100, 3000, 320, 2),
}
# Hopper shares their tiles along K: one among many CTAs, a few among all, and after whole waves.
SHARED = [Shape(9, 72, 16448), Shape(130, 2056, 7232), Shape(200, 17416, 2112)]


def forcing(config):
    def kernel(data):
        try:
            submission.operators().run(*data[:3], *data[6:], config)
        except RuntimeError as error:
            if f"{config} declines" not in str(error):
                raise
            custom_kernel(data)  # What a config says it cannot do is left to one that can.
        return data[C]

    return kernel


KERNELS = {"chosen": custom_kernel} | {config: forcing(config) for config in CONFIGS}
every_config = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


@pytest.mark.parametrize("shape", TESTED + RANKED, ids=str)
def test_contest_shape(shape):
    data = reference.generate_input(*shape, SEED)
    clones = tuple(tensor.clone() for tensor in data)  # As the runner passes them.
    output = custom_kernel(clones)
    assert output is clones[C]
    assert reference.check_implementation(data, output) == (True, "")
    assert all(torch.equal(bits(x), bits(y)) for x, y in zip(data[:C], clones[:C], strict=True))


@every_config
@pytest.mark.parametrize("shape", RISKS.values(), ids=RISKS)
def test_risky_shape(kernel, shape):
    assert_right(kernel, random_data(*shape, device="cuda"))


@every_config
@pytest.mark.parametrize("shape", SHARED, ids=str)
def test_same_bits_whatever_the_workspace_held(kernel, shape):
    """Each call gets the memory that the one before used, which holds another input's sums."""
    versions = [random_data(*shape, seed=seed, device="cuda") for seed in range(2)]
    expected = [assert_right(kernel, data).clone() for data in versions]
    differs = torch.zeros((), dtype=torch.bool, device="cuda")
    for call in range(200):
        versions[call % 2][C].fill_(torch.nan)
        differs |= (kernel(versions[call % 2]) != expected[call % 2]).any()
    assert not differs


def test_random_shapes():
    draw = random.Random(0)
    for seed in range(150):
        m, n, k = (int(2 ** draw.uniform(0, most)) for most in (11, 11, 7))
        assert_right(custom_kernel, random_data(m, 8 * n, 64 * k, seed=seed, device="cuda"))


def test_random_shapes_of_few_tokens():
    """On Hopper these have instances of their own."""
    draw = random.Random(1)
    for seed in range(100):
        m, n, k = draw.randint(1, 24), int(2 ** draw.uniform(0, 12)), int(2 ** draw.uniform(0, 7))
        assert_right(custom_kernel, random_data(m, 8 * n, 64 * k, seed=seed, device="cuda"))


@every_config
def test_every_k_tail(kernel):
    for k in range(64, 2600, 64):
        assert_right(kernel, random_data(130, 136, k, seed=k, device="cuda"))


@every_config
@pytest.mark.parametrize("case", cases.CASES, ids=cases.name_of)
def test_case(kernel, case):
    case(kernel, "cuda")


@pytest.mark.parametrize("name", cases.REFUSALS)
def test_refusal(name):
    cases.assert_refused(custom_kernel, "cuda", name)


@pytest.mark.parametrize(("index", "name"), [(A, "a"), (B1, "b1"), (8, "sfb2_blocked"), (C, "c")])
def test_refuses_a_cpu_tensor(index, name):
    data = random_data(8, 8, 64, device="cuda")
    data = replaced(data, index, data[index].cpu())
    with pytest.raises(RuntimeError, match=f": {name} must be a CUDA tensor"):
        custom_kernel(data)
    assert data[C].isnan().all()


def test_refuses_an_unknown_config():
    with pytest.raises(RuntimeError, match=f"config must be one of {CONFIGS[0]}, .* is fastest"):
        forcing("fastest")(random_data(8, 8, 64, device="cuda"))


def test_output_beyond_32_bit_offsets():
    large = cases.Operands.random(131200, 16384, 256, device="cuda")
    small = cases.Operands.random(128, 16384, 256, device="cuda")
    small.codes = [large.codes[A][:, -128:], *large.codes[B1:]]
    small.scales = [large.scales[A][:, -128:], *large.scales[B1:]]
    data = large.data()
    for name, kernel in KERNELS.items():
        data[C].fill_(torch.nan)
        output, expected = kernel(data), assert_right(kernel, small.data())
        assert not output.isnan().any(), name
        assert reference.compare(output[-128:], expected) == (True, ""), name
        # Left to choose, it may split K for one size and not for the other, and round otherwise.
        assert name == "chosen" or torch.equal(output[-128:], expected), name


def test_input_beyond_32_bit_offsets():
    data = random_data(33, 72, 256, 2, device="cuda")
    data = replaced(data, A, cases.relaid(data[A], (128, 1, 2**32 + 16)))
    for kernel in KERNELS.values():
        data[C].fill_(torch.nan)
        assert_right(kernel, data)


@every_config
def test_more_batches_than_a_grid_has_rows(kernel):
    operands = cases.Operands.random(1, 8, 64, 7, device="cuda")
    expected = reference.ref_kernel(operands.data()).repeat(1, 1, 10_000)
    operands.codes = [codes.repeat(10_000, 1, 1) for codes in operands.codes]
    operands.scales = [scales.repeat(10_000, 1, 1) for scales in operands.scales]
    assert reference.compare(kernel(operands.data()), expected) == (True, "")


@every_config
@pytest.mark.parametrize("m", [128, 384])
def test_same_bits_10000_times_among_other_kernels(kernel, m):
    data = random_data(m, 128, 256, device="cuda")
    first = assert_right(kernel, data).clone()
    outputs = first.new_empty(100, *first.shape)
    calls = [replaced(data, C, output) for output in outputs]
    other = torch.ones(2**18, device="cuda")
    for _ in range(100):
        outputs.fill_(torch.nan)
        for call in calls:
            kernel(call)
            other.neg_()
        assert (outputs == first).all()


def test_follows_inputs_overwritten_in_place():
    versions = [random_data(256, 256, 512, seed=seed, device="cuda") for seed in range(3)]
    expected = [assert_right(custom_kernel, version) for version in versions]
    data = random_data(256, 256, 512, seed=3, device="cuda")
    stale = torch.zeros((), dtype=torch.bool, device="cuda")
    for call in range(1000):
        for index in (0, 1, 2, 6, 7, 8):
            bits(data[index]).copy_(bits(versions[call % 3][index]))
        stale |= (custom_kernel(data) != expected[call % 3]).any()
    assert not stale


def test_first_call_on_a_new_thread():
    data = random_data(128, 128, 256, device="cuda")
    with ThreadPoolExecutor(1) as thread:
        assert_right(lambda data: thread.submit(custom_kernel, data).result(), data)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_gpu_of_its_tensors():
    data = random_data(128, 128, 256, device="cuda:1")
    assert_right(custom_kernel, data)
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="b1 must be on a's device, cuda:1, but is on cuda:0"):
        custom_kernel(replaced(data, B1, data[B1].to("cuda:0")))


@pytest.mark.parametrize("shape", [RANKED[0], *SHARED], ids=str)
def test_keeps_no_memory_and_borrows_little(shape):
    data = random_data(*shape, device="cuda")
    for kernel in KERNELS.values():
        data[C].fill_(torch.nan)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        kernel(data)
        assert torch.cuda.memory_allocated() == before
        assert torch.cuda.max_memory_allocated() <= before + 20 * 2**20
        assert_right(lambda data: data[C], data)
    # Nor behind torch's back: the library does not so much as link to an allocator.
    symbols = ["nm", "-Du", _build.build_contest(_build.target())]
    imports = subprocess.check_output(symbols, text=True)
    assert "cudaLaunchKernelExC" in imports and "cudaMalloc" not in imports


@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
def test_compute_sanitizer(tool):
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=_build.nvcc().parent
    )
    if not sanitizer:
        pytest.skip("compute-sanitizer is not installed")
    # Without torch's caching, each tensor is an allocation of its own, and overruns show.
    environment = os.environ | {
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    # The emulator looks for races in the kernels that use TMA.
    names = [name for name in KERNELS if tool != "racecheck" or name.startswith("mma")]
    command = [sanitizer, *options, sys.executable, Path(__file__), *names]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer cannot attach to this GPU")
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert f"{len(names)} kernels are right" in result.stdout
    assert re.search("ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards", result.stdout)


if __name__ == "__main__":  # What the sanitizer runs. Only our kernels touch the GPU.
    for shape in (Shape(1, 8, 64), Shape(130, 200, 2112, 2), SHARED[0], Shape(8, 8, 0)):
        on_cpu = random_data(*shape)
        expected = reference.ref_kernel(on_cpu)
        for name in sys.argv[1:]:
            output = KERNELS[name](tuple(tensor.cuda() for tensor in on_cpu))
            assert reference.compare(output.cpu(), expected) == (True, "")
    print(f"{len(sys.argv) - 1} kernels are right")
