"""Times calls with FP8 allowed and without, where the rule of fp8_choice.py only just takes it.

    python -m benchmarks.fit.fp8_rule    # On a Hopper GPU.

The layers are random, and another `--seed` gives ones that the rule was not set on. It fails if
allowing FP8 makes any call over 3% slower.
"""

import argparse
import bisect
import copy
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nvfp4_dual_gemm import NVFP4Experts, NVFP4Linear, NVFP4SwiGLU
from nvfp4_dual_gemm._bench import timing
from nvfp4_dual_gemm._bench.layers import Batch, Layer, Weight, Weights
from nvfp4_dual_gemm._bench.peers import require_close
from nvfp4_dual_gemm._bench.serving import FP8_TOLERANCE
from nvfp4_dual_gemm._library import fp8_choice
from nvfp4_dual_gemm._library.options import InputChoice

from .fitting import summary
from .sm90_few import HIDDEN

MOST_LOSS = 1.03
MOST_TOKENS = 8192
PAST_THE_FIRST = (1, 1.15, 1.3, 2)  # Tiles fill differently with each of these multiples.
CHOICES: dict[str, InputChoice] = {"fp8": "fp8", "16-bit": False}
METHOD = timing.Method(rounds=3, calls=8, inputs=8)


class Case(NamedTuple):
    layer: Layer
    gated: bool  # Experts always are.

    def __str__(self) -> str:
        n, k, experts, top = self.layer
        kind = f"{top} of {experts} experts" if experts else "gated" if self.gated else "linear"
        return f"{n}x{k}, {kind}"

    def takes_fp8(self, tokens: int, device: torch.device) -> bool:
        n, k, experts, top = self.layer
        each = tokens * top / (experts or 1)
        return fp8_choice.is_faster(device, each, n * (1 + self.gated), k, experts or 0)

    def token_counts(self, device: torch.device) -> list[int]:
        takes_fp8 = partial(self.takes_fp8, device=device)
        first = bisect.bisect_left(range(MOST_TOKENS + 1), True, key=takes_fp8)
        return [count for times in PAST_THE_FIRST if (count := int(first * times)) <= MOST_TOKENS]

    def module(self) -> NVFP4Experts | NVFP4SwiGLU | NVFP4Linear:
        n, k, experts, _ = self.layer
        if experts:
            return Weights.random(self.layer).experts_module()
        if self.gated:
            tensors = Weight.random(None, 2 * n, k).named("gate_up_proj.")
            return NVFP4SwiGLU.from_tensors(tensors, activation="silu")
        return NVFP4Linear.from_tensors(Weight.random(None, n, k).named())

    def calls(self, copies: list[nn.Module], batches: list[Batch]) -> list[Callable[[], Tensor]]:
        inputs = [batch if self.layer.experts else (batch.x,) for batch in batches]
        return [partial(module, *each) for module, each in zip(itertools.cycle(copies), inputs)]


def draw_cases(count: int, seed: int) -> Iterator[Case]:
    """A third are expert layers, from a few wide experts to many narrow ones."""
    draw = random.Random(seed)
    for _ in range(count):
        hidden = draw.choice(HIDDEN)
        if draw.random() < 1 / 3:
            experts, top = draw.choice([(8, 2), (16, 2), (32, 4), (64, 6), (128, 8), (256, 8)])
            n = 128 * round(draw.uniform(256, 900) / experts + 1)
            yield Case(Layer(n, hidden, experts, top), True)
        else:
            sizes = [hidden, 128 * round(2 ** draw.uniform(3, 7.8))]
            gated = draw.random() < 0.5
            yield Case(Layer(*(sizes[::-1] if gated else draw.sample(sizes, 2))), gated)


@torch.no_grad()
def ratios(case: Case, device: torch.device) -> Iterator[tuple[int, float]]:
    """For each number of tokens, the time with FP8 over the time without."""
    with device:
        module = case.module()
    size = sum(buffer.nbytes for buffer in module.buffers())
    count = min(METHOD.calls, timing.copies_past_l2(size))
    sides: dict[str, list[nn.Module]] = {}
    for name, choice in CHOICES.items():
        module.quantize_input = choice
        sides[name] = [copy.deepcopy(module) for _ in range(count)]
    for tokens in case.token_counts(device):
        with device:
            batches = [Batch.random(case.layer, tokens) for _ in range(METHOD.calls)]
        calls = {name: case.calls(copies, batches) for name, copies in sides.items()}
        rounded, exact = calls["fp8"][0](), calls["16-bit"][0]()
        require_close(rounded, exact, FP8_TOLERANCE)
        if torch.equal(rounded, exact):
            raise RuntimeError(f"{tokens} tokens on {case} did not take FP8")
        times = timing.time_calls(calls, METHOD, in_graphs=True)
        yield tokens, times["fp8"].us / times["16-bit"].us


def sweep(cases: Iterable[Case], device: torch.device) -> str | None:
    """Prints the ratios, and returns what is wrong."""
    every: list[float] = []
    for case in cases:
        by_tokens = dict(ratios(case, device))
        every += by_tokens.values()
        cells = (f"{tokens:7}: {ratio:.2f}" for tokens, ratio in by_tokens.items())
        print(f"{case!s:32}", *cells, flush=True)
    if not every:
        return "none of these calls takes FP8 on this GPU"
    print(f"On {len(every)} calls, FP8 over 16-bit: {summary(every)}")
    losses = sum(ratio > MOST_LOSS for ratio in every)
    return f"FP8 takes over {MOST_LOSS} times as long on {losses} of them" if losses else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=60, help="how many to time")
    parser.add_argument("--seed", type=int, default=0, help="which to time")
    options = parser.parse_args()
    timing.require_gpu("fp8_rule")
    print(torch.cuda.get_device_name())
    sys.exit(sweep(draw_cases(options.layers, options.seed), torch.device("cuda")))


if __name__ == "__main__":
    main()
