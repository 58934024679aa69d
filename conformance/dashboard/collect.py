"""Reading the files, and sorting what they hold by backend and by age."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from ..bench import results
from ..errors import UsageError
from ..reports import report
from ..reports.files import FileError, format_of


@dataclass
class Records:
    """One backend's, oldest first."""

    name: str
    reports: list[report.Report] = field(default_factory=list)
    benchmarks: list[results.Benchmark] = field(default_factory=list)


def moment(created: str) -> datetime:
    """In UTC, which a time without a zone is taken to be in."""
    parsed = datetime.fromisoformat(created.strip().upper().replace("Z", "+00:00"))
    return parsed.astimezone(timezone.utc) if parsed.tzinfo else parsed.replace(tzinfo=timezone.utc)


def _files(paths: Iterable[str]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was named itself."""
    for path in map(Path, paths):
        if path.is_dir():
            found = (file for file in sorted(path.rglob("*")) if file.suffix.lower() == ".json" and file.is_file())
            yield from ((file, False) for file in found if not file.name.startswith("."))
        else:
            yield path, True


def collect(paths: Iterable[str]) -> tuple[list[Records], list[Path]]:
    """The records by backend, and the JSON files in the given folders that are neither reports nor results."""
    backends: dict[str, Records] = {}
    seen, others = set(), []
    for path, named in _files(paths):
        kind = format_of(path)
        if kind not in (report.FORMAT, results.FORMAT):
            if named:
                raise FileError(path, "is neither a conformance report nor a benchmark result")
            others.append(path)
            continue
        record = report.read_report(path) if kind == report.FORMAT else results.read_benchmark(path)
        try:
            moment(record.created)
        except (ValueError, OverflowError):
            problem = f"created must be a time such as 2026-01-31T09:00:00Z, not {record.created[:80]!r}"
            raise FileError(path, problem) from None
        if (identity := hash(repr(record))) in seen:  # A copy must not become a second point of a trend.
            continue
        seen.add(identity)
        records = backends.setdefault(record.backend, Records(record.backend))
        if isinstance(record, report.Report):
            records.reports.append(record)
        else:
            records.benchmarks.append(record)
    if not backends:
        raise UsageError(
            "no conformance report or benchmark result was found: `check --json` and `bench --json` write them"
        )
    for records in backends.values():
        records.reports.sort(key=lambda record: moment(record.created))
        records.benchmarks.sort(key=lambda record: moment(record.created))
    return sorted(backends.values(), key=lambda records: records.name.casefold()), others
