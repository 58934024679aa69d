"""The summary of a report, which is small enough to commit. It keeps what the README and the dashboard show.

Faults stay whole, and so do the seeded cases, whose tokens `compare` needs. All other cases are only counted. The
variants of a kernel that compiled are merged into their worst figures.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from .files import PathLike, write_document
from .report import COUNTED, SUMMARY_FORMAT, SUMMARY_VERSION, CaseResult, CompileResult, Outcome, Report, Tally


def summarize(report: Report) -> Report:
    whole = [case for case in report.cases if _stays_whole(case)]
    counted = [case for case in report.cases if not _stays_whole(case)]
    return replace(
        report,
        cases=tuple(replace(case, seconds=None) for case in whole),
        tallies=(*report.tallies, *_tallies_of(counted)),
        compiled=_merged_variants(report.compiled),
    )


def write_summary(path: PathLike, report: Report) -> None:
    write_document(path, summarize(report), SUMMARY_FORMAT, SUMMARY_VERSION, as_rows=True)


def _stays_whole(case: CaseResult) -> bool:
    return case.outcome not in COUNTED or case.tokens is not None


def _tallies_of(cases: Iterable[CaseResult]) -> list[Tally]:
    """One tally for the passes, and one for each other outcome and reason."""
    groups: dict[tuple[Outcome, str], list[CaseResult]] = defaultdict(list)
    for case in cases:
        groups[case.outcome, "" if case.outcome == "passed" else case.message].append(case)
    return [
        Tally(
            outcome=outcome,
            reason=reason,
            cases=dict(Counter(case.op for case in group)),
            statistical=sum(bool(case.draws) for case in group),
            tokens_compared=sum(case.tokens_compared for case in group),
            tokens_excused=sum(case.tokens_excused for case in group),
        )
        for (outcome, reason), group in groups.items()
    ]


def _merged_variants(compiled: Sequence[CompileResult]) -> tuple[CompileResult, ...]:
    """Variants that spill are merged apart from the others, so that they can still be counted."""
    groups: dict[object, list[CompileResult]] = defaultdict(list)
    for index, result in enumerate(compiled):
        key = (result.chip, result.kernel, bool(result.spills)) if result.outcome == "passed" else index
        groups[key].append(result)
    return tuple(_worst(group) if group[0].outcome == "passed" else group[0] for group in groups.values())


def _worst(variants: list[CompileResult]) -> CompileResult:
    def highest(figure: str) -> int | None:
        return max((value for result in variants if (value := getattr(result, figure)) is not None), default=None)

    return CompileResult(
        kernel=variants[0].kernel,
        chip=variants[0].chip,
        outcome="passed",
        count=sum(result.count for result in variants),
        ops=tuple(sorted({op for result in variants for op in result.ops})),
        buffer_bytes=highest("buffer_bytes"),
        buffer_limit=highest("buffer_limit"),
        registers=highest("registers"),
        spills=highest("spills"),
    )
