"""Finding slowdowns between two results from the same hardware."""

import math
from dataclasses import dataclass

from .results import Benchmark, Measurement, Spread

_STANDARD_ERRORS = 4
_LEAST_SHARE = 0.05  # Memory placement and clock speed move a mean this much between runs, and no spread shows it.


@dataclass(frozen=True)
class Comparison:
    compared: int
    #: One line for each case that is slower, or that passed and no longer does.
    regressions: tuple[str, ...]


def mismatch(old: Benchmark, new: Benchmark) -> str | None:
    """Why the two cannot be compared, if so."""
    if old.evidence != "device" or new.evidence != "device":
        return f"only device evidence has timings; the baseline's is {old.evidence}, and this run's {new.evidence}"
    if old.hardware != new.hardware:
        return f"it was measured on {old.hardware}, and this is {new.hardware}"
    return f"it is for the backend {old.backend}, not {new.backend}" if old.backend != new.backend else None


def _standard_error(time: Spread) -> float:
    assert time.deviation is not None and time.samples is not None  # `Measurement` requires both of our own time.
    return time.deviation / math.sqrt(time.samples)


def _limit(old: Measurement, new: Measurement, before: Spread, after: Spread) -> float:
    """A machine that has become slower or busier shows in the floor, which is timed in turn with the op."""
    old_read, new_read = (m.floor.median if m.floor else None for m in (old, new))
    drift = max(new_read / old_read, 1) if old_read and new_read else 1
    error = math.hypot(_standard_error(before), _standard_error(after))
    return before.mean * drift * (1 + _LEAST_SHARE) + _STANDARD_ERRORS * error


def compare(old: Benchmark, new: Benchmark) -> Comparison:
    earlier = {m.case: m for m in old.measurements}
    compared, regressions = 0, []
    for m in new.measurements:
        if (was := earlier.get(m.case)) is None or (before := was.ours.time) is None:
            continue
        compared += 1
        if (after := m.ours.time) is None:
            regressions.append(f"{m.case} no longer passes: {m.ours.message}")
        elif after.mean > (limit := _limit(was, m, before, after)):
            change = f"{before.mean:,.1f} to {after.mean:,.1f} us; noise explains up to {limit:,.1f}"
            regressions.append(f"{m.case} is {after.mean / before.mean:.2f} times slower: {change}")
    return Comparison(compared, tuple(regressions))
