"""The script that times the calls which only just take FP8."""

import pytest
import torch

from benchmarks.fit import fp8_rule
from benchmarks.fit.fp8_rule import Case
from nvfp4_dual_gemm._bench import timing
from nvfp4_dual_gemm._bench.layers import Batch, Layer
from nvfp4_dual_gemm._library import binaries, fp8_choice, registry
from nvfp4_dual_gemm._library.kernels import Kernels

CPU = torch.device("cpu")
SMALL = [Case(Layer(64, 256), False), Case(Layer(64, 256), True), Case(Layer(64, 256, 4, 2), True)]


@pytest.fixture(autouse=True)
def small_layers_take_fp8(monkeypatch):
    monkeypatch.setenv("NVFP4_TARGET", binaries.FP8_TARGET)
    for name in ("TOKENS", "ROWS", "EXPERT_TOKENS", "EXPERT_ROWS"):
        monkeypatch.setattr(fp8_choice, f"_LEAST_{name}", 1)
    monkeypatch.setattr(fp8_choice, "_LEAST_PRODUCTS", 3e5)


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_it_starts_where_the_library_first_takes_fp8(case, monkeypatch):
    launched = []
    kernels = Kernels("cpu", lambda binary, _: lambda *_: launched.append(binary))
    for name in ("fp8_gemm", "fp8_gated_gemm", "fp8_experts"):
        monkeypatch.setattr(registry, name, getattr(kernels, name))
    module, first = case.module(), case.token_counts(CPU)[0]
    module.quantize_input = "fp8"
    for tokens in (first - 1, first):
        case.calls([module], [Batch.random(case.layer, tokens)])[0]()
    assert [binary.tokens for binary in launched] == ["Bfloat16", "Fp8"]


@pytest.mark.parametrize(("ratio", "fault"), [(1.02, None), (1.04, "on 12 of them")])
def test_a_loss_of_over_3_percent_fails(ratio, fault, monkeypatch):
    times = {"fp8": timing.Timing(ratio, 0, 0, 0), "16-bit": timing.Timing(1, 0, 0, 0)}
    monkeypatch.setattr(timing, "time_calls", lambda *_, **__: times)
    monkeypatch.setattr(timing, "copies_past_l2", lambda _: 2)
    found = fp8_rule.sweep(SMALL, CPU)
    assert fault in found if fault else found is None


def test_an_output_that_was_not_written_fails(monkeypatch):
    monkeypatch.setattr(registry, "fp8_gemm", lambda a, b, *_: a.new_zeros(len(a), len(b)))
    monkeypatch.setattr(timing, "copies_past_l2", lambda _: 2)
    with pytest.raises(RuntimeError, match="relative error of 1"):
        fp8_rule.sweep(SMALL, CPU)


def test_timing_nothing_fails(monkeypatch):
    monkeypatch.setenv("NVFP4_TARGET", "89")
    monkeypatch.setattr(timing, "copies_past_l2", lambda _: 2)
    assert "none of these calls takes FP8" in fp8_rule.sweep(SMALL, CPU)
