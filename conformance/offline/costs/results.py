"""The figures, their targets and their JSON file. None of them is a device's time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...reports.environment import Environment
from ...reports.files import PathLike, read_document, write_document

FORMAT = "portable-sampling costs"
#: Version 2 added `batch_sizes`, `steps` and `kernels`.
VERSION = 2

#: Every call is on one row of this many bfloat16 logits.
VOCAB = 151_936


@dataclass(frozen=True, kw_only=True)
class HostCost:
    """The CPU time of the thread that makes one uncaptured call."""

    microseconds: float
    #: Triton's launches, and those that its torch ops would make on a device.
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
class NewBatchSize:
    """The host time of a step at a batch size that the sampler has not seen, as medians over many batch sizes."""

    name: str
    warm_microseconds: float
    #: The first and the second step at the new size, as multiples of a warm step at that size.
    first: float
    second: float
    #: The most that those two may be, by name.
    targets: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_targets(self.targets, "first", "second")


@dataclass(frozen=True, kw_only=True)
class Work:
    """What one call executes on sm_90, as means over several rows of logits."""

    name: str
    #: The instructions and the barriers of the busiest warp of each launch's longest program, summed over launches.
    longest: int
    barriers: int
    #: The instructions of all warps.
    instructions: int
    bytes_read: int
    bytes_written: int
    #: The bytes read from the logits, over their size.
    logit_reads: float
    #: The registers of one thread, in the kernel that uses the most.
    registers: int
    #: `longest`, for each kernel.
    kernels: dict[str, int]
    #: The most that some of the figures above may be, by name.
    targets: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_targets(self.targets, "longest", "barriers", "logit_reads")


@dataclass(frozen=True, kw_only=True)
class StepCounts:
    """What one sampler step asks of a backend's chip, as means over several rows of logits."""

    backend: str
    name: str
    #: The loads of each launch's busiest program, summed over the launches. It is a proxy for latency at batch 1.
    chain: int
    #: The loads of all programs. It is a proxy for throughput at a large batch.
    loads: int
    #: The bytes that the kernels load and store, over the size of the logits.
    traffic: float
    launches: int
    #: The torch ops that are neither views nor allocations. On a device each is another launch.
    torch_calls: int
    #: The most that some of the figures above may be, by name.
    targets: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_targets(self.targets, "chain", "loads", "traffic", "launches", "torch_calls")


@dataclass(frozen=True, kw_only=True)
class KernelCounts:
    """What a vendor's compiler made of one kernel of a step. A figure that does not apply to the kernel is None."""

    backend: str
    name: str
    kernel: str
    #: On sm_90: a thread's registers, and how many programs fit a multiprocessor.
    registers: int | None = None
    programs: int | None = None
    #: On sm_90: the SASS instructions on the path that a full block takes, over the logits that one thread handles.
    instructions_per_logit: float | None = None
    #: On Ascend: the calls into the library of vector routines that the kernel's IR holds.
    library_calls: int | None = None
    #: The least that `programs` may be, and the most that the other figures may be, by name.
    targets: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_targets(self.targets, "programs", "instructions_per_logit", "library_calls")


def _check_targets(targets: Mapping[str, float], *known: str) -> None:
    if unknown := targets.keys() - set(known):
        raise ValueError(f"there is no target for {min(unknown)!r}")


@dataclass(frozen=True, kw_only=True)
class StartUp:
    """From `select` to the end of a default sampler's first step, in a new process."""

    name: str
    #: The time of all threads and child processes, without the time spent in the emulator.
    cpu_seconds: float
    #: How many kernel variants it compiled, or loaded from the cache.
    variants: int
    target: float


@dataclass(frozen=True, kw_only=True)
class Costs:
    """One run. Its `steps` and `kernels` name their backends, and every other figure is about `cuda`."""

    #: When the run began: ISO 8601, in UTC.
    created: str
    commit: str | None = None
    environment: Environment
    host_times: tuple[HostTime, ...] = ()
    batch_sizes: tuple[NewBatchSize, ...] = ()
    work: tuple[Work, ...] = ()
    steps: tuple[StepCounts, ...] = ()
    kernels: tuple[KernelCounts, ...] = ()
    start_ups: tuple[StartUp, ...] = ()
    #: What was not measured, and why.
    missing: dict[str, str] = field(default_factory=dict)

    @property
    def has_cuda_only_figures(self) -> bool:
        return bool(self.host_times or self.batch_sizes or self.work or self.start_ups)

    def by_backend(self) -> dict[str, "Costs"]:
        """Splits the run into one for each backend that it has figures for."""
        bare = Costs(created=self.created, commit=self.commit, environment=self.environment)
        counted = {row.backend for row in self.steps} | {row.backend for row in self.kernels}
        has_cuda = self.has_cuda_only_figures or not counted
        return {
            backend: replace(
                self if backend == "cuda" else bare,
                steps=tuple(row for row in self.steps if row.backend == backend),
                kernels=tuple(row for row in self.kernels if row.backend == backend),
                missing={what: why for what, why in self.missing.items() if backend == "cuda" or backend in what},
            )
            for backend in sorted(counted | ({"cuda"} if has_cuda else set()))
        }


def read_costs(path: PathLike) -> Costs:
    return read_document(path, Costs, FORMAT, VERSION)


def write_costs(path: PathLike, costs: Costs) -> None:
    write_document(path, costs, FORMAT, VERSION, as_rows=True)
