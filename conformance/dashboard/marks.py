"""An op's standing in words. Only a device that passed all of the op's cases earns a tick."""

from typing import Literal, NamedTuple

from ..reports.report import Standing

_SCOPES = {"full": "", "quick": "quick level only", "chosen": "chosen cases only"}


class Mark(NamedTuple):
    #: Its class in the style sheet.
    look: Literal["good", "partial", "stand-in", "warn", "bad", "absent"]
    text: str
    detail: str = ""


def of(standing: Standing | None, run_failed: bool = False) -> Mark:
    """`run_failed` is for what fails a run without being one case's fault."""
    if standing is None:
        return Mark("absent", "not checked")
    if standing.verdict == "fallback":
        return Mark("absent", f"served by {standing.provider}")
    if standing.verdict == "not checked":
        if not standing.skipped:
            return Mark("absent", "not checked")
        return Mark(
            "warn", "! not run", _joined(f"all {standing.skipped:,} skipped", "compiles" * bool(standing.evidence))
        )
    if standing.evidence == "compiled":
        passed = standing.verdict == "passed"
        return Mark("stand-in", "○ compiled", "never run") if passed else Mark("bad", "✗ failed", "to compile")
    skipped = f"{standing.skipped:,} skipped" * bool(standing.skipped)
    failed = standing.total - standing.passed - standing.skipped
    tally = _joined(f"{standing.passed:,} passed", f"{failed:,} did not" * bool(failed), skipped)
    if standing.verdict == "failed":
        return Mark("bad", "✗ failed", tally)
    if standing.verdict == "known failures":
        return Mark("warn", "! known failures", tally)
    doubts = _joined(_SCOPES[standing.scope], "the run failed" * run_failed)
    if standing.evidence != "device":
        return Mark("stand-in", f"○ {standing.evidence}", _joined(tally, doubts))
    if gaps := _joined(skipped, doubts) or "a single case" * (standing.passed == 1):
        return Mark("partial", f"◐ {standing.passed:,} passed", gaps)
    return Mark("good", "✓ passed", f"all {standing.total:,} cases")


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))
