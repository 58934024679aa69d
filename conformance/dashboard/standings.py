"""What the newest reports show: a column of the op matrix for each device that a backend ran on."""

from dataclasses import dataclass
from typing import NamedTuple

from ..reports.report import FAULTS, CaseResult, Report, Standing
from .collect import Records, moment


@dataclass(frozen=True)
class Column:
    #: The chip that it ran on; for a simulator, those that it was compiled for, if any.
    device: str
    evidence: str
    newest: Report
    #: For each op, the newest report that checked it: a run of one op leaves the others' standing as it was.
    #: If that report passed it without running an earlier fault again, the earlier report.
    sources: dict[str, Report]
    standings: dict[str, Standing]

    @property
    def place(self) -> str:
        """Where it ran. A simulator's CPU is not the backend's device, so it is not named as one."""
        return self.device or "CPU simulator"

    @property
    def score(self) -> str:
        verb = "compile" if self.evidence == "compiled" else "pass"
        return f"{self.count('passed')} of {len(self.standings)} ops {verb}"

    @property
    def thorough(self) -> bool:
        passed = (op for op, standing in self.standings.items() if standing.verdict == "passed")
        return self.evidence == "compiled" or all(_is_thorough(self.sources[op]) for op in passed)

    def count(self, *verdicts: str) -> int:
        return sum(standing.verdict in verdicts for standing in self.standings.values())

    @property
    def faults(self) -> list[CaseResult]:
        return [
            case
            for op, report in self.sources.items()
            for case in report.cases
            if case.op == op and (case.outcome in FAULTS or case.unexpected)
        ]


def _is_thorough(report: Report) -> bool:
    """Whether it has every case of the ops that it checked."""
    return report.level == "full" and report.providers.keys() >= set(report.only)


def columns(records: Records) -> list[Column]:
    groups: dict[tuple[str, str], list[Report]] = {}
    for report in records.reports:
        chips = ", ".join(sorted({result.chip for result in report.compiled}))
        device = report.environment.device_name if report.evidence == "device" else chips
        groups.setdefault((device, report.evidence), []).append(report)
    found = [_column(device, evidence, reports) for (device, evidence), reports in groups.items()]
    return sorted(found, key=lambda column: (column.evidence != "device", column.device))


def _column(device: str, evidence: str, reports: list[Report]) -> Column:
    sources, standings = dict[str, Report](), dict[str, Standing]()
    for report in reversed(reports):
        for op in dict.fromkeys((*report.providers, *(case.op for case in report.cases))):
            if op not in standings or standings[op].verdict == "not checked":
                sources[op], standings[op] = report, report.standing(op)
    for case, report in _unresolved(reports):
        if standings[case.op].verdict == "passed":
            sources[case.op], standings[case.op] = report, report.standing(case.op)
    return Column(device, evidence, reports[-1], sources, standings)


class _Fault(NamedTuple):
    case: CaseResult
    report: Report


def _unresolved(reports: list[Report]) -> list[tuple[CaseResult, Report]]:
    """The faults that no later run has answered, newest first. A quicker or narrower run may not have looked."""
    faults: dict[str, _Fault] = {}
    for report in reports:
        if _is_thorough(report):
            ops = {case.op for case in report.cases}
            faults = {name: fault for name, fault in faults.items() if fault.case.op not in ops}
        for case in report.cases:
            earlier = faults.get(case.id)
            if case.outcome in FAULTS:
                faults[case.id] = _Fault(case, report)
            elif case.outcome == "passed" and earlier and report.level in ("full", earlier.report.level):
                del faults[case.id]
    newest_first = sorted(faults.values(), key=lambda fault: moment(fault.report.created), reverse=True)
    return [(case, report) for case, report in newest_first]
