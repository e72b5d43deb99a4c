"""The suites that time a custom_kernel: `ranked` by the contest's method, and `models`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from nvfp4_dual_gemm._bench import peers, report, timing
from nvfp4_dual_gemm._bench.floor import rates_of
from nvfp4_dual_gemm._bench.kernels import load_kernel
from nvfp4_dual_gemm._bench.report import Report
from nvfp4_dual_gemm._bench.shapes import MODELS, RANKED, Shape


def ranked(shapes: Sequence[Shape] | None, file: Path | None) -> Report:
    return _measure(shapes or RANKED, file, lambda _: timing.CONTEST)


def models(shapes: Sequence[Shape] | None, file: Path | None) -> Report:
    shapes = shapes or MODELS
    result = _measure(shapes, file, timing.brief_method_for)
    result["headlines"] = headlines(shapes, result["shapes"])
    return result


def headlines(shapes: Sequence[Shape], rows: Sequence[Report]) -> Report:
    found: Report = {}
    for label, heights in (("M up to 8", range(9)), ("M = 16", [16])):
        if some := [row for shape, row in zip(shapes, rows, strict=True) if shape.m in heights]:
            found |= report.mean_over("read", some, label)
    return found | report.worst_over("humming", rows) | report.worst_over("dense", rows)


def _measure(
    shapes: Sequence[Shape], file: Path | None, method_for: Callable[[Shape], timing.Method]
) -> Report:
    timing.require_room(shapes)
    kernel = load_kernel(file)
    rates, rivals = rates_of(torch.cuda.get_device_name()), peers.available(shapes)

    def measure(shape: Shape) -> Report:
        method = method_for(shape)
        inputs = timing.make_inputs(shape, method)
        ours = {"submission": timing.checked_calls(kernel, shape, inputs)}
        theirs, failures = report.gather_calls(
            {peer.name: partial(peer.checked_calls, inputs) for peer in rivals}
        )
        timings = timing.time_calls(ours | theirs, method)
        floor_us = rates.floor_us(shape.flops, shape.bytes_moved) if rates else None
        method = replace(method, inputs=len(inputs))
        return report.row(str(shape), shape.flops, method, timings, floor_us, failures)

    references = {peer.name: peer.summary for peer in rivals}
    if rates:
        references["floor"] = f"the datasheet's {rates}"
    return report.whole([measure(shape) for shape in shapes], references, "MxNxK")
