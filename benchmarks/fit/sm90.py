"""Fits the constants of csrc/kernels/sm90/estimate.cuh to times of the contest's configs.

    python -m benchmarks.fit.sm90 measure times.jsonl    # On a Hopper GPU.
    python -m benchmarks.fit.sm90 fit times.jsonl        # Anywhere.

Every third shape stays out of the fit, and the report is on those alone.
"""

import math
import random
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4_dual_gemm import _paths
from nvfp4_dual_gemm._bench import timing
from nvfp4_dual_gemm._bench.shapes import Shape
from nvfp4_dual_gemm._bench.timing import Call

from . import fitting
from .fitting import Costs, Row

ESTIMATE = "kernels/sm90/estimate.cuh"
CYCLES_PER_US, MEMORY_BY_PANEL = 1750, 250
CLOSE = 1.12  # Configs are timed up to this far from the best estimate.
CHOSEN, DENSE = "", "dense"  # Also timed: the build's own choice, and cuBLAS.
WIDTHS = (512, 768, 1024, 1152, 1280, 1408, 1536, 1792, 1920, 2048, 2560, 3072, 4096, 8192)
DEPTHS = (256, 512, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 7168, 8192)


class Tile(NamedTuple):
    rows: int
    panels: int
    pairing: str
    shares_tiles: bool


class Deal(NamedTuple):
    """How often a launch pays each cost, but for that of half a stage, which it pays `halves`."""

    halves: int
    counts: Costs


@cache
def contest_tiles() -> dict[str, Tile]:
    text = (_paths.CSRC / "ops/contest/sm90.cuh").read_text()
    found = re.findall(r'(\d+), (\d+), (k\w+)(, false)?>\("(.+)"\)', text)
    return {
        name: Tile(int(rows), int(columns) // 32, pairing, pairing != "kSplitK" and not lean)
        for rows, columns, pairing, lean, name in found
    }


def half_cycles(tile: Tile, c: Costs) -> float:
    """cycles_of_half_a_stage()."""
    size, shares_a = 4 * tile.rows * tile.panels, tile.pairing == "kShareA"
    issue = c["kIssueSharingA" if shares_a else "kIssue"] + c["kIssueBySize"] * size
    issue += c["kIssueByPanel"] * tile.panels
    issue += c["kIssueByWord"] * math.ceil(tile.rows / (32 if shares_a else 16))
    return max(c["kTensorBySize"] * size, MEMORY_BY_PANEL * tile.panels, issue)


def deals(tile: Tile, shape: Shape, sms: int, c: Costs) -> Iterator[Deal]:
    """Those among which best_deal() chooses."""
    size, grain = 4 * tile.rows * tile.panels, 1 if tile.rows > 64 else 2
    width = 32 * tile.panels * (2 if tile.pairing == "kShareA" else 1)
    tiles = math.ceil(shape.m / tile.rows) * math.ceil(shape.n / width)
    resident = sms if tile.pairing == "kAlone" else sms // 2
    waves, grains = math.ceil(tiles / resident), math.ceil(shape.k / 128 / grain)
    if tile.pairing == "kSplitK":
        ends: Costs = {"kSplit": waves, "kSplitBySize": waves * size}
        yield Deal(waves * (math.ceil(grains / 2) if grains > 1 else 2) * grain, ends)
        return
    outputs: Costs = {"kOutput": waves, "kOutputBySize": waves * size}
    start = "kStart" if tile.shares_tiles else "kStartLean"
    yield Deal(waves * math.ceil(shape.k / 128), outputs | {start: 1})
    if not tile.shares_tiles:
        return
    collect = c["kCollect"] + c["kCollectBySize"] * size
    parts = min(resident // tiles, int((grains * grain * half_cycles(tile, c) / collect) ** 0.5))
    for workers in (tiles * parts, resident) if parts > 1 else (resident,):
        shared = tiles if tiles < workers else workers + tiles % workers
        kept, senders = int(workers % shared == 0), max((workers - 1) // shared, 1)
        dealt = grains - kept
        if dealt < 31 * (shared * dealt // workers):
            counts = {"kStartSharing": 1, "kSendBySize" if kept else "kRaggedSendBySize": size}
            counts |= {"kCollect": senders, "kCollectBySize": senders * size}
            yield Deal((math.ceil(tiles * dealt / workers) + kept) * grain, outputs | counts)


def microseconds(tile: Tile, shape: Shape, deal: Deal, c: Costs) -> float:
    """estimate()."""
    cycles = deal.halves * half_cycles(tile, c) + sum(c[k] * n for k, n in deal.counts.items())
    waiting = (0.22 if tile.rows > 32 else 0.47) * min(2 * shape.n * shape.k / 7.6e6, 8)
    return 2.1 + waiting + cycles / CYCLES_PER_US


def best_deal(tile: Tile, shape: Shape, sms: int, c: Costs) -> Deal:
    return min(deals(tile, shape, sms, c), key=lambda deal: microseconds(tile, shape, deal, c))


def estimates(row: Row, c: Costs) -> dict[str, float]:
    """For the configs that have been timed, or else for all."""
    shape, sms = Shape(*row["shape"]), row["sms"]
    return {
        name: microseconds(tile, shape, best_deal(tile, shape, sms, c), c)
        for name, tile in contest_tiles().items()
        if name in row.get("us", [name])
    }


def draw_shapes(count: int, seed: int) -> Iterator[Shape]:
    """Half of them have the 450 to 1,100 tokens with which the choice matters most."""
    draw = random.Random(seed)
    for _ in range(count):
        m = draw.choice([draw.randint(450, 1100), int(2 ** draw.uniform(5, 11))])
        yield Shape(m, draw.choice(WIDTHS), draw.choice(DEPTHS))


def time_us(contenders: dict[str, Sequence[Call]], about: float) -> dict[str, float]:
    """The faster of two rounds. Each follows a pause, in which the host queues it."""
    calls = max(3, min(16, int(300 / about)))
    rounds, turn = [], 0
    for name, queue in [*contenders.items()] * 2:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(CYCLES_PER_US * (calls + 2) * max(40, about)))
        for index in range(1 + calls):
            queue[(turn := turn + 1) % len(queue)]()
            if index == 0:
                start.record()
        end.record()
        rounds.append((name, start, end))
    torch.cuda.synchronize()
    return {
        name: min(start.elapsed_time(end) for each, start, end in rounds if each == name)
        * (1e3 / calls)
        for name in contenders
    }


def past_l2(inputs: Sequence[Tensor], output: Tensor) -> list[list[Tensor]]:
    """Copies to take in turn."""
    count = min(timing.copies_past_l2(sum(x.nbytes for x in (*inputs, output))), 40)
    return [
        [*(x.view(torch.uint8).clone().view(x.dtype) for x in inputs), torch.empty_like(output)]
        for _ in range(count)
    ]


def dense_calls(data: Sequence[Tensor]) -> list[Call]:
    """As bench's `dense`."""
    packed = [x.view(torch.uint8)[..., 0] for x in data[:6]]
    a, b1, b2 = (_paths.reference().decode(packed[i], packed[3 + i]).half() for i in range(3))
    copies = past_l2([a, torch.cat([b1, b2])], a.new_empty(len(a), 2 * len(b1)))
    return [partial(torch.mm, x, weights.T, out=out) for x, weights, out in copies]


def measure(count: int, seed: int) -> Iterator[Row]:
    run, costs = _paths.submission().operators().run, fitting.present(ESTIMATE)
    sms = torch.cuda.get_device_properties().multi_processor_count
    for shape in draw_shapes(count, seed):
        expected = estimates({"shape": shape, "sms": sms}, costs)
        least = min(expected.values())
        names = [CHOSEN, *(name for name, us in expected.items() if us < CLOSE * least)]
        data = _paths.reference().generate_input(*shape, 0)
        copies = past_l2([*data[:3], *data[6:9]], data[9])
        contenders = {name: [partial(run, *each, name) for each in copies] for name in names}
        times = time_us(contenders | {DENSE: dense_calls(data)}, least)
        yield {"shape": shape, "sms": sms, "us": times}


if __name__ == "__main__":
    fitting.main(__doc__, fitting.present(ESTIMATE), measure, estimates, count=600)
