"""Draws the output of `nvfp4-dual-gemm bench --json`. It needs matplotlib.

The ranked shapes become bars. Any other suite becomes time against M, in a panel for each layer.

python examples/plot_bench.py bench.json chart.svg
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

Report = dict[str, Any]

COLUMNS = {
    "submission": ("This kernel", "#1b7837"),
    "library": ("This library", "#1b7837"),
    "dense": ("cuBLAS fp16, decoded beforehand, no gate", "#5b7fa6"),
    "bf16": ("torch in bf16", "#5b7fa6"),
    "humming": ("Humming and a gate pass", "#d9984a"),
    "scaled_mm": ("Two torch._scaled_mm calls", "#9970ab"),
    "read": ("Only reading the operands", "#555555"),
    "floor": ("Floor at the datasheet's rates", "#bbbbbb"),
}


def bars(report: Report) -> Figure:
    rows = [*report["shapes"], report["geomean"] | {"shape": "geomean"}]
    names = [name for name in COLUMNS if name in report["geomean"]["us"]]
    width = 1 / (len(names) + 1)
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    for index, name in enumerate(names):
        label, colour = COLUMNS[name]
        places = [row + (index - (len(names) - 1) / 2) * width for row in range(len(rows))]
        bars = axes.bar(places, [row["us"][name] for row in rows], width, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(rows)), [row["shape"] for row in rows])
    axes.set_ylabel(f"Microseconds a call on {report['gpu']}")
    return figure


def curves(report: Report) -> Figure:
    by_layer: dict[tuple[int, ...], dict[int, dict[str, float]]] = defaultdict(dict)
    for row in report["shapes"]:
        m, *sizes = map(int, row["shape"].split("x"))
        by_layer[tuple(sizes)][m] = row["us"]
    panels = {layer: times for layer, times in by_layer.items() if len(times) > 1}
    across = min(3, len(panels))
    down = -(-len(panels) // across)
    figure = plt.figure(figsize=(10, 0.8 + 3 * down), layout="constrained")
    for index, (layer, times) in enumerate(panels.items()):
        axes = figure.add_subplot(down, across, index + 1)
        for name, (label, colour) in COLUMNS.items():
            if points := [(m, us[name]) for m, us in sorted(times.items()) if name in us]:
                style = "--" if name in ("read", "floor") else ".-"
                axes.loglog(*zip(*points, strict=True), style, color=colour, label=label)
        titles = zip(("N = {}", "K = {}", "{} experts"), layer, strict=False)
        axes.set_title(", ".join(title.format(size) for title, size in titles), fontsize=10)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    figure.supxlabel("Tokens (M)", fontsize=10)
    figure.supylabel(f"Microseconds a call on {report['gpu']}", fontsize=10)
    return figure


def draw(report: Report, path: Path) -> None:
    with plt.rc_context(
        {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = bars(report) if report.get("suite", "ranked") == "ranked" else curves(report)
        legend = figure.axes[0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(path)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
