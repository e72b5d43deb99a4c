"""`check --library` and the check at first load, on kernels that are right and on broken ones."""

import contextlib

import pytest
import torch

from nvfp4_dual_gemm import NVFP4Linear
from nvfp4_dual_gemm._commands import check_library, main
from nvfp4_dual_gemm._library import binaries, calls, checking, first_load, gpu, trials
from nvfp4_dual_gemm._library.binaries import QUANTIZE, Binary
from nvfp4_dual_gemm.emulator.library import EmulatedGpu
from sources import edited

EMULATED = ["check", "--library", "--emulate"]
every_binary = pytest.mark.parametrize("binary", binaries.all_for("100a"), ids=str)


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """A GPU whose quantise kernels leave out some of the codes."""
    edit = "kernels/quantize/by_token.cuh", "if (group < groups) codes", "if (group < 9) codes"
    return EmulatedGpu("100a", csrc=edited(tmp_path_factory.mktemp("broken"), *edit))


def test_the_report_names_what_served_each_run(monkeypatch, capsys):
    monkeypatch.setattr(binaries, "all_for", lambda _: [Binary("gated_gemm", "Nvfp4"), QUANTIZE])
    assert main([*EMULATED, "--target", "100a", "--shape", "9x64x128"]) == 0
    printed = capsys.readouterr().out
    for words in (
        f"torch {torch.__version__}",
        "gated_gemm_nvfp4 on 9x64x128",
        "as gated_gemm chooses",
        "ok       Blackwell 256x64\n",
        "declined 192x128\n",
        "ok       portable mma24\n",
        "runs match the CPU on an emulated sm_100a",
    ):
        assert words in printed


def test_a_wrong_kernel_fails_the_command(broken, monkeypatch, capsys):
    monkeypatch.setattr(binaries, "all_for", lambda _: [QUANTIZE])
    monkeypatch.setattr(check_library, "EmulatedGpu", lambda _: broken)
    assert main([*EMULATED, "--shape", "3x64x192"]) == 1
    printed = capsys.readouterr().out
    assert "wrong, between (0, 72) and (2, 95)" in printed and "1 of 3 runs match" in printed


def test_a_wrong_kernel_raises_at_first_load(broken):
    with pytest.raises(RuntimeError, match=r"fails its first check.* NVFP4_TARGET=compute_80"):
        first_load.require_right(broken, QUANTIZE)


def test_the_first_load_tries_the_experts_kernels_for_few_pairs(tmp_path):
    """They have no config to be asked for by, so only a trial's sizes lead to them."""
    edit = "kernels/pairwise/output.cuh", "sum.z += term.y", "sum.z = term.y"
    subject = EmulatedGpu("80", csrc=edited(tmp_path, *edit))
    outcomes = checking.check(subject, Binary("experts", "Bfloat16"), trials.SHAPES[-1])
    wrong = {each.served_by: bool(each.error) for each in outcomes if not each.asked_for}
    assert wrong == {"pairwise": True, "portable mma8, unsorted": False}


@every_binary
@pytest.mark.parametrize("shape", trials.SHAPES, ids=str)
def test_a_trial_notices_one_wrong_row_or_value(binary, shape):
    assert binary.operation in calls.TENSORS
    for trial in trials.trials(binary, shape):
        assert trial.compare(trial.expected) is None
        if isinstance(trial.expected, torch.Tensor):
            off, unwritten = trial.expected.clone(), trial.expected.clone()
            off[-1] *= 1.03
            unwritten[0, -1] = torch.nan
            assert trial.compare(off) and trial.compare(unwritten).startswith("1 of ")
        else:
            codes, *others = trial.expected
            assert trial.compare([torch.cat([codes[:-1], codes[-1:].roll(1, 1)]), *others])


def test_trials_ignore_torchs_settings():
    def results():
        return [t.expected for t in trials.trials(Binary("experts", "Bfloat16"), (5, 64, 64))]

    usual, state = results(), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(results(), usual, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--shape 8x8x64", "N and K multiples of 64, but has 8x8x64"),
        ("--shape 8x64x64x2", "L = 1"),
        ("--shape 1000000x1024000x1024", "MiB of memory"),
        ("--target 90a", "the target must be one of 80, "),
    ],
)
def test_refusals(capsys, line, words):
    assert main([*EMULATED, *line.split()]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["--target 100a", "--library --target 80", f"--library {__file__}"]
)
def test_bad_usage(line):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *line.split(maxsplit=2)])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["80", "100a", "120f"])
def test_everything_passes_in_the_emulator(target):
    assert main([*EMULATED, "--target", target]) == 0


@pytest.mark.gpu
def test_everything_passes_on_this_gpu():
    assert main(["check", "--library"]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
def test_the_first_load_is_checked_once_even_inside_a_capture(monkeypatch, captured):
    layer = NVFP4Linear.from_linear(torch.nn.Linear(64, 8)).cuda()
    x = torch.randn(3, 64, dtype=torch.bfloat16, device="cuda")
    expected, checked, require_right = layer(x), [], first_load.require_right
    monkeypatch.setattr(first_load, "_PROVEN_CAPABILITIES", set())
    monkeypatch.setattr(first_load, "require_right", lambda *a: checked.append(require_right(*a)))
    monkeypatch.setattr(gpu.KERNELS, "_kinds", {})
    first_load.require_sound.cache_clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph) if captured else contextlib.nullcontext():
        result, _ = layer(x), layer(x[:2])
    if captured:
        graph.replay()
    assert torch.equal(result, expected) and len(checked) == 1
