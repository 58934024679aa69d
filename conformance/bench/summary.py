"""The summary of a benchmark result, which is small enough to commit.

It has a row for each timed route, with the figures that the manual, the dashboard, the targets and `--baseline` use.
"""

from dataclasses import dataclass, replace
from typing import Literal

from ..reports.files import FileError, PathLike, format_of, read_document, write_document
from .results import Benchmark, Case, Measurement, Spread, Timing, read_benchmark

FORMAT = "portable-sampling benchmark summary"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class _Row:
    """One `Timing`. Its times are in microseconds."""

    who: str
    route: str = ""
    outcome: Literal["passed", "failed", "raised"] = "passed"
    message: str = ""
    mean: float | None = None
    p99: float | None = None
    #: The mean host time, and the highest peak of memory in bytes.
    host: float | None = None
    memory: float | None = None
    #: Only our own route has the rest. The median peak is left out if it equals the highest.
    median: float | None = None
    deviation: float | None = None
    samples: int | None = None
    median_memory: float | None = None


@dataclass(frozen=True, kw_only=True)
class _Entry:
    """One `Measurement`."""

    case: Case
    ours: _Row
    peers: tuple[_Row, ...] = ()
    floor: Spread | None = None
    logits_bytes: int | None = None
    full_pass: bool = True


@dataclass(frozen=True, kw_only=True)
class _Summary:
    #: The result without its measurements.
    run: Benchmark
    entries: tuple[_Entry, ...]


def write_summary(path: PathLike, result: Benchmark) -> None:
    write_document(path, _summary_of(result), FORMAT, VERSION, as_rows=True)


def summarize(result: Benchmark) -> Benchmark:
    """The result as it is read back from its summary."""
    return _result_of(_summary_of(result))


def read_result_or_summary(path: PathLike) -> Benchmark:
    if format_of(path) != FORMAT:
        return read_benchmark(path)
    try:
        return _result_of(read_document(path, _Summary, FORMAT, VERSION))
    except ValueError as error:
        raise FileError(path, str(error)) from None


def _summary_of(result: Benchmark) -> _Summary:
    entries = (
        _Entry(
            case=m.case,
            ours=_our_row(m.ours),
            peers=tuple(map(_row_of, m.peers)),
            floor=Spread(mean=m.floor.mean, median=m.floor.median) if m.floor else None,
            logits_bytes=m.logits_bytes,
            full_pass=m.full_pass,
        )
        for m in result.measurements
    )
    return _Summary(run=replace(result, measurements=()), entries=tuple(entries))


def _row_of(timing: Timing) -> _Row:
    return _Row(
        who=timing.who,
        route=timing.route,
        outcome=timing.outcome,
        message=timing.message,
        mean=timing.mean,
        p99=timing.time.p99 if timing.time else None,
        host=timing.host.mean if timing.host else None,
        memory=timing.memory.p99 if timing.memory else None,
    )


def _our_row(timing: Timing) -> _Row:
    row = _row_of(timing)
    if time := timing.time:
        row = replace(row, median=time.median, deviation=time.deviation, samples=time.samples)
    if timing.memory and timing.memory.median != row.memory:
        row = replace(row, median_memory=timing.memory.median)
    return row


def _result_of(summary: _Summary) -> Benchmark:
    measurements = (
        Measurement(
            case=entry.case,
            ours=_timing_of(entry.ours),
            peers=tuple(map(_timing_of, entry.peers)),
            floor=entry.floor,
            logits_bytes=entry.logits_bytes,
            full_pass=entry.full_pass,
        )
        for entry in summary.entries
    )
    return replace(summary.run, measurements=tuple(measurements))


def _timing_of(row: _Row) -> Timing:
    time = memory = None
    if row.mean is not None:
        time = Spread(mean=row.mean, deviation=row.deviation, median=row.median, p99=row.p99, samples=row.samples)
    if row.memory is not None:
        median = row.memory if row.median_memory is None else row.median_memory
        memory = Spread(mean=median, median=median, p99=row.memory)
    return Timing(
        who=row.who,
        route=row.route,
        outcome=row.outcome,
        message=row.message,
        time=time,
        host=None if row.host is None else Spread(mean=row.host),
        memory=memory,
    )
