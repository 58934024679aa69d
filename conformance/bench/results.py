"""The result of a benchmark run, and its JSON file. Times are in microseconds, and memory in bytes."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ..reports.environment import Environment
from ..reports.files import PathLike, read_document, write_document
from ..reports.report import Evidence

FORMAT = "portable-sampling benchmark result"
VERSION = 2

STEP = "Sampler.step"
Source = Literal["model", "normal", "flat"]
#: "graph" is device time under graph replay, "events" device time of an uncaptured call, and "wall" a CPU's time.
ClockName = Literal["graph", "events", "wall"]

_MOST = 1e18  # Far beyond any real figure, and far from overflow in a product of two.


def _within(name: str, value: float | None, lowest: float) -> None:
    if value is not None and not lowest <= value <= _MOST:
        raise ValueError(f"{name} must be from {lowest:g} to {_MOST:g}, not {value}")


@dataclass(frozen=True, kw_only=True)
class Case:
    #: An op's name, or `STEP`.
    op: str
    setting: str
    #: Per request. The logits have `batch * (drafts + 1)` rows.
    drafts: int = 0
    source: Source
    vocab: int
    dtype: str
    batch: int
    #: On a CPU, how many threads this case had, if not as many as the rest of the run.
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, lowest in (("drafts", 0), ("vocab", 1), ("batch", 1), ("threads", 1)):
            _within(name, getattr(self, name), lowest)

    @property
    def title(self) -> str:
        drafts = f", {self.drafts} draft{'s' * (self.drafts > 1)}" if self.drafts else ""
        return f"{self.op}: {self.setting}{drafts}"

    @property
    def inputs(self) -> str:
        threads = f", {self.threads} threads" if self.threads else ""
        return f"{self.source} logits, V = {self.vocab:,}, {self.dtype}{threads}"

    def resized(self, batch: int) -> "Case":
        return replace(self, batch=batch)

    def __str__(self) -> str:
        return f"{self.title} ({self.inputs}, batch {self.batch:,})"


@dataclass(frozen=True, kw_only=True)
class Spread:
    """The statistics of some samples. A summary keeps only those that are used, and the others are None."""

    mean: float
    deviation: float | None = None
    median: float | None = None
    #: By nearest rank, so it is the largest of fewer than 100 samples.
    p99: float | None = None
    samples: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _within(name, value, 1 if name == "samples" else 0)

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        figures = {
            "mean": statistics.fmean(values),
            "deviation": statistics.stdev(values) if len(values) > 1 else 0.0,
            "median": statistics.median(values),
            "p99": sorted(values)[math.ceil(0.99 * len(values)) - 1],
        }
        return cls(**{name: float(f"{value:.5g}") for name, value in figures.items()}, samples=len(values))


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One route through one case. What was not measured is None."""

    #: The backend that served the op, or a peer.
    who: str
    route: str = ""
    #: "failed" is a wrong result.
    outcome: Literal["passed", "failed", "raised"]
    message: str = ""
    clock: ClockName | None = None
    time: Spread | None = None
    #: How long an uncaptured call keeps the host busy. None on a CPU, where that is `time`.
    host: Spread | None = None
    #: The most that one call holds beyond its arguments, its results included.
    memory: Spread | None = None

    def __post_init__(self) -> None:
        if self.outcome != "passed" and (self.time or self.host):
            raise ValueError(f"a route that {self.outcome} cannot have a timing")
        for name, spread in (("time", self.time), ("host", self.host)):
            _within(f"{name}.mean", spread.mean if spread else None, 1e-6)

    @property
    def mean(self) -> float | None:
        return self.time.mean if self.time else None


@dataclass(frozen=True, kw_only=True)
class Measurement:
    case: Case
    ours: Timing
    #: Every route that every peer has for the case.
    peers: tuple[Timing, ...] = ()
    #: One bare read of the logits, and their size. None for an op that takes none.
    floor: Spread | None = None
    logits_bytes: int | None = None
    #: False if the op touches only some logits, so that it may beat the floor.
    full_pass: bool = True

    def __post_init__(self) -> None:
        _within("floor.mean", self.floor.mean if self.floor else None, 1e-6)
        _within("logits_bytes", self.logits_bytes, 1)
        if self.ours.time and None in vars(self.ours.time).values():
            raise ValueError("our own time must have its mean, deviation, median, p99 and samples")

    def best_peer(self, among: Collection[str] | None = None) -> Timing | None:
        timed = [peer for peer in self.peers if peer.time and (among is None or peer.who in among)]
        return min(timed, key=lambda peer: peer.mean or 0, default=None)

    def speedup(self, among: Collection[str] | None = None) -> float | None:
        peer = self.best_peer(among)
        return peer.time.mean / self.ours.time.mean if peer and peer.time and self.ours.time else None


@dataclass(frozen=True, kw_only=True)
class StartUp:
    """From after `import torch` to the end of a default `Sampler`'s first step, in a new process."""

    seconds: float
    #: Of all its threads and child processes.
    cpu_seconds: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _within(name, value, 0)


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    backend: str
    evidence: Evidence
    #: When the run began: ISO 8601, in UTC.
    created: str
    commit: str | None = None
    environment: Environment
    #: How many threads torch used. None on an accelerator.
    threads: int | None = None
    suite: str
    #: Bytes read and written per second by a large copy.
    bandwidth: float | None = None
    #: With an empty compiler cache, and with a full one.
    start_up_cold: StartUp | None = None
    start_up_cached: StartUp | None = None
    #: What version 1 measured instead: the seconds that `Ops.warm_up` took.
    warm_up_cold: float | None = None
    warm_up_cached: float | None = None
    #: What was not measured, and why: ops with no workload, peers that do not import, cases past the time limit.
    missing: dict[str, str] = field(default_factory=dict)
    measurements: tuple[Measurement, ...]

    def __post_init__(self) -> None:
        _within("bandwidth", self.bandwidth, 1)
        if self.evidence != "device" and any(m.ours.time or m.floor or m.best_peer() for m in self.measurements):
            raise ValueError(f"only device evidence has timings, and this is {self.evidence}")
        if repeated := [case for case, count in Counter(m.case for m in self.measurements).items() if count > 1]:
            raise ValueError(f"the case {repeated[0]} appears twice")

    @property
    def ok(self) -> bool:
        return bool(self.measurements) and all(m.ours.outcome == "passed" for m in self.measurements)

    @property
    def hardware(self) -> str:
        """Timings may share a ratio or a trend line only if this is equal."""
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        return self.environment.device_name + threads


def read_benchmark(path: PathLike) -> Benchmark:
    result = read_document(path, Benchmark, FORMAT, VERSION)
    return replace(result, measurements=tuple(map(_with_numpy_named, result.measurements)))


def _with_numpy_named(m: Measurement) -> Measurement:
    """Version 1 listed this route of NumPy's under torch."""
    old = "torch", "NumPy's argmax"
    return replace(m, peers=tuple(replace(p, who="numpy") if (p.who, p.route) == old else p for p in m.peers))


def write_benchmark(path: PathLike, benchmark: Benchmark) -> None:
    write_document(path, benchmark, FORMAT, VERSION)
