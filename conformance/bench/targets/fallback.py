"""The targets of `eager` on a CPU, and of any other backend there but `cpu`."""

from collections.abc import Iterator

from ..results import Benchmark, Measurement
from ..settings import DRAWS
from ..verdict import BATCH, SCALE, VOCAB, Verdict, ratio, scratch, subject

_GROWTH_ALLOWANCE = 1.25  # The larger batch no longer fits the caches.


def verdicts(result: Benchmark) -> list[Verdict]:
    found = [m for m in result.measurements if m.case.vocab == VOCAB]
    return [*_speed(found), *_growth(found), *scratch(found)]


def _speed(found: list[Measurement]) -> Iterator[Verdict]:
    draws = [m for m in found if m.case.op == "sample" and m.case.setting in DRAWS and m.case.batch <= BATCH]
    for m in draws:
        if (m.case.setting, m.case.batch) == ("top-p", BATCH):
            yield Verdict("speed-up over a draw that sorts", subject(m.case), 5, True, m.speedup(["torch"]))
    for m in draws:
        yield Verdict("speed-up over transformers", subject(m.case), 1, True, m.speedup(["transformers"]))


def _growth(found: list[Measurement]) -> Iterator[Verdict]:
    by_case = {m.case: m for m in found}
    pairs = [(m, large) for m in found if (large := by_case.get(m.case.resized(m.case.batch * SCALE)))]
    for name in ("time", "memory"):
        group = f"{name} with {SCALE} times the rows, relative to the original batch"
        for m, large in pairs:
            before, after = getattr(m.ours, name), getattr(large.ours, name)
            growth = ratio(after and after.median, before and before.median)
            yield Verdict(group, subject(m.case), SCALE * _GROWTH_ALLOWANCE, False, growth)
