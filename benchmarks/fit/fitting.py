"""What the scripts in this folder share: their commands, the fit itself and the report."""

import argparse
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nvfp4_dual_gemm import _paths
from nvfp4_dual_gemm._bench import timing

Costs = dict[str, float]
Row = dict[str, Any]  # A "shape", the GPU's "sms", and "us" by name. "" is the build's own choice.
Estimates = Callable[[Row, Costs], dict[str, float]]  # Microseconds by name.


def present(*headers: str) -> Costs:
    """The constants in the namespace `cost` of some files of csrc/."""
    constants = "".join(
        (_paths.CSRC / header).read_text().split("namespace cost")[1] for header in headers
    )
    return {name: float(value) for name, value in re.findall(r"(k\w+) = ([\d.]+)", constants)}


def fit(rows: Sequence[Row], estimates: Estimates, start: Costs) -> Costs:
    """Least squares on the logarithms, robust to outliers. The card's own speed is left out."""

    def scaled(logs: np.ndarray) -> Costs:
        return {k: start[k] * math.exp(x) for k, x in zip(start, logs, strict=True)}

    def errors(logs: np.ndarray) -> np.ndarray:
        costs, by_shape = scaled(logs), []
        for row in rows:
            ours = estimates(row, costs)
            each = np.log([ours[name] / us for name, us in row["us"].items() if name in ours])
            by_shape.append(each - 0.7 * np.median(each))  # The order within a shape matters most.
        return np.concatenate(by_shape)

    logs, unit = np.zeros(len(start)), np.eye(len(start))
    pull = 0.002 * unit  # What the times cannot tell stays as it is.
    card = np.median(errors(logs))  # So the costs stay in step with other kernels'.
    for _ in range(12):
        error = errors(logs)
        slopes = np.array([(errors(logs + 1e-3 * step) - error) / 1e-3 for step in unit])
        weighted = slopes / np.hypot(1, (error - card) / 0.02)
        gradient = weighted @ (error - card) + pull @ logs
        logs -= 0.7 * np.linalg.solve(weighted @ slopes.T + pull, gradient)
    return {name: float(f"{value:.3g}") for name, value in scaled(logs).items()}


def summary(ratios: Sequence[float]) -> str:
    mean, high = np.exp(np.log(ratios).mean()), np.percentile(ratios, 95)
    return f"geomean {mean:.3f}, 95th percentile {high:.3f}, worst {max(ratios):.3f}"


def report(rows: Sequence[Row], estimates: Estimates, start: Costs, fitted: Costs) -> None:
    for name, value in fitted.items():
        print(f"{name:20}{start[name]:8g} ->{value:8g}")
    print(f"On {len(rows)} shapes outside the fit:")
    for label, costs in ("present", start), ("fitted", fitted):
        ratios = []
        for row in rows:
            expected = estimates(row, costs)
            timed = {name: us for name, us in row["us"].items() if name in expected}
            ratios.append(timed[min(timed, key=expected.__getitem__)] / min(timed.values()))
        print(f"  the {label} constants' choice over their best: {summary(ratios)}")
    ratios = []
    for row in rows:
        peers = row["us"].keys() - estimates(row, start).keys() - {""}
        ratios.append(row["us"][""] / min(row["us"][name] for name in peers))
    print(f"  the build's choice over the best of the peers: {summary(ratios)}")


def main(
    usage: str,
    start: Costs,
    measure: Callable[[int, int], Iterator[Row]],
    estimates: Estimates,
    count: int,
) -> None:
    parser = argparse.ArgumentParser(description=usage.splitlines()[0])
    parser.add_argument("step", choices=["measure", "fit"])
    parser.add_argument("times", type=Path)
    parser.add_argument("--shapes", type=int, default=count, help="how many to measure")
    parser.add_argument("--seed", type=int, default=0, help="which to measure")
    options = parser.parse_args()
    if options.step == "measure":
        timing.require_gpu("measure")
        with options.times.open("w") as file:
            for row in measure(options.shapes, options.seed):
                print(json.dumps(row), file=file, flush=True)
        return
    rows = [json.loads(line) for line in options.times.read_text().splitlines()]
    fitted = fit(rows[1::3] + rows[2::3], estimates, start)
    report(rows[::3], estimates, start, fitted)
