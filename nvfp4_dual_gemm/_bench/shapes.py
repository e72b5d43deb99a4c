"""Problem sizes: how they are written, the contest's, and those of real models."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError
from typing import NamedTuple


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    l: int = 1

    def __str__(self) -> str:
        return "x".join(map(str, self if self.l != 1 else self[:3]))

    @property
    def flops(self) -> int:
        return 4 * self.m * self.n * self.k * self.l

    @property
    def bytes_read(self) -> int:
        """Each operand once, at 9 bytes for 16 values."""
        return self.l * (self.m + 2 * self.n) * self.k * 9 // 16

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + 2 * self.l * self.m * self.n

    @classmethod
    def parse(cls, text: str) -> Shape:
        if not re.fullmatch(r"[0-9]+(x[0-9]+){2,3}", text):
            raise ArgumentTypeError(f"must be MxNxK or MxNxKxL, as in 256x512x256, but is {text}")
        shape = cls(*map(int, text.split("x")))
        if shape.k % 16:  # No such input exists. The other rules are each kernel's to state.
            raise ArgumentTypeError(f"K must be a multiple of 16, but is {shape.k}")
        return shape

    @classmethod
    def parse_nonempty(cls, text: str) -> Shape:
        if 0 in (shape := cls.parse(text)):
            raise ArgumentTypeError(f"must have no size of 0, but is {text}")
        return shape

    @classmethod
    def parse_one_batch(cls, text: str) -> Shape:
        if (shape := cls.parse_nonempty(text)).l != 1:
            raise ArgumentTypeError(f"must have L = 1, but is {text}")
        return shape


LAYER_SUITES = ("mlp", "experts", "chain", "fp8")  # They time the library, on sizes of their own.
SEED = 1111
TESTED = (
    Shape(256, 512, 256),
    Shape(1536, 512, 7168),
    Shape(3072, 1024, 1536),
    Shape(7168, 1024, 256),
    Shape(7168, 2304, 2048),
    Shape(4608, 384, 7168),
    Shape(7168, 384, 2304),
    Shape(512, 768, 7168),
    Shape(4096, 768, 512),
)
RANKED = (
    Shape(256, 4096, 7168),
    Shape(512, 4096, 7168),
    Shape(256, 3072, 4096),
    Shape(512, 3072, 7168),
)

_MLPS = {  # (N, K)
    "Llama 3 8B": (14336, 4096),
    "Qwen3.6-27B": (17408, 5120),
    "Llama 3 70B, an eighth": (3584, 8192),
    "DeepSeek-V3.2, an expert": (2048, 7168),
    "Qwen3-30B-A3B, an expert": (768, 2048),
}
_TOKENS = (1, 8, 16, 32, 64, 129, 200, 320, 513, 1100, 4096)
MODELS = (
    *(Shape(m, n, k) for n, k in _MLPS.values() for m in _TOKENS),
    Shape(65536, 1536, 576),  # SmolLM2-135M: a short K at a huge M.
)
