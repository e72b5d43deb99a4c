"""Fits the portable kernel's constants to times of its teams, on dense and expert layers.

    python -m benchmarks.fit.portable measure times.jsonl    # On a Hopper GPU.
    python -m benchmarks.fit.portable fit times.jsonl        # Anywhere.

Every third layer stays out of the fit, and the report is on those alone.
"""

import math
import random
from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import torch

from nvfp4_dual_gemm._bench import layers

from . import fitting
from .fitting import Costs, Row
from .forcing import Layer, experts_timer, forcing, product_timer
from .sm90_few import HIDDEN

ESTIMATES = "kernels/portable/estimate.cuh", "kernels/portable/configs_experts.cuh"
SHARED_BYTES = 227 * 1024
CLOSE, MOST_TEAMS = 1.2, 10  # So many are timed, up to this far from the best estimate.
CHOSEN = ""  # The build's own choice is timed too, and so are these configs.
OTHERS = "mma8", "mma16", "16x128", "32x128"


class Teams(NamedTuple):
    warps: int
    size: int
    one_round: bool = False

    @property
    def variant(self) -> int:
        return self.warps << 6 | self.size << 1 | self.one_round


class Work(NamedTuple):
    """Work of the header."""

    runs: int
    units: int
    stages: int
    octets: int
    dense: bool  # With NVFP4 tokens. An expert's are 16-bit.
    sms: int

    def room(self, warps: int) -> int:
        buffers = 2 * 2304 + self.octets * (1152 if self.dense else 4096)
        return (SHARED_BYTES // warps - buffers) // (512 * self.octets)

    def microseconds(self, t: Teams, c: Costs) -> float:
        runs, units, stages, octets, _, sms = self
        ctas = min(runs * units, sms)
        if runs == 1:
            ctas = ceil(units / ceil(units / ctas))
        teams = t.warps // t.size * ctas
        rounds = ceil(runs * ceil(units / self.room(t.warps)) / teams)
        across = min(rounds * teams // runs, units)
        tiles, mean, spread = runs * across, units / across, math.gcd(t.size, 4)
        if t.one_round and (runs > 1 or tiles > teams):
            return math.inf
        tokens, unit = c["kTokens"] * octets, c["kUnit"] + c["kUnitByOctet"] * octets
        tile = ceil(stages / spread) * spread * (tokens + unit * mean)
        tile += c["kSum"] * t.size * mean * octets
        sm = ceil(tiles / ctas) * tile * (1 + c["kFewWarps"] / t.warps)
        stage = c["kStage"] + c["kAlone"] * (tokens + unit * ceil(mean))
        warp = ceil(tiles / teams) * (ceil(stages / t.size) * stage + c["kTile"])
        return c["kStartOneRound" if t.one_round else "kStart"] + (sm**3 + warp**3) ** (1 / 3)

    def teams(self) -> Iterator[Teams]:
        for one_round in (False, True) if self.dense and self.octets <= 2 else (False,):
            for warps in range(4, 21 - 4 * self.octets + 4 * one_round, 4):
                for size in range(ceil(warps / 16), min(warps, self.stages) + 1):
                    if warps % size == 0 and self.room(warps) > 0:
                        yield Teams(warps, size, one_round)


def dense_estimates(layer: Layer, sms: int, c: Costs) -> dict[str, float]:
    """With NVFP4 tokens and a gate, as in the contest. A name is a config and its variant."""
    m, n, k, _ = layer
    found: dict[str, float] = {}
    for octets in range(1, min(ceil(m / 8), 3) + 1):
        work = Work(ceil(m / 8 / octets), n // 8, ceil(k / 256), octets, True, sms)
        found |= {f"mma{8 * octets} {t.variant}": work.microseconds(t, c) for t in work.teams()}
    return {name: us for name, us in found.items() if us < math.inf}


def expert_estimates(tokens: int, layer: layers.Layer, sms: int, c: Costs) -> dict[str, float]:
    """Of mma8, where an expert seldom has a second run."""
    n, k, experts, top = layer
    assert experts is not None
    runs = ceil(experts * -math.expm1(-tokens * top / experts) - 0.2)
    up, down = (
        {
            t.variant: work.microseconds(t, c) * (1 + c["kLossOfALoneWarp"] / t.size)
            for t in work.teams()
        }
        for work in (
            Work(runs, n // 8, ceil(k / 256), 1, False, sms),
            Work(runs, k // 16, ceil(n / 256), 1, False, sms),
        )
    )
    return {f"mma8 {u | d << 16}": up[u] + down[d] for u in up for d in down}


def estimates(row: Row, c: Costs) -> dict[str, float]:
    tokens, *sizes = row["shape"]
    if len(sizes) == len(layers.Layer._fields):
        return expert_estimates(tokens, layers.Layer(*sizes), row["sms"], c)
    return dense_estimates(Layer(tokens, *sizes), row["sms"], c)


def draw_shapes(count: int, seed: int) -> Iterator[tuple[int, ...]]:
    """A quarter are expert layers, with up to three tokens for each expert."""
    draw = random.Random(seed)
    for _ in range(count):
        if draw.random() < 1 / 4:
            experts, top = draw.choice([(32, 4), (64, 6), (128, 8), (256, 8)])
            tokens = round((3 * experts / top) ** draw.random())
            yield tokens, 128 * draw.randint(2, 12), draw.choice(HIDDEN[:6]), experts, top
        else:
            tokens = draw.choice([draw.randint(1, 24), draw.randint(1, 48)])
            yield (
                tokens,
                128 * round(2 ** draw.uniform(2, 7.3)),
                draw.choice((256, 512, *HIDDEN)),
                2,
            )


def measure(count: int, seed: int) -> Iterator[Row]:
    sms = torch.cuda.get_device_properties().multi_processor_count
    costs = fitting.present(*ESTIMATES)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default one cannot be captured.
    for shape in draw_shapes(count, seed):
        tokens, *sizes = shape
        if len(sizes) == len(layers.Layer._fields):
            time_us = experts_timer(layers.Layer(*sizes), tokens)
        else:
            time_us = product_timer(Layer(*shape), packed_tokens=True)
        row: Row = {"shape": shape, "sms": sms, "us": {}}
        expected = estimates(row, costs)
        close = [name for name, us in expected.items() if us < CLOSE * min(expected.values())]
        for name in (*sorted(close, key=expected.__getitem__)[:MOST_TEAMS], CHOSEN, *OTHERS):
            config, _, variant = name.partition(" ")
            row["us"][name] = time_us(forcing(config, int(variant) if variant else None))
        yield row


if __name__ == "__main__":
    fitting.main(__doc__, fitting.present(*ESTIMATES), measure, estimates, count=400)
