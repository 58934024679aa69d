"""Several machines' reports side by side."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest

from .report import CaseResult, Report
from .text import printable, table, verdict

_MOST_SHOWN = 30


@dataclass(frozen=True)
class Disagreement:
    case: str
    #: The index in the case's flattened tokens, or None if the machines did not have the same inputs.
    index: int | None
    #: What each report has there: a token, or a digest of the inputs.
    values: dict[str, int | str | None]
    #: Every machine passed the case, so each token is within the rounding margin of the reference's.
    within_margin: bool


def _shared(reports: Mapping[str, Report]) -> dict[str, dict[str, CaseResult]]:
    """The seeded cases that two or more reports have."""
    seeded: dict[str, dict[str, CaseResult]] = defaultdict(dict)
    for name, report in reports.items():
        for case in report.cases:
            if case.tokens is not None:
                seeded[case.id][name] = case
    return {case_id: results for case_id, results in sorted(seeded.items()) if len(results) > 1}


def token_disagreements(reports: Mapping[str, Report]) -> list[Disagreement]:
    found = []
    for case_id, results in _shared(reports).items():
        if len({case.inputs for case in results.values()}) > 1:
            found.append(Disagreement(case_id, None, {name: case.inputs for name, case in results.items()}, False))
            continue
        passed = all(case.outcome == "passed" for case in results.values())
        excusable = passed and any(case.tokens_excused for case in results.values())
        for index, tokens in enumerate(zip_longest(*(case.tokens or () for case in results.values()))):
            if len(set(tokens)) > 1:
                found.append(Disagreement(case_id, index, dict(zip(results, tokens, strict=True)), excusable))
    return found


def agree(reports: Mapping[str, Report]) -> bool:
    """Every run passed, and no seeded token differs by more than rounding."""
    return all(report.ok for report in reports.values()) and all(d.within_margin for d in token_disagreements(reports))


def render(reports: Mapping[str, Report]) -> str:
    each = reports.values()
    ops = sorted({op for report in each for op in report.providers})
    rows = [
        ("", *reports),
        ("backend", *(report.backend for report in each)),
        ("device", *(report.environment.device_name for report in each)),
        ("level", *(report.extent for report in each)),
        ("run", *("passed" if report.ok else "FAILED" for report in each)),
        ("",) * (1 + len(reports)),
        *((op, *(_cell(report, op) for report in each)) for op in ops),
    ]
    problems = [f"PROBLEM in {name}: {problem}" for name, report in reports.items() for problem in report.problems]
    own = [name for name, report in reports.items() if report.own_stream]
    not_portable = [f"{name} has a random stream of its own: its tokens are not portable." for name in own]
    return printable("\n".join([*table(rows), "", *problems, *not_portable, *_tokens(reports)]))


def _cell(report: Report, op: str) -> str:
    standing = report.standing(op)
    counted = standing.total and standing.verdict != "fallback"
    return verdict(report, op) + (f" {standing.passed}/{standing.total}" if counted else "")


def _tokens(reports: Mapping[str, Report]) -> list[str]:
    shared, found = _shared(reports), token_disagreements(reports)
    if not shared:
        return ["Seeded tokens: no two reports share a seeded case, so none were compared."]
    total = sum(max(len(case.tokens or ()) for case in results.values()) for results in shared.values())
    lines = [f"Seeded tokens: {total} in {len(shared)} cases, with {len(found)} disagreements."]
    lines += [f"  {name} has none of them" for name in reports if not any(name in each for each in shared.values())]
    for one in found[:_MOST_SHOWN]:
        what = "had different inputs" if one.index is None else f"token {one.index}"
        values = ", ".join(f"{name} has {value}" for name, value in one.values.items())
        lines.append(f"  {one.case} {what}: {values}" + " (within the rounding margin)" * one.within_margin)
    return lines + [f"  ... and {len(found) - _MOST_SHOWN} more"] * (len(found) > _MOST_SHOWN)
