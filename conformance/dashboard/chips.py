"""How near the compiled kernels come to each chip's limits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..reports.report import CompileResult

#: A thread's, which reports do not hold. From NVIDIA's tuning guides for Ampere and Hopper.
_REGISTERS = {"sm_80": 255, "sm_90": 255}


class Peak(NamedTuple):
    used: int
    #: None if it is not known.
    limit: int | None
    kernel: str


@dataclass(frozen=True)
class Usage:
    """The worst figures among some kernel variants for one chip. One that the compiler does not give is None."""

    name: str
    variants: list[CompileResult]

    @property
    def count(self) -> int:
        return sum(variant.count for variant in self.variants)

    @property
    def failed(self) -> int:
        return sum(variant.count for variant in self.variants if variant.outcome != "passed")

    @property
    def buffer(self) -> Peak | None:
        return _highest((v.buffer_bytes, v.buffer_limit, v.kernel) for v in self.variants)

    @property
    def registers(self) -> Peak | None:
        return _highest((v.registers, _REGISTERS.get(v.chip), v.kernel) for v in self.variants)

    @property
    def spills(self) -> Peak | None:
        return _highest((v.spills, None, v.kernel) for v in self.variants)

    @property
    def spilling(self) -> int:
        return sum(variant.count for variant in self.variants if variant.spills)

    @property
    def kernels(self) -> list["Usage"]:
        """Those in most need of attention come first."""

        def pressure(usage: Usage) -> list[int]:
            return [usage.failed, *(peak.used if peak else 0 for peak in (usage.spills, usage.registers, usage.buffer))]

        return sorted(_grouped(self.variants, "kernel"), key=pressure, reverse=True)


def of(compiled: Iterable[CompileResult]) -> list[Usage]:
    return _grouped(compiled, "chip")


def _grouped(compiled: Iterable[CompileResult], by: str) -> list[Usage]:
    groups: dict[str, list[CompileResult]] = {}
    for result in compiled:
        groups.setdefault(getattr(result, by), []).append(result)
    return [Usage(name, variants) for name, variants in groups.items()]


def _highest(figures: Iterable[tuple[int | None, int | None, str]]) -> Peak | None:
    """Of several kernels with the same figure, the first by name."""
    peaks = (Peak(used, limit, kernel) for used, limit, kernel in figures if used is not None)
    return min(peaks, key=lambda peak: (-peak.used, peak.kernel), default=None)
