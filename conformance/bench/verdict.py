"""One target's outcome, and what the targets of every device share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from .results import Case, Measurement

VOCAB = 151_936
#: The batch that most targets are for, and how many times as many rows show growth.
BATCH, SCALE = 32, 10
NOT_RUN = "it was not run"
PEAK_MEMORY = "peak memory divided by the size of the logits"


@dataclass(frozen=True)
class Verdict:
    #: The kind of target, and what it is applied to.
    group: str
    subject: str
    #: The bound, which is a lower one if `at_least`.
    bound: float
    at_least: bool
    value: float | None
    remark: str = ""

    @property
    def status(self) -> Literal["met", "missed", "not measured"]:
        if self.value is None:
            return "not measured"
        return "met" if (self.value >= self.bound if self.at_least else self.value <= self.bound) else "missed"


def subject(case: Case) -> str:
    vocab = f", V = {case.vocab:,}" if case.vocab != VOCAB else ""
    threads = f", {case.threads} threads" if case.threads else ""
    return f"{case.title}, {case.source} logits{vocab}, {case.dtype}, batch {case.batch}{threads}"


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def scratch(found: Iterable[Measurement]) -> Iterator[Verdict]:
    """The peak includes the results, which for every token's log-probability are larger than the logits."""
    for m in found:
        if m.logits_bytes and m.case.batch >= BATCH and m.case.setting != "all-logprobs" and not m.case.threads:
            share = ratio(m.ours.memory.p99 if m.ours.memory else None, m.logits_bytes)
            yield Verdict(PEAK_MEMORY, subject(m.case), 0.25, False, share)
