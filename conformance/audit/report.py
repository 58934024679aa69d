"""The result of an audit, its JSON file, and its text for a terminal."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from ..reports.files import PathLike, read_document, write_document
from ..reports.text import printable, table

FORMAT = "portable-sampling audit report"
VERSION = 1

#: "refused" is a setting that the server rejects. "unsupported" is a check that its answers cannot decide.
Outcome = Literal["passed", "failed", "refused", "unsupported", "error", "not-run"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The result of one check."""

    check: str
    #: What a pass means, as a sentence.
    claim: str
    outcome: Outcome
    message: str = ""
    #: The fields of the request that the check is about.
    settings: dict[str, int | float | list[str] | dict[str, int | float]] = field(default_factory=dict)
    #: How many tokens or completions it judged.
    trials: int = 0
    #: The check notices a server that gets this share of those trials wrong, with probability `Audit.power`.
    detectable: float | None = None

    def __post_init__(self) -> None:
        if self.detectable is not None and not 0 <= self.detectable <= 1:
            raise ValueError(f"detectable must be from 0 to 1, not {self.detectable}")

    @property
    def sensitivity(self) -> str:
        return "" if self.detectable is None else f"{self.detectable:.1%} of {self.trials:,}"


@dataclass(frozen=True, kw_only=True)
class Audit:
    url: str
    model: str
    endpoint: Literal["completions", "chat"]
    #: When the audit began: ISO 8601, in UTC.
    created: str
    #: The version of portable-sampling.
    release: str
    requests: int
    #: The chance that a correct server fails any check.
    false_alarm: float
    power: float
    #: The checks that the audit was limited to.
    only: tuple[str, ...] = ()
    findings: tuple[Finding, ...]

    @property
    def counts(self) -> Counter[str]:
        return Counter(finding.outcome for finding in self.findings)

    @property
    def ok(self) -> bool:
        """Nothing went wrong, and something passed."""
        return "passed" in self.counts and self.counts.keys() <= {"passed", "refused", "unsupported"}

    @property
    def verdict(self) -> str:
        """Only a failed check blames the sampler, and only a pass of every check clears it."""
        if "failed" in self.counts:
            return "FAILED"
        if not self.ok:
            return "INCOMPLETE"
        return "PASSED" if len(self.counts) == 1 else "PASSED IN PART"

    @property
    def score(self) -> str:
        return ", ".join(f"{count} {outcome}" for outcome, count in self.counts.most_common()) or "no checks"


def read_audit(path: PathLike) -> Audit:
    return read_document(path, Audit, FORMAT, VERSION)


def write_audit(path: PathLike, audit: Audit) -> None:
    write_document(path, audit, FORMAT, VERSION)


def render(audit: Audit) -> str:
    rows = [(finding.check, finding.outcome, finding.sensitivity) for finding in audit.findings]
    lines = [f"{audit.model} at {audit.url} ({audit.endpoint}), {audit.requests:,} requests", ""]
    lines += [*table([("check", "outcome", "notices a fault in"), *rows]), ""]
    for finding in audit.findings:
        if finding.message:
            lines += textwrap.wrap(
                f"{finding.outcome.upper()} {finding.check}: {finding.message}", 120, subsequent_indent="    "
            )
    lines.append(
        f"A correct server fails with a probability of at most {audit.false_alarm:g}. A fault of the size shown is "
        f"noticed with a probability of {audit.power:g}."
    )
    return printable("\n".join([*lines, f"{audit.verdict}: {audit.score}"]))
