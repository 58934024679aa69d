"""The cases that show nothing about a backend, grouped by why."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ..reports.report import CaseResult


class Reason(NamedTuple):
    outcome: str
    text: str
    cases: list[CaseResult]

    @property
    def ops(self) -> list[tuple[str, int]]:
        return Counter(case.op for case in self.cases).most_common()


def of(cases: Iterable[CaseResult]) -> list[Reason]:
    """Skips before fallbacks, and the commonest first."""
    groups: dict[tuple[str, str], list[CaseResult]] = {}
    for case in cases:
        if case.outcome in ("skipped", "fallback"):
            groups.setdefault((case.outcome, case.message or "no reason was given"), []).append(case)
    found = (Reason(outcome, text, own) for (outcome, text), own in groups.items())
    return sorted(found, key=lambda reason: (reason.outcome != "skipped", -len(reason.cases)))
