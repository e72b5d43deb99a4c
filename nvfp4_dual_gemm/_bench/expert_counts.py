"""Counts the work of an expert layer's product on a B200, beside the least that it could be.

It follows the order and the loads of csrc/kernels/sm100/swapped/ with no emulation, so that any
size takes no time. The tests hold it to the emulator's counts.
"""

import bisect
import re
from collections.abc import Sequence
from typing import NamedTuple

SMS = 148
_FILL_BYTES_PER_CYCLE = 58
_MACS_PER_CYCLE = 128 * 2 * 64
_FEW_RUNS, _MOST_RUNS_TO_SORT = 16, 256


class Product(NamedTuple):
    rows: Sequence[int]  # Of each expert.
    n: int
    k: int
    gated: bool = False


class Work(NamedTuple):
    """The first two are the busiest SM's."""

    fill_bytes: float
    mma_cycles: float
    sms: int

    @property
    def cycles(self) -> float:
        return max(self.fill_bytes / _FILL_BYTES_PER_CYCLE, self.mma_cycles)


def counted(product: Product, config: str, sms: int = SMS) -> Work:
    height, weight_rows = map(int, re.findall(r"\d+", config))
    products, width = weight_rows // 256, weight_rows // (1 + product.gated)
    runs = [min(rows - i, height) for rows in product.rows for i in range(0, rows, height)]
    if len(runs) <= (_FEW_RUNS if height in runs else _MOST_RUNS_TO_SORT):
        runs.sort(reverse=True)
    tiles = [-(-rows // 32) * 32 for rows in runs for _ in range(0, product.n, width)]

    pairs, stages = min(len(tiles), sms // 2), -(-product.k // 256)
    fill, cycles = [0] * pairs, [0.0] * pairs
    for index, tokens in enumerate(tiles):
        turn, place = divmod(index, pairs)
        pair = pairs - 1 - place if turn % 2 else place
        fill[pair] += products * (128 * 128 + 2048) + tokens * 64 + -(-tokens // 128) * 2048
        for n in (min(tokens - start, 256) for start in range(0, tokens, 256)):
            cycles[pair] += products * 4 * max(n / 2, 31.5 + n * 3 / 16)
    return Work(stages * max(fill), stages * max(cycles), 2 * pairs)


def least(product: Product) -> Work:
    """For any kernel in which one pair of SMs makes each sum, with tiles of any shape.

    A pair that takes in t rows of tokens and w of weights can make t * w sums. All the pairs
    together must make every sum, and take in every row.
    """
    n, used = product.n * (1 + product.gated), [rows for rows in product.rows if rows]

    def suffices(intake: int) -> bool:
        heights = (min(rows, intake / 2) for rows in used)
        needed = sum(rows * n / (t * (intake - t)) for rows, t in zip(used, heights, strict=True))
        return needed <= SMS // 2

    every_row = sum(used) + n * len(used)
    intake = bisect.bisect_left(range(every_row), True, lo=1, key=suffices)
    fill_bytes = max(intake / 2, every_row / SMS) * product.k * 9 / 16
    return Work(fill_bytes, sum(used) * n * product.k / _MACS_PER_CYCLE / SMS, SMS)
