"""The result of a conformance run, and its JSON file."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from .environment import Environment
from .files import PathLike, format_of, read_document, write_document

FORMAT = "portable-sampling conformance report"
VERSION = 1
#: A summary is a report with most of its cases only counted. `summary.py` makes one.
SUMMARY_FORMAT = "portable-sampling conformance summary"
SUMMARY_VERSION = 1

#: The most tokens, as a share of those compared, that may differ from the reference's within its margin.
MAX_EXCUSED = 0.001
#: The chance that a whole run's statistical cases fail a right backend.
FALSE_ALARM = 1e-6
#: The chance that a statistical case catches a bias of its `detectable_bias`.
POWER = 0.99

Evidence = Literal["device", "simulated", "compiled", "interpreted"]
Outcome = Literal["passed", "failed", "raised", "crashed", "timeout", "not-run", "skipped", "fallback"]
Scope = Literal["full", "quick", "chosen"]
FAULTS = ("failed", "raised", "crashed", "timeout")
#: The outcomes that a summary only counts.
COUNTED = ("passed", "skipped", "fallback")


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    #: "op/kind/name".
    id: str
    #: "failed" is a wrong result. "fallback" means that another backend serves the op, so the case shows nothing.
    outcome: Outcome
    message: str = ""
    #: A shell command that repeats just this case. Only faults have one.
    repeat: str = ""
    #: The reason in the vendor's known-failures file, if that lists this fault.
    known: str | None = None
    #: How long the case took, the reference included. It is not a timing of the op.
    seconds: float | None = None
    #: Drawn tokens compared with the reference's, and those that differed within its margin.
    tokens_compared: int = 0
    tokens_excused: int = 0
    #: For a statistical case: its draws, and the total-variation bias that it catches with probability `POWER`.
    draws: int | None = None
    detectable_bias: float | None = None
    #: For a seeded case: a digest of its inputs, and its tokens, which `compare` matches between machines.
    inputs: str | None = None
    tokens: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.id.count("/") < 2:
            raise ValueError(f"id must be op/kind/name, not {self.id!r}")
        object.__setattr__(self, "id", self.id.lower())

    @property
    def op(self) -> str:
        return self.id.split("/")[0]

    @property
    def kind(self) -> str:
        return self.id.split("/")[1]

    @property
    def unexpected(self) -> bool:
        """Whether this result fails the run."""
        return self.outcome == "not-run" or (self.outcome in FAULTS and self.known is None)


@dataclass(frozen=True, kw_only=True)
class Tally:
    """Cases with the same outcome and reason, which a summary counts and does not list."""

    outcome: Outcome
    reason: str = ""
    #: How many cases of each op there were.
    cases: dict[str, int]
    #: How many of them were statistical, and the sums of their `CaseResult` fields.
    statistical: int = 0
    tokens_compared: int = 0
    tokens_excused: int = 0

    def __post_init__(self) -> None:
        if self.outcome not in COUNTED:
            raise ValueError(f"cases with the outcome {self.outcome!r} must be listed one by one")
        if min(self.cases.values(), default=1) < 1:
            raise ValueError("a count of cases must be at least 1")


@dataclass(frozen=True, kw_only=True)
class CompileResult:
    """One kernel variant, compiled for one chip. Its label is "compiled". A figure that was not measured is None."""

    kernel: str
    variant: str = ""
    chip: str
    outcome: Literal["passed", "failed"]
    #: In a summary, one result holds the worst figures of this many variants.
    count: int = 1
    #: The ops that launch it.
    ops: tuple[str, ...] = ()
    message: str = ""
    #: On-chip memory used, and available: Ascend's unified buffer, or shared memory.
    buffer_bytes: int | None = None
    buffer_limit: int | None = None
    registers: int | None = None
    spills: int | None = None


@dataclass(frozen=True)
class Standing:
    """What a report shows about one op: a cell of the op-by-device matrix."""

    verdict: Literal["passed", "failed", "known failures", "fallback", "not checked"]
    #: The best evidence behind the verdict, if there is any. An op whose cases were all skipped may still compile.
    evidence: Evidence | None
    provider: str | None
    passed: int
    total: int
    #: The cases that were skipped, or left to another backend.
    skipped: int = 0
    #: Which of the op's cases the run had: all, the quick level's, or those chosen by name.
    scope: Scope = "full"


@dataclass(frozen=True, kw_only=True)
class Report:
    backend: str
    evidence: Evidence
    level: Literal["quick", "full"]
    #: When the run began: ISO 8601, in UTC.
    created: str
    environment: Environment
    #: The backend that serves each op. Every op is here, with or without cases.
    providers: dict[str, str]
    cases: tuple[CaseResult, ...]
    #: In a summary, the cases that are not listed.
    tallies: tuple[Tally, ...] = ()
    #: The ops and patterns that the run was limited to.
    only: tuple[str, ...] = ()
    #: The backend's remarks by op, such as what its `sample` is composed of.
    notes: dict[str, str] = field(default_factory=dict)
    compiled: tuple[CompileResult, ...] = ()
    #: Of the chips in `compiled`, those whose code the simulator ran. Reports of release 0.1 do not say.
    simulated_chips: tuple[str, ...] = ()
    #: What fails the run without being one case's fault, such as a stale known failure.
    problems: tuple[str, ...] = ()
    false_alarm: float | None = None
    #: The backend draws from a random stream of its own, so its tokens are not portable.
    own_stream: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "providers", {op.lower(): backend for op, backend in self.providers.items()})
        if repeated := [name for name, count in Counter(case.id for case in self.cases).items() if count > 1]:
            raise ValueError(f"the case {repeated[0]} appears twice")

    @property
    def ok(self) -> bool:
        """Nothing went wrong, and something passed: skips alone prove nothing."""
        wrong = any(case.unexpected for case in self.cases) or any(c.outcome != "passed" for c in self.compiled)
        return not wrong and not self.problems and bool(self.counts()["passed"] or self.compiled)

    @property
    def extent(self) -> str:
        """The level, and whether only some of its cases were chosen."""
        return self.level + ", in part" * bool(self.only)

    @property
    def scope(self) -> Scope:
        """Which cases it has of the ops that it checked. Naming whole ops leaves none of theirs out."""
        return self.level if self.providers.keys() >= set(self.only) else "chosen"

    @property
    def ran_on_accelerator(self) -> bool:
        ran = any(self.counts()[outcome] for outcome in ("passed", "known", *FAULTS))
        return ran and self.evidence == "device" and not on_cpu(self.environment)

    def counts(self, op: str | None = None) -> Counter[str]:
        """Cases by outcome, with the listed faults under "known"."""
        counts = Counter[str]("known" if c.known is not None else c.outcome for c in self.cases if op in (None, c.op))
        for tally in self.tallies:
            counts[tally.outcome] += sum(tally.cases.values()) if op is None else tally.cases.get(op, 0)
        return +counts  # Without the outcomes that have no cases.

    @property
    def ops(self) -> list[str]:
        """Every op that it names."""
        counted = (op for tally in self.tallies for op in tally.cases)
        return list(dict.fromkeys((*self.providers, *(case.op for case in self.cases), *counted)))

    def standing(self, op: str) -> Standing:
        counts, provider = self.counts(op), self.providers.get(op)
        compiled = [result.outcome for result in self.compiled if op in result.ops]
        skipped = counts["skipped"] + counts["fallback"]
        tally = provider, counts["passed"], sum(counts.values()), skipped, self.scope
        if provider not in (None, self.backend):
            return Standing("fallback", None, *tally)
        if any(case.unexpected for case in self.cases if case.op == op):
            return Standing("failed", self.evidence, *tally)
        if "failed" in compiled:
            return Standing("failed", "compiled", *tally)
        if counts["known"] or counts["passed"]:
            return Standing("known failures" if counts["known"] else "passed", self.evidence, *tally)
        verdict: Literal["passed", "not checked"] = "passed" if compiled and not skipped else "not checked"
        return Standing(verdict, "compiled" if compiled else None, *tally)


def on_cpu(environment: Environment) -> bool:
    return environment.device.partition(":")[0].lower() == "cpu"


def read_report(path: PathLike) -> Report:
    """A full report, or a summary."""
    if format_of(path) == SUMMARY_FORMAT:
        return read_document(path, Report, SUMMARY_FORMAT, SUMMARY_VERSION)
    return read_document(path, Report, FORMAT, VERSION)


def write_report(path: PathLike, report: Report) -> None:
    write_document(path, report, FORMAT, VERSION)
