"""Draws the benchmark's figures, with a row for each model. It needs matplotlib.

python -m benchmarks.serving.plot figures.json chart.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from .cases import ENGINES, LONG_PROMPT, MODELS, SEQUENCES, Json

COLOURS = {
    "ours": "#1b7837",
    "ours_fp8": "#7fbf7b",
    "humming": "#d9984a",
    "fp8": "#9970ab",
    "bf16": "#5b7fa6",
}
TITLES = [
    *(f"{count} sequence" + "s" * (count > 1) for count in SEQUENCES),
    f"A prompt of {LONG_PROMPT:,}",
]
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "font.size": 9,
    **{f"axes.spines.{side}": False for side in ("top", "right", "bottom")},
}


def rates(figures: Json) -> list[float]:
    """Tokens a second under each of TITLES, so that longer is better in every panel."""
    return [*figures["tokens_a_second"].values(), 1e3 * LONG_PROMPT / figures["prompt_ms"]]


def draw(report: Json, path: Path) -> None:
    cases = report["cases"]
    models = [model for model in MODELS if f"{model}-ours" in cases]
    figure = plt.figure(figsize=(10, 0.4 + 1.9 * len(models)), layout="constrained")
    for row, model in zip(figure.subfigures(len(models), squeeze=False).flat, models, strict=True):
        engines = {e: cases[f"{model}-{e}"] for e in ENGINES if f"{model}-{e}" in cases}
        names = [f"{ENGINES[e].title}: {engines[e]['model_bytes'] / 1e9:.0f} GB" for e in engines]
        colours = [COLOURS.get(engine, "grey") for engine in engines]
        columns = zip(*map(rates, engines.values()), strict=True)
        panels = row.subplots(1, len(TITLES), sharey=True)
        for axes, title, column in zip(panels, TITLES, columns, strict=True):
            axes.bar_label(axes.barh(names, column, color=colours), fmt="{:,.0f}", padding=3)
            axes.set(xticks=[], xlim=(0, 1.3 * max(column)))
            axes.set_title(title, loc="left", fontsize=9)
            axes.tick_params(length=0)
        panels[0].invert_yaxis()
        row.suptitle(f"{MODELS[model].title}'s shape", x=0.01, ha="left", fontweight="bold")
    figure.supxlabel(f"Tokens a second in vLLM {report['vllm']} on an {report['gpu']}", fontsize=9)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with plt.rc_context(STYLE):
        draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
