"""The suites `mlp`, `experts` and `fp8`: whole layers on bf16 tokens, in CUDA graphs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor

from nvfp4_dual_gemm._bench import layer_runners, layers, report, timing
from nvfp4_dual_gemm._bench.floor import Rates, rates_of
from nvfp4_dual_gemm._bench.layer_runners import Runner
from nvfp4_dual_gemm._bench.layers import Batch, Layer, Weights
from nvfp4_dual_gemm._bench.peers import require_close
from nvfp4_dual_gemm._bench.report import Report
from nvfp4_dual_gemm._bench.shapes import SEED
from nvfp4_dual_gemm._library.options import InputChoice

_DEPENDENT = "humming with dependent launches"
_BF16 = "torch's bf16 GEMMs on weights decoded beforehand, and a gate pass"
_WITHOUT_FP8 = "16-bit"
FP8_TOLERANCE = 0.1  # Five roundings to four bits come to about 0.07.


def mlp() -> Report:
    return _measure(layers.MLPS, layers.MLP_TOKENS, "TxNxK")


def experts() -> Report:
    return _measure(layers.EXPERT_LAYERS, layers.EXPERT_TOKENS, "TxNxKxE")


@torch.no_grad()
def fp8() -> Report:
    torch.manual_seed(SEED)
    mlps, routed = (
        [row for layer in sizes for row in _rows(layer, layers.FP8_TOKENS, None, "fp8")]
        for sizes in (layers.MLPS, layers.EXPERT_LAYERS)
    )
    references = {_WITHOUT_FP8: "the same layers without FP8", "bf16": _BF16}
    result = report.whole(mlps + routed, references, "TxNxK[xE]")
    longest = [row for row in routed if row["shape"].startswith(f"{layers.FP8_TOKENS[-1]}x")]
    result["headlines"] = (
        report.mean_over("bf16", mlps, "MLPs")
        | report.mean_over(_WITHOUT_FP8, longest, "Experts with the most tokens")
        | report.worst_over(_WITHOUT_FP8, mlps + routed)
    )
    return result


@torch.no_grad()
def _measure(sizes: Sequence[Layer], token_counts: Sequence[int], columns: str) -> Report:
    torch.manual_seed(SEED)
    references = {"bf16": _BF16}
    if find_spec("humming"):
        summary = "Humming and a gate pass, with dependent launches where that is faster"
        references = {"humming": summary} | references
        _compile_humming(sizes, token_counts)
    if rates := rates_of(torch.cuda.get_device_name()):
        references["floor"] = f"the datasheet's {rates}"
    rows = [row for layer in sizes for row in _rows(layer, token_counts, rates)]
    result = report.whole(rows, references, columns)
    result["headlines"] = (
        report.mean_over("humming", rows, "All shapes")
        | report.worst_over("humming", rows)
        | report.worst_over("bf16", rows)
    )
    return result


def _compile_humming(sizes: Sequence[Layer], token_counts: Sequence[int]) -> None:
    with contextlib.suppress(Exception):  # It will fail again, in the shape's own cell.
        from nvfp4_dual_gemm._bench.humming_layers import compile_ahead

        compile_ahead(
            product
            for layer in sizes
            for tokens in token_counts
            for dependent_launch in (False, True)
            for product in layer_runners.humming_products(layer, tokens, dependent_launch)
        )


def _rows(
    layer: Layer,
    token_counts: Sequence[int],
    rates: Rates | None,
    quantize_input: InputChoice = None,
) -> Iterator[Report]:
    with torch.device("cuda"):
        weights = Weights.random(layer)
    gate_up, down = (weight.in_bf16() for weight in weights)
    library = cache(partial(layer_runners.library, layer, weights, quantize_input))
    peers = {"bf16": cache(partial(layer_runners.bf16, layer, gate_up, down))}
    if quantize_input:
        peers[_WITHOUT_FP8] = cache(partial(layer_runners.library, layer, weights))
    elif find_spec("humming"):
        for name, dependent_launch in ("humming", False), (_DEPENDENT, True):
            peers[name] = cache(partial(layer_runners.humming, layer, weights, dependent_launch))

    for tokens in token_counts:
        flops = layers.flops(layer, tokens)
        method = timing.brief_method(flops)
        with torch.device("cuda"):
            batches = [Batch.random(layer, tokens) for _ in range(method.calls)]
        checked = partial(_checked_calls, batches, layers.expected(gate_up, down, batches[-1]))
        ours = {"library": checked(library, FP8_TOLERANCE) if quantize_input else checked(library)}
        theirs, failures = report.gather_calls(
            {name: partial(checked, load) for name, load in peers.items()}
        )
        timings = timing.time_calls(ours | theirs, method, in_graphs=True)
        if dependent := timings.pop(_DEPENDENT, None):
            plain = timings.get("humming", dependent)
            timings["humming"] = plain if plain.us < dependent.us else dependent
        floor_us = rates.floor_us(flops, layers.bytes_moved(layer, batches[0])) if rates else None
        shape = "x".join(str(size) for size in (tokens, layer.n, layer.k, layer.experts) if size)
        yield report.row(shape, flops, method, timings, floor_us, failures)


def _checked_calls(
    batches: Sequence[Batch], expected: Tensor, load: Callable[[], Runner], *tolerance: float
) -> list[timing.Call]:
    calls = [load()(batch) for batch in batches]
    require_close(calls[-1](), expected, *tolerance)
    return [*calls]
