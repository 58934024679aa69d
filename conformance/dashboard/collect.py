"""Reading the files, and sorting what they hold by backend and by age."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from ..audit import report as audit_file
from ..bench import output_layer, results
from ..bench import summary as benchmark_summary
from ..errors import UsageError
from ..offline.costs import results as costs_file
from ..reports import report
from ..reports import summary as report_summary
from ..reports.files import FileError, format_of, json_files

_Record = report.Report | results.Benchmark | costs_file.Costs | audit_file.Audit | output_layer.LayerSpeed
_READERS: dict[str, Callable[[Path], _Record]] = {
    report.FORMAT: report.read_report,
    report.SUMMARY_FORMAT: report.read_report,
    results.FORMAT: results.read_benchmark,
    output_layer.FORMAT: output_layer.read_layer_speed,
    benchmark_summary.FORMAT: benchmark_summary.read_result_or_summary,
    costs_file.FORMAT: costs_file.read_costs,
    audit_file.FORMAT: audit_file.read_audit,
}
NOT_OURS = "is neither a conformance report, a benchmark result, a costs file nor an audit"


@dataclass
class Records:
    """One backend's, oldest first."""

    name: str
    reports: list[report.Report] = field(default_factory=list)
    benchmarks: list[results.Benchmark] = field(default_factory=list)
    costs: list[costs_file.Costs] = field(default_factory=list)
    layer_speeds: list[output_layer.LayerSpeed] = field(default_factory=list)

    def layer_tables(self) -> list[tuple[output_layer.LayerSpeed, list[output_layer.Table]]]:
        """The newest run of each scope on each machine, with its figures."""
        newest = {(run.scope, run.hardware): run for run in self.layer_speeds}
        return [(run, output_layer.tables(run)) for _, run in sorted(newest.items())]


def moment(created: str) -> datetime:
    """In UTC, which a time without a zone is taken to be in."""
    parsed = datetime.fromisoformat(created.strip().upper().replace("Z", "+00:00"))
    return parsed.astimezone(timezone.utc) if parsed.tzinfo else parsed.replace(tzinfo=timezone.utc)


def _files(paths: Iterable[str]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was named itself."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from ((file, False) for file in json_files(path))
        else:
            yield path, True


def _summary_of(record: _Record) -> _Record:
    if isinstance(record, report.Report):
        return report_summary.summarize(record)
    return benchmark_summary.summarize(record) if isinstance(record, results.Benchmark) else record


def _without_copies(records: list[_Record]) -> list[_Record]:
    """A copy of a run, or its summary, must not become a second point of a trend."""
    distinct = {repr(record): record for record in records}
    summaries = {repr(summary) for record in distinct.values() if (summary := _summary_of(record)) != record}
    return [record for text, record in distinct.items() if text not in summaries]


def collect(paths: Iterable[str]) -> tuple[list[Records], list[audit_file.Audit], list[Path]]:
    """The records by backend, the audits from the newest, and the JSON files in the folders that are none of ours."""
    audits = []
    backends: dict[str, Records] = {}
    found, others = [], []
    for path, named in _files(paths):
        kind = format_of(path)
        if kind not in _READERS:
            if named:
                raise FileError(path, NOT_OURS)
            others.append(path)
            continue
        record = _READERS[kind](path)
        try:
            moment(record.created)
        except (ValueError, OverflowError):
            problem = f"created must be a time such as 2026-01-31T09:00:00Z, not {record.created[:80]!r}"
            raise FileError(path, problem) from None
        found.append(record)
    for record in _without_copies(found):
        if isinstance(record, audit_file.Audit):
            audits.append(record)
            continue
        if isinstance(record, costs_file.Costs):
            for name, share in record.by_backend().items():
                backends.setdefault(name, Records(name)).costs.append(share)
            continue
        records = backends.setdefault(record.backend, Records(record.backend))
        if isinstance(record, report.Report):
            records.reports.append(record)
        elif isinstance(record, output_layer.LayerSpeed):
            records.layer_speeds.append(record)
        else:
            records.benchmarks.append(record)
    if not backends and not audits:
        raise UsageError(
            "no conformance report or benchmark result was found: `check --json` and `bench --json` write them"
        )
    for records in backends.values():
        for runs in (records.reports, records.benchmarks, records.costs, records.layer_speeds):
            runs.sort(key=lambda record: moment(record.created))
    audits.sort(key=lambda audit: moment(audit.created), reverse=True)
    return sorted(backends.values(), key=lambda records: records.name.casefold()), audits, others
