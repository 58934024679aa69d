"""The figures, their targets and their JSON file. None of them is a device's time."""

from dataclasses import dataclass, field

from ...reports.environment import Environment
from ...reports.files import PathLike, read_document, write_document

FORMAT = "portable-sampling costs"
VERSION = 1

#: Every call is on one row of this many bfloat16 logits.
VOCAB = 151_936


@dataclass(frozen=True, kw_only=True)
class HostCost:
    """The CPU time of the thread that makes one uncaptured call."""

    microseconds: float
    #: Triton's, and those that its torch ops would make.
    launches: int


@dataclass(frozen=True, kw_only=True)
class HostTime:
    name: str
    ours: HostCost
    #: vLLM's quickest route to the same result, in the same run.
    vllm: HostCost | None = None
    #: The most that `ratio` may be.
    target: float

    def __post_init__(self) -> None:
        if self.vllm is not None and not self.vllm.microseconds > 0:
            raise ValueError(f"vllm.microseconds must be above 0, not {self.vllm.microseconds}")

    @property
    def ratio(self) -> float | None:
        return self.ours.microseconds / self.vllm.microseconds if self.vllm else None


@dataclass(frozen=True, kw_only=True)
class Work:
    """What one call executes on sm_90, as means over several rows of logits."""

    name: str
    #: The instructions and the barriers of the busiest warp of each launch's longest program, summed over launches.
    longest: int
    barriers: int
    #: Of all warps.
    instructions: int
    bytes_read: int
    bytes_written: int
    #: The bytes read from the logits, over their size.
    logit_reads: float
    #: A thread's, in the kernel that has most.
    registers: int
    #: `longest`, for each kernel.
    kernels: dict[str, int]
    #: The most that some of the figures above may be, by name.
    targets: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if unknown := self.targets.keys() - {"longest", "barriers", "logit_reads"}:
            raise ValueError(f"there is no target for {min(unknown)!r}")


@dataclass(frozen=True, kw_only=True)
class StartUp:
    """From `select` to the end of a default sampler's first step, in a new process."""

    name: str
    #: Of all threads and child processes, less the emulator's.
    cpu_seconds: float
    #: How many kernel variants it compiled, or loaded from the cache.
    variants: int
    target: float


@dataclass(frozen=True, kw_only=True)
class Costs:
    #: When the run began: ISO 8601, in UTC.
    created: str
    commit: str | None = None
    environment: Environment
    host_times: tuple[HostTime, ...] = ()
    work: tuple[Work, ...] = ()
    start_ups: tuple[StartUp, ...] = ()
    #: What was not measured, and why.
    missing: dict[str, str] = field(default_factory=dict)


def read_costs(path: PathLike) -> Costs:
    return read_document(path, Costs, FORMAT, VERSION)


def write_costs(path: PathLike, costs: Costs) -> None:
    write_document(path, costs, FORMAT, VERSION)
