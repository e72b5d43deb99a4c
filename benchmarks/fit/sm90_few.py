"""Fits the constants of csrc/kernels/sm90_few/estimate.cuh to times of that kernel's cuts.

    python -m benchmarks.fit.sm90_few measure times.jsonl    # On a Hopper GPU.
    python -m benchmarks.fit.sm90_few fit times.jsonl        # Anywhere.

Every third layer stays out of the fit, and the report is on those alone.
"""

import itertools
import random
from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import torch

from . import fitting
from .fitting import Costs, Row
from .forcing import Layer, forcing, product_timer

ESTIMATE = "kernels/sm90_few/estimate.cuh"
HEIGHTS = {1: 7, 8: 7, 16: 7, 32: 5, 48: 4, 64: 4}  # With the most consumers of each.
HIDDEN = (1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
CLOSE, MOST_CUTS = 1.25, 11  # So many are timed, up to this far from the best estimate.
CHOSEN = ""  # The build's own choice is timed too, and so are the other kernels' configs.
OTHERS = {"mma8": range(9), "mma16": range(9, 33), "16x128": range(17), "32x128": range(17, 33)}
OTHERS |= {"32x64/2": range(9, 65), "64x64": range(33, 65), "64x128": range(33, 65)}
OTHERS |= {"64x64/2": range(33, 65)}


def height_for(tokens: int) -> int:
    return min(height for height in HEIGHTS if height >= tokens)


class Cut(NamedTuple):
    panels: int
    ways: int
    splits: int

    def __str__(self) -> str:
        return "".join(map(str, self))  # Also the variant, in hexadecimal.


def microseconds(layer: Layer, cut: Cut, waves: int, c: Costs) -> float:
    """microseconds() of the header."""
    panels, ways, splits = cut
    octets, consumers = height_for(layer.m) // 8, panels * ways
    size, stages = octets * panels, ceil(layer.k / 256 / splits)
    panel = c["kPanel"] + c["kPanelByOctet"] * octets if octets else c["kPanelOfOne"]
    issue = (panel * panels + c["kTokensByOctet"] * octets) * (
        1 + c["kFewConsumers"] / consumers**2
    )
    roomy = height_for(layer.m) <= 16 and consumers <= 4
    limits = (
        stages * issue * (c["kRoomy"] if roomy else 1),
        stages * c["kFeed"],
        stages * (c["kSharedByOctet"] * octets + c["kSharedBySize"] * size),
        ceil(stages / ways) * c["kAloneRoomy" if roomy else "kAlone"] * panel,
        c["kMegabyte"] * 9e-6 / 16 * layer.products * layer.n * layer.k / waves,
    )
    ends = c["kWave"] + c["kByConsumer"] * consumers + c["kByOctet"] * octets
    ends += c["kOutputBySize"] * size + (ways > 1) * (c["kWays"] + c["kWaysBySize"] * size * ways)
    ends += (splits - 1) * (c["kBySplit"] + c["kSplitBySize"] * size / splits)
    return c["kStart"] + waves * (sum(limit**8 for limit in limits) ** (1 / 8) + ends)


def cuts(layer: Layer, sms: int) -> Iterator[tuple[Cut, int]]:
    """Each with its waves. Clusters of more than two can count on five sixths of the SMs."""
    for cut in itertools.starmap(Cut, itertools.product(range(1, 8), range(1, 5), range(1, 9))):
        ctas = ceil(ceil(layer.n / 128) * 2 * layer.products / cut.panels) * cut.splits
        fits = cut.splits <= 2 or (cut.splits not in (6, 7) and 6 * ctas <= 5 * sms)
        if fits and 2 <= cut.panels * cut.ways <= HEIGHTS[height_for(layer.m)]:
            yield cut, ceil(ctas / sms)


def estimates(row: Row, c: Costs) -> dict[str, float]:
    layer = Layer(*row["shape"])
    return {str(cut): microseconds(layer, cut, waves, c) for cut, waves in cuts(layer, row["sms"])}


def draw_layers(count: int, seed: int) -> Iterator[Layer]:
    """The products of made-up models, whole or as one of several ranks has them."""
    draw = random.Random(seed)
    for _ in range(count):
        m, hidden, ranks = (
            draw.choice([1, *HEIGHTS]),
            draw.choice(HIDDEN),
            draw.choice([1, 1, 2, 4]),
        )
        attention, inner = (
            128 * ceil(hidden * draw.uniform(*span) / ranks / 128) for span in ((1, 2), (2.5, 5.5))
        )
        sizes = (
            (attention, hidden, 1),
            (hidden, attention, 1),
            (inner, hidden, 2),
            (hidden, inner, 1),
        )
        yield Layer(m, *draw.choice(sizes))


def measure(count: int, seed: int) -> Iterator[Row]:
    sms, costs = torch.cuda.get_device_properties().multi_processor_count, fitting.present(ESTIMATE)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default one cannot be captured.
    for layer in draw_layers(count, seed):
        time_us = product_timer(layer)
        row: Row = {"shape": layer, "sms": sms, "us": {}}
        expected = estimates(row, costs)
        close = [cut for cut, us in expected.items() if us < CLOSE * min(expected.values())]
        for cut in sorted(close, key=expected.__getitem__)[:MOST_CUTS]:
            try:
                row["us"][cut] = time_us(forcing(f"few{height_for(layer.m)}", int(cut, 16)))
            except RuntimeError as error:
                if "cut that fits" not in str(error):  # Not every one fits shared memory.
                    raise
        for config in (CHOSEN, *(name for name, tokens in OTHERS.items() if layer.m in tokens)):
            row["us"][config] = time_us(forcing(config))
        yield row


if __name__ == "__main__":
    fitting.main(__doc__, fitting.present(ESTIMATE), measure, estimates, count=300)
