"""What an emulated call found, and the counts that follow from it."""

import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

_SECTOR_BYTES = 32
_ADDITIVE = (
    "smem_fill_bytes",
    "mma_cycles",
    "mma_smem_bytes",
    "sfu_ops",
    "tail_sfu_ops",
    "tail_store_requests",
)


class Fault(RuntimeError):
    """The kernel or its host code broke a rule. `kinds` names each, the fatal one first."""

    def __init__(self, findings: dict[str, str]) -> None:
        super().__init__(findings)
        self.findings = findings
        self.kinds = list(findings)

    def __str__(self) -> str:
        return "\n".join(f"[{kind}] {message}" for kind, message in self.findings.items())


class Departure(UserWarning):
    """The kernel broke a rule that kernels have been seen to break on a B200 without harm."""


@dataclass(frozen=True)
class Report:
    departures: dict[str, str]  # The first of each kind.
    ctas: list[dict[str, float]]  # The fields of Counts in core/machine/launch.h.
    launches: list[dict[str, Any]]  # kernel, grid, block, cluster, shared_bytes, parameters (hex).
    tensor_maps: list[dict[str, Any]]  # The encoder's arguments, and `encoded` (hex).

    @property
    def counts(self) -> dict[str, float]:
        """Work that adds up is given for the SM that has the most of it."""
        by_sm: defaultdict[float, Counter[str]] = defaultdict(Counter)
        for cta in self.ctas:
            by_sm[cta["sm"]].update(cta)
        stored = sum(cta["store_bytes"] for cta in self.ctas)
        touched = sum(cta["store_sectors"] for cta in self.ctas) * _SECTOR_BYTES
        delays = [cta["instructions_before_first_load"] for cta in self.ctas]
        return {
            "ctas": len(self.ctas),
            **{key: max((sm[key] for sm in by_sm.values()), default=0) for key in _ADDITIVE},
            "store_sector_efficiency": stored / touched if touched else 1.0,
            "instructions_before_first_load": max(delays, default=0),
        }


def judge(answer: dict[str, Any], strict: bool) -> Report:
    """Raises or warns of all that a device reports."""
    departures, fault = dict(answer["departures"]), answer["fault"]
    if not strict:
        for kind, message in departures.items():
            warnings.warn(f"[{kind}] {message}", Departure, stacklevel=5)
    if fault and fault[0] == "host":
        raise RuntimeError(fault[1])  # In the host code's own words, as on a GPU.
    if findings := dict([fault] if fault else []) | (departures if strict else {}):
        raise Fault(findings)
    return Report(departures, answer["ctas"], answer["launches"], answer["tensor_maps"])
