"""What the newest reports show: a column of the op matrix for each device and Triton that a backend ran with."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..reports.report import FAULTS, CaseResult, CompileResult, Report, Standing, Tally, on_cpu
from .collect import Records, moment

_VERBS = {
    "device": "pass",
    "simulated": "pass in simulation",
    "interpreted": "pass in the interpreter",
    "compiled": "compile",
}


class Run(NamedTuple):
    """The part of a report that no later one has replaced."""

    report: Report
    #: The ops whose standing comes from it.
    ops: list[str]
    cases: list[CaseResult]
    tallies: list[Tally]
    compiled: list[CompileResult]

    @property
    def faults(self) -> list[CaseResult]:
        return [case for case in self.cases if case.outcome in FAULTS or case.unexpected]


@dataclass(frozen=True)
class Column:
    #: The chip that it ran on; for a simulator, those that it was compiled for, if any.
    device: str
    evidence: str
    #: Such as "triton-xpu 3.3.0". Empty where it makes no difference.
    triton: str
    newest: Report
    #: For each op, the newest report that had it: a run of one op leaves the others' standing as it was.
    #: If that report did not run an earlier fault again, the earlier report.
    sources: dict[str, Report]
    standings: dict[str, Standing]

    @property
    def place(self) -> str:
        """Where it ran. A simulator's CPU is not the backend's device, so it is not named as one."""
        if self.evidence in ("simulated", "interpreted"):
            return ", ".join(self._simulated) or (
                "Triton's interpreter" if self.evidence == "interpreted" else "CPU simulator"
            )
        return self.device or "no chip"

    @property
    def only_compiled(self) -> list[str]:
        """The chips whose code was compiled, and is not known to have run."""
        if self.evidence in ("device", "compiled"):
            return []
        return sorted({result.chip for result in self.newest.compiled} - set(self._simulated))

    @property
    def _simulated(self) -> list[str]:
        """If a report does not say which of several chips was simulated, none gets the credit."""
        chips = {result.chip for result in self.newest.compiled}
        is_plain = self.evidence == "simulated" and len(chips) == 1
        return sorted(self.newest.simulated_chips or (chips if is_plain else ()))

    @property
    def cpu(self) -> bool:
        return _is_for_a_cpu(self.newest)

    @property
    def passes(self) -> list[Standing]:
        """With the column's own evidence: an op that only compiles has not passed on a device."""
        return [s for s in self.standings.values() if (s.verdict, s.evidence) == ("passed", self.evidence)]

    @property
    def score(self) -> str:
        return f"{len(self.passes)} of {len(self.standings)} ops {_VERBS[self.evidence]}"

    @property
    def thorough(self) -> bool:
        return self.evidence == "compiled" or all(standing.scope == "full" for standing in self.passes)

    @property
    def own_stream(self) -> bool:
        return any(report.own_stream for report in (self.newest, *self.sources.values()))

    def count(self, *verdicts: str) -> int:
        return sum(standing.verdict in verdicts for standing in self.standings.values())

    @property
    def runs(self) -> list[Run]:
        """The whole of the newest report, then what still stands of earlier ones, newest first."""
        earlier = {id(report): report for report in self.sources.values() if report is not self.newest}
        newest = self.newest
        found = [Run(newest, self._ops_from(newest), list(newest.cases), list(newest.tallies), list(newest.compiled))]
        for report in sorted(earlier.values(), key=lambda report: moment(report.created), reverse=True):
            ops = self._ops_from(report)
            compiled = [result for result in report.compiled if set(result.ops) & set(ops)]
            cases = [case for case in report.cases if case.op in ops]
            tallies = [replace(t, cases={op: n for op, n in t.cases.items() if op in ops}) for t in report.tallies]
            found.append(Run(report, ops, cases, tallies, compiled))
        return found

    @property
    def faults(self) -> list[CaseResult]:
        return [case for run in self.runs for case in run.faults]

    def chips_with_another_triton(self, columns: list["Column"]) -> list[str]:
        """Its chips that another of the backend's columns has too, with the same evidence."""
        others = (c for c in columns if c.evidence == self.evidence and c.triton != self.triton)
        return sorted(self._chips & {chip for other in others for chip in other._chips})

    def has_twin(self, columns: list["Column"]) -> bool:
        """Whether another column is the same in all but its Triton."""
        return any((c.device, c.evidence) == (self.device, self.evidence) and c is not self for c in columns)

    @property
    def _chips(self) -> set[str]:
        compiled = {result.chip for result in self.newest.compiled}
        return compiled if compiled and self.evidence != "device" else {self.place}

    def _ops_from(self, report: Report) -> list[str]:
        return [op for op, source in self.sources.items() if source is report]


def _is_for_a_cpu(report: Report) -> bool:
    return report.evidence == "device" and on_cpu(report.environment)


def _triton(report: Report) -> str:
    """A backend that runs on the CPU itself uses none, whichever is installed."""
    libraries = {} if _is_for_a_cpu(report) else report.environment.libraries
    return ", ".join(f"{name} {version}" for name, version in sorted(libraries.items()) if "triton" in name.lower())


def columns(records: Records) -> list[Column]:
    groups: dict[tuple[str, str, str], list[Report]] = {}
    for report in records.reports:
        chips = ", ".join(sorted({result.chip for result in report.compiled}))
        device = report.environment.device_name if report.evidence == "device" else chips
        groups.setdefault((device, report.evidence, _triton(report)), []).append(report)
    found = [_column(*key, reports) for key, reports in groups.items()]
    return sorted(found, key=lambda column: (list(_VERBS).index(column.evidence), column.device, column.triton))


def _column(device: str, evidence: str, triton: str, reports: list[Report]) -> Column:
    sources, standings = dict[str, Report](), dict[str, Standing]()
    for report in reversed(reports):
        for op in report.ops:
            if op not in standings or _yields(standings[op], report, op):
                sources[op], standings[op] = report, report.standing(op)
    for case, report in _unresolved(reports):
        if standings[case.op].verdict in ("passed", "not checked"):
            sources[case.op], standings[case.op] = report, report.standing(case.op)
    return Column(device, evidence, triton, reports[-1], sources, standings)


def _yields(newer: Standing, older: Report, op: str) -> bool:
    """Whether the newer run left the op out. Skipping every case is news, which an earlier pass must not cover."""
    if newer.total or newer.evidence:
        return False
    earlier = older.standing(op)
    return bool(earlier.total or earlier.evidence) and (newer.verdict != "fallback" or earlier.verdict == "fallback")


class _Fault(NamedTuple):
    case: CaseResult
    report: Report


def _unresolved(reports: list[Report]) -> list[_Fault]:
    """The faults that no later run has answered, newest first. A quicker or narrower run may not have looked."""
    faults: dict[str, _Fault] = {}
    for report in reports:
        if report.scope == "full":
            ops = {case.op for case in report.cases if case.outcome != "skipped"}
            ops |= {op for tally in report.tallies if tally.outcome != "skipped" for op in tally.cases}
            faults = {name: fault for name, fault in faults.items() if fault.case.op not in ops}
        for case in report.cases:
            earlier = faults.get(case.id)
            if case.outcome in FAULTS:
                faults[case.id] = _Fault(case, report)
            elif case.outcome == "passed" and earlier and report.level in ("full", earlier.report.level):
                del faults[case.id]
    return sorted(faults.values(), key=lambda fault: moment(fault.report.created), reverse=True)
