"""A report as text for a terminal."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence

from .report import FAULTS, MAX_EXCUSED, POWER, CaseResult, Report

_MOST_FAULTS = 20
#: Part of the message for a wrong draw, if it holds.
ANOTHER_STREAM = "another random stream could give these tokens"


def printable(text: str) -> str:
    """Without the control characters that would drive a terminal or break XML."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "?", text)


def table(rows: Sequence[Sequence[object]], alignment: str = "") -> list[str]:
    """`alignment` has a < or a > for each column. The default is left."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignment or "<" * len(widths), widths, strict=True)]
    return ["  ".join(map(format, map(str, row), formats)).rstrip() for row in rows]


def fault(case: CaseResult) -> str:
    lines = [case.message, *([f"Repeat: {case.repeat}"] if case.repeat else [])]
    return f"{case.outcome.upper()} {case.id}\n" + textwrap.indent("\n".join(lines), "    ")


def verdict(report: Report, op: str) -> str:
    standing = report.standing(op)
    if standing.verdict == "fallback":
        return f"falls back to {standing.provider}"
    return standing.verdict + (f" ({standing.evidence})" if standing.evidence else "")


def render(report: Report) -> str:
    environment = report.environment
    faults = [case for case in report.cases if case.unexpected and case.outcome in FAULTS]
    lines = [fault(case) for case in faults[:_MOST_FAULTS]]
    if len(faults) > _MOST_FAULTS:
        lines.append(f"... and {len(faults) - _MOST_FAULTS} more: narrow the run with --op, or see the --json report")
    lines += [
        f"FAILED {c.kernel} {c.variant} for {c.chip}: {c.message}" for c in report.compiled if c.outcome != "passed"
    ]
    lines += [
        "",
        f"{report.backend} on {environment.device} ({environment.device_name}); level: {report.extent}; "
        f"evidence: {report.evidence}",
        "",
        *_ops(report),
        "",
        *_remarks(report),
        *(f"PROBLEM {problem}" for problem in report.problems),
        outcome_line(report),
    ]
    return printable("\n".join(lines).lstrip("\n"))


def outcome_line(report: Report) -> str:
    counts = report.counts()
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "no cases"
    nothing = "" if counts["passed"] or report.compiled else " (nothing passed)"
    return f"{'PASSED' if report.ok else 'FAILED'}: {tally}{nothing}"


def _ops(report: Report) -> list[str]:
    rows: list[Sequence[object]] = [("op", "passed", "failed", "known", "skipped", "fallback", "")]
    for op in report.providers:
        if (counts := report.counts(op)) or not report.only:
            failed = sum(counts[outcome] for outcome in (*FAULTS, "not-run"))
            numbers = counts["passed"], failed, counts["known"], counts["skipped"], counts["fallback"]
            rows.append((op, *(number or "." for number in numbers), verdict(report, op)))
    return table(rows)


def _margin(excused: int) -> str:
    if not excused:
        return ", and none needed the rounding margin."
    return f", of which {excused} needed the rounding margin (the limit is {MAX_EXCUSED:.1%})."


def _with_another_stream(report: Report) -> list[str]:
    """The ops that failed many of their random batches in that way, and show no bias.

    Hard cases mostly leave a draw no choice, and a seeded one may pass by chance, so only all of those clear an op.
    """
    batches = [case for case in report.cases if case.kind in ("differential", "seeded")]
    compared = Counter(case.op for case in batches if case.tokens_compared)
    other = Counter(case.op for case in batches if case.outcome == "failed" and ANOTHER_STREAM in case.message)
    seeded = [case for case in batches if case.kind == "seeded"]
    right = {c.op for c in seeded if c.outcome == "passed"} - {c.op for c in seeded if c.outcome == "failed"}
    biased = {case.op for case in report.cases if case.kind == "statistics" and case.outcome in FAULTS}
    return [op for op, count in other.items() if 4 * count > compared[op] and op not in right | biased]


def _remarks(report: Report) -> list[str]:
    cases, lines = report.cases, []
    if compared := sum(case.tokens_compared for case in cases):
        excused = sum(case.tokens_excused for case in cases)
        lines.append(f"Tokens: {compared} compared with the reference's" + _margin(excused))
    if report.own_stream:
        lines.append("Tokens are not portable: the backend has a random stream of its own, so a seed gives others.")
    elif suspects := _with_another_stream(report):
        lines.append(
            f"Hint: {', '.join(suspects)} drew possible tokens, but not the reference's. If that is a random stream of "
            "the backend's own, check it with --own-stream."
        )
    if biases := [case.detectable_bias for case in cases if case.detectable_bias is not None]:
        lines.append(
            f"Statistics: {len(biases)} cases, each catching a total-variation bias of {max(biases):.3g} with "
            f"probability {POWER}; false alarms at most {report.false_alarm} per run."
        )
    else:
        lines.append("Statistics: none in this run.")
    for chip, count in Counter(result.chip for result in report.compiled if result.outcome == "passed").items():
        lines.append(f"Compiled: {count} kernel variants for {chip}.")
    lines += [f"Note on {op}: {note}" for op, note in report.notes.items() if report.counts(op)["passed"]]
    reasons = Counter(("Skipped", c.message) for c in cases if c.outcome == "skipped")
    reasons += Counter(("Not run", c.message) for c in cases if c.outcome == "not-run")
    reasons += Counter(("Known failure", c.known) for c in cases if c.known is not None)
    return lines + [f"{what} ({count}): {reason}" for (what, reason), count in reasons.items()]
