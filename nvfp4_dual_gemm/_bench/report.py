"""What a suite measured, as the JSON that docs/commands.md describes and as a table."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from nvfp4_dual_gemm._bench.floor import rates_of
from nvfp4_dual_gemm._bench.timing import Call, Method, Timing

Report = dict[str, Any]


def gather_calls(
    peers: Mapping[str, Callable[[], list[Call]]],
) -> tuple[dict[str, list[Call]], dict[str, str]]:
    """The calls of each peer that can make them, and why each other one cannot."""
    calls, failures = {}, {}
    for name, make_calls in peers.items():
        try:
            calls[name] = make_calls()
        except Exception as error:  # Whatever a peer raises costs only its own cell.
            failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    return calls, failures


def row(
    shape: str,
    flops: int,
    method: Method,
    timings: Mapping[str, Timing],
    floor_us: float | None,
    failures: Mapping[str, str],
) -> Report:
    """One shape's times, which it also prints as progress. Ours comes first in `timings`."""
    us = {name: each.us for name, each in timings.items()}
    print(f"{shape}:", ", ".join(f"{name} {time:.1f}" for name, time in us.items()), flush=True)
    if floor_us:
        us["floor"] = floor_us
    return {
        "shape": shape,
        **_with_ratios(us, flops / next(iter(us.values())) / 1e6),
        **asdict(method),
        "timings": {name: asdict(each) for name, each in timings.items()},
        "failures": failures,
    }


def whole(rows: Sequence[Report], references: Mapping[str, str], columns: str) -> Report:
    """A peer that lacks a time on any shape has no mean."""
    mean = statistics.geometric_mean
    names = [name for name in rows[0]["us"] if all(name in row["us"] for row in rows)]
    us = {name: mean(row["us"][name] for row in rows) for name in names}
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "sizes": columns,
        "references": references,
        "shapes": rows,
        "geomean": _with_ratios(us, mean(row["tflops"] for row in rows)),
        "headlines": {},
    }


def _with_ratios(us: Mapping[str, float], tflops: float) -> Report:
    (_, ours), *others = us.items()
    return {"us": us, "tflops": tflops, "ratios": {name: ours / time for name, time in others}}


def mean_over(peer: str, rows: Sequence[Report], of: str) -> Report:
    """A headline, or none if the peer lacks a time."""
    if not all(peer in row["ratios"] for row in rows):
        return {}
    ratio = statistics.geometric_mean(row["ratios"][peer] for row in rows)
    return {f"{of}, geomean over {peer}": {"ratio": ratio}}


def worst_over(peer: str, rows: Sequence[Report]) -> Report:
    """A headline for the shapes on which the peer has a time."""
    if not (timed := [row for row in rows if peer in row["ratios"]]):
        return {}
    worst = max(timed, key=lambda row: row["ratios"][peer])
    return {f"Worst shape over {peer}": {"ratio": worst["ratios"][peer], "shape": worst["shape"]}}


def as_table(report: Report) -> str:
    rows = report["shapes"]
    ours = next(iter(rows[0]["us"]))

    def line(label: str, row: Report) -> str:
        text = f"{label:<20}{row['us'][ours]:10.1f}{row['tflops']:9.0f}"
        for name in report["references"]:
            known = name in row["us"]
            cell = f"{row['us'][name]:.1f} ({row['ratios'][name]:.2f}x)" if known else "-"
            text += f"{cell:>18}"
        return text

    lines = [
        f"{report['gpu']}, torch {report['torch']}, CUDA {report['cuda']}",
        f"Microseconds a call, median of {rows[0]['rounds']} rounds. "
        f"In brackets, the {ours}'s time over that one.",
        "",
        f"{report['sizes']:<20}{ours:>10}{'TFLOP/s':>9}"
        + "".join(f"{name:>18}" for name in report["references"]),
        *(line(row["shape"], row) for row in rows),
        line("geomean", report["geomean"]),
        "",
    ]
    for label, headline in report["headlines"].items():
        place = f", on {headline['shape']}" if "shape" in headline else ""
        lines.append(f"{label}: {headline['ratio']:.2f}x{place}")
    lines += (f"{name}: {summary}" for name, summary in report["references"].items())
    if ours == "submission":  # The library's calls replay from a graph.
        host_us = max(row["timings"][ours]["host_us"] for row in rows)
        lines.append(f"The host takes at most {host_us:.1f} us to queue a call of the submission.")
    if not rates_of(report["gpu"]):
        lines.append("There is no floor, since this GPU's rates are not listed.")
    for row in rows:
        lines += (
            f"{name} failed on {row['shape']}: {why}" for name, why in row["failures"].items()
        )
    return "\n".join(lines)
