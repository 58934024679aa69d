"""The cases that show nothing about a backend, grouped by why."""

from collections import Counter
from dataclasses import dataclass, field

from .standings import Run


@dataclass
class Reason:
    outcome: str
    text: str
    #: How many cases of each op it applies to.
    counts: Counter[str] = field(default_factory=Counter)
    #: The ids of those cases. A summary does not have them.
    ids: list[str] = field(default_factory=list)

    @property
    def unnamed(self) -> Counter[str]:
        """By op, how many of the cases have no id here."""
        return self.counts - Counter(case_id.partition("/")[0] for case_id in self.ids)


def of(run: Run) -> list[Reason]:
    """Skips come before fallbacks, and the commonest reason comes first."""
    reasons: dict[tuple[str, str], Reason] = {}

    def reason_for(outcome: str, text: str) -> Reason:
        return reasons.setdefault((outcome, text), Reason(outcome, text or "no reason was given"))

    for case in run.cases:
        reason = reason_for(case.outcome, case.message)
        reason.counts[case.op] += 1
        reason.ids.append(case.id)
    for tally in run.tallies:
        reason_for(tally.outcome, tally.reason).counts.update(tally.cases)
    found = (reason for reason in reasons.values() if reason.outcome in ("skipped", "fallback") and reason.counts)
    return sorted(found, key=lambda reason: (reason.outcome != "skipped", -reason.counts.total()))
