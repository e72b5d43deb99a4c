"""The hardware floor: the time that a GPU's datasheet allows for a shape."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    tflops: float  # Dense, in the narrowest format of its tensor cores that holds NVFP4 exactly.
    format: str
    terabytes_per_second: float

    def floor_us(self, flops: int, bytes_moved: int) -> float:
        return max(flops / self.tflops, bytes_moved / self.terabytes_per_second) / 1e6

    def __str__(self) -> str:
        return f"{self.tflops:g} TFLOP/s in {self.format} and {self.terabytes_per_second:g} TB/s"


# NVIDIA's published peaks, without sparsity. The first name to match counts.
_RATES = {
    "H100 PCIe": Rates(756, "fp16", 2.0),
    "H100 NVL": Rates(835, "fp16", 3.9),
    "H100": Rates(989, "fp16", 3.35),
    "H200 NVL": Rates(835, "fp16", 4.8),
    "H200": Rates(989, "fp16", 4.8),
    "B200": Rates(9000, "NVFP4", 8.0),
    "GB200": Rates(10000, "NVFP4", 8.0),
    "B300": Rates(13500, "NVFP4", 8.0),
    "GB300": Rates(15000, "NVFP4", 8.0),
}


def rates_of(gpu: str) -> Rates | None:
    """The rates of the GPU with this name, or None for one that is not listed."""
    return next((rates for name, rates in _RATES.items() if re.search(rf"\b{name}\b", gpu)), None)
