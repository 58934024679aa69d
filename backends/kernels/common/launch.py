"""Declaring kernels, and the runtime through which an op's launcher allocates memory and launches them."""

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
import triton
from torch import Tensor
from triton.language import constexpr
from triton.runtime import driver

from portable_sampling import Backend, Preparable
from portable_sampling.ops.stream import TILE

from ...chip import Chip
from ...collect import functions_in
from ...triton_builds import interpreting
from . import compiled
from .cached_launch import MISS, CachedLaunch
from .recording import ALIGNMENT, Launch, NotCacheable, Recording, copy_with

#: The stages that the kernels' `sample` applies. A function that replaces it has only its backend's `fuses`.
FUSES = (
    *Backend.fuses,
    "soft_cap",
    *("penalty_window", "dry", "no_repeat_ngram"),
    *("top_n_sigma", "top_p_over", "typical_p", "xtc", "temperature_last"),
)

_SHARED_KERNELS = __name__.rsplit(".", 2)[0]
_kernels: dict[tuple[str, str], "Kernel"] = {}


class Matrix(NamedTuple):
    pointer: Tensor
    stride: int
    width: int


class Index(NamedTuple):
    pointer: Tensor
    step: int


class IndexMatrix(NamedTuple):
    pointer: Tensor
    step: int
    stride: int
    width: int


class _Order(NamedTuple):
    """How to turn the values that a launcher passes by name into a kernel's arguments."""

    #: The places of the values that are tuples. Their parts are appended to the values.
    tuples: Sequence[int]
    pick: Callable[[list[Any]], tuple[Any, ...]]


class Kernel:
    """A kernel whose first argument is its number of jobs, which its programs share out in a loop.

    Triton normally recompiles whenever an integer or an address gains or loses a factor of 16, or an integer becomes
    1. That is turned off here, so a new batch size compiles nothing. There is one exception, for vector loads: a launch
    whose `aligned` arguments are all multiples of 16 uses a second function, which is compiled for that case. Each of
    the two functions still has a variant for every combination of dtypes, constants and launch options.
    """

    def __init__(self, function: Callable[..., None], aligned: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters
        self.name = function.__name__
        self.constants = [name for name, parameter in parameters.items() if parameter.annotation is constexpr]
        names = [name for name in parameters if name not in self.constants]
        self.general = triton.jit(function, do_not_specialize=names)
        self.vectorized = triton.jit(function, do_not_specialize=[name for name in names if name not in aligned])
        self._names = names
        self._aligned = [names.index(name) for name in aligned]
        self._orders: dict[Hashable, _Order] = {}
        _kernels[function.__module__, self.name] = self

    def is_aligned(self, args: Sequence[Any]) -> bool:
        return bool(self._aligned) and aligned(*[args[place] for place in self._aligned])

    def arrange(self, jobs: int, groups: Sequence[Any]) -> tuple[Any, ...]:
        """Puts the run-time arguments in the kernel's order. Each group is a named tuple or a mapping."""
        names = [self._names[0]]
        values: list[Any] = [jobs]
        for group in groups:
            if hasattr(group, "_fields"):
                names += group._fields
                values += group
            else:
                names += group.keys()
                values += group.values()
        key = *names, *map(type, values)
        if (order := self._orders.get(key)) is None:
            order = self._orders[key] = self._find_order(names, values)
        for place in order.tuples:
            values += values[place]
        return order.pick(values)

    def _find_order(self, names: Sequence[str], values: Sequence[Any]) -> _Order:
        """Also checks that each argument is given exactly once."""
        if unknown := [name for name in names if name not in self._names]:
            raise TypeError(f"{self.name} has no argument {unknown[0]!r}")
        tuples = [place for place, value in enumerate(values) if isinstance(value, tuple)]
        filled = [None if isinstance(value, tuple | None) else name for name, value in zip(names, values, strict=True)]
        for place in tuples:
            filled += self._parts(names[place], values[place])
        if twice := [name for name in self._names if filled.count(name) > 1]:
            raise TypeError(f"{self.name} got {twice[0]!r} twice")
        if missing := [name for name in self._names if name not in filled]:
            raise TypeError(f"{self.name} needs {', '.join(map(repr, missing))}")
        return _Order(tuples, operator.itemgetter(*map(filled.index, self._names)))

    def _parts(self, name: str, value: tuple[Any, ...]) -> list[str]:
        """A `matrix` or an `index` fills its own parameter and the next ones, whose names must say what they get."""
        parts = self._names[self._names.index(name) :][: len(value)]
        if not isinstance(value, Matrix | Index | IndexMatrix) or len(parts) < len(value):
            raise TypeError(f"{self.name} cannot take a {type(value).__name__} of {len(value)} as {name!r}")
        for field, part in zip(value._fields, parts, strict=True):
            if field in ("step", "stride") and not part.endswith(field):
                raise TypeError(f"{self.name} would get the {field} of {name!r} as {part!r}")
        return parts


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    """Declares a `Kernel`. The arguments name the parameters that must be aligned for vector loads."""
    return lambda function: Kernel(function, aligned)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runtime(Chip):
    """How one device runs the shared kernels: its chip's traits, and the fields that only this package sets."""

    #: After a barrier, a kernel can load what its own program stored.
    reads_own_stores: ClassVar[bool] = False

    device: torch.device
    #: The two phases of a draw or a cut. The functions of these names in `kernels/sample` work everywhere.
    summarize: Callable[..., Tensor]
    cut_and_draw: Callable[..., Any]
    #: A module whose `empty_moments` and `scores` replace those of `ops.logprobs` for raw log-probabilities.
    raw_scorer: ModuleType | None = None
    #: Whether the call has a soft cap. The kernels that read its logits then have variants of their own.
    capped: bool = False
    #: Entered around each op, for example to make the device current.
    guard: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    #: If set, allocations and launches are only recorded here.
    recording: Recording | None = None

    def __post_init__(self) -> None:
        """Skips the chip's checks. They have passed already, and launchers copy runtimes."""

    @property
    def group(self) -> int:
        """Neighbouring tokens handled together: one thread's vector load, or else one word of a bitset."""
        return 8 if self.simt else 32

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        """Given to any kernel that declares a constant of the same name."""
        return {
            "TILES": self.block_tiles,
            "ROW_TILES": self.row_tiles,
            "CHUNK": self.summary_chunk,
            "GROUP": self.group,
            "SIMT": self.simt,
            "CAPPED": self.capped,
            "UNSIGNED": self.umulhi,
            "JOIN": self.join,
            "DIV_RN": self.div_rn,
        }

    def launch(self, kernel: Kernel, jobs: int, /, *groups: Any, warps: int = 1, **named: Any) -> None:
        """Arguments are passed by name, either as keywords or in groups, which are named tuples or mappings."""
        constants = {}
        for name in kernel.constants:
            if name not in named and name not in self.constants:
                raise TypeError(f"{kernel.name} needs the constant {name!r}")
            constants[name] = named.pop(name) if name in named else self.constants[name]
        args = kernel.arrange(jobs, (*groups, named))
        if jobs == 0:
            return
        function = kernel.vectorized if self.vectorize and kernel.is_aligned(args) else kernel.general
        options = self.options_for(kernel, warps)
        programs = min(jobs, self.max_programs)
        if self.recording is None:
            # Only uncached calls launch here. The others launch in `CachedLaunch.run`.
            function[(programs,)](*args, **constants, **options)
        else:
            self.recording.launch(function, programs, args, constants, options)

    def options_for(self, kernel: Kernel, warps: int) -> Mapping[str, Any]:
        return {"num_warps": warps, **self.options} if self.has_warps else self.options

    def launch_rows(self, kernel: Kernel, rows: int, /, *groups: Any, **named: Any) -> None:
        """One job per row."""
        self.launch(kernel, rows, *groups, warps=self.row_warps, **named)

    def launch_blocks(self, kernel: Kernel, rows: int, vocab: int, /, *groups: Any, **named: Any) -> None:
        """One job per block of each row."""
        blocks = -(-vocab // (self.block_tiles * TILE))
        self.launch(kernel, rows * blocks, *groups, warps=self.block_warps, **named)

    def roomy(self) -> "Runtime":
        """The runtime for a kernel that needs many registers."""
        return dataclasses.replace(self, options={**self.options, **self.roomy_options})

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        if self.recording is not None:
            return self.recording.empty(dtype, shape)  # type: ignore[return-value]
        return torch.empty(shape, dtype=dtype, device=self.device)

    def implementations(self) -> dict[str, Callable[..., Any]]:
        """Every op of the shared kernels, bound to this runtime."""
        return {name: self.bind(function) for name, function in functions_in(_SHARED_KERNELS).items()}

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Turns a launcher into an op's implementation."""
        compiled.fix_cache_keys(v for _, each in sorted(_kernels.items()) for v in (each.general, each.vectorized))
        launcher = _Launcher(self, function)

        def bound(*args: Any, **kwargs: Any) -> Any:
            with self.guard():
                return function(self, *args, **kwargs)

        bound.__signature__ = launcher.signature  # type: ignore[attr-defined]
        return Preparable(bound, launcher.prepare, launcher.compilations, ALIGNMENT if self.vectorize else 1, FUSES)


class _Launcher:
    """Runs a launcher's Python once for each call signature and alignment. Later calls use a cached launch."""

    def __init__(self, runtime: Runtime, function: Callable[..., Any]) -> None:
        self._runtime, self._function = runtime, function
        self._is_interpreted = interpreting()
        self.signature = inspect.signature(functools.partial(function, runtime))

    def prepare(self, given: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Any]:
        """Return the function that a plan calls.

        Its first call records the launcher on placeholders. Every call then launches through `CachedLaunch.run`, or
        runs the launcher itself if that cannot be cached.
        """
        runtime, function, guard, is_watched = self._runtime, self._function, self._runtime.guard, compiled.is_watched
        cached: list[CachedLaunch] = []
        is_cacheable = not self._is_interpreted

        def launch(given: Mapping[str, Any]) -> Any:
            nonlocal is_cacheable
            if is_cacheable and not is_watched():
                for each in cached:
                    if (result := each.run(given)) is not MISS:
                        return result
                if (new := self._cached_launch(given)) is not None:
                    cached.append(new)
                    return new.run(given)
                is_cacheable = False
            return function(runtime, **given)

        def guarded_launch(given: Mapping[str, Any]) -> Any:
            with guard():
                return launch(given)

        # Even a `with` that does nothing would show in a step's host time.
        return launch if guard is contextlib.nullcontext else guarded_launch

    def compilations(self, given: Mapping[str, Any]) -> dict[Hashable, Callable[[], object]]:
        if self._is_interpreted or compiled.is_watched() or not compiled.COMPILES_IN_THREADS:
            return {}
        recording = Recording()
        with contextlib.suppress(NotCacheable):  # Any later launches compile when they are first made.
            self._record(recording, given)
        return {
            compiled.variant_key(launch, driver.active): functools.partial(self._compile, launch)
            for launch in recording.launches
        }

    def _compile(self, launch: Launch) -> None:
        with self._runtime.guard():
            compiled.compile_launch(launch, driver.active, driver.active.get_current_device())

    def _record(self, recording: Recording, given: Mapping[str, Any]) -> Any:
        runtime = copy_with(self._runtime, {"recording": recording, "constants": self._runtime.constants})
        try:
            return self._function(runtime, **recording.placeholders(given))
        except Exception as error:  # If the placeholders are not the cause, the run on real tensors raises it again.
            raise NotCacheable("the launcher needs real tensors") from error

    def _cached_launch(self, given: Mapping[str, Any]) -> CachedLaunch | None:
        if not compiled.takes_addresses(driver.active):
            return None
        recording = Recording()
        try:
            return CachedLaunch(recording, self._record(recording, given), self._runtime.device)
        except NotCacheable:
            return None


def tile_count(vocab: int) -> int:
    return -(-vocab // TILE)


def aligned(*values: Tensor | int) -> bool:
    """Whether these addresses and integers allow vector loads."""
    for value in values:  # noqa: SIM110  A generator would take twice as long.
        if (value if isinstance(value, int) else value.data_ptr()) % ALIGNMENT:
            return False
    return True


def matrix(tensor: Tensor) -> Matrix:
    """A two-dimensional tensor as kernel arguments: pointer, row stride and width."""
    return Matrix(tensor, tensor.stride(0), tensor.shape[1])


def optional_matrix(tensor: Tensor | None, dummy: Tensor) -> Matrix:
    """As `matrix`, with a width of 0 when there is none. The dummy is never read."""
    return Matrix(dummy, 0, 0) if tensor is None else matrix(tensor)


def as_words(tensor: Tensor) -> Tensor:
    """An int32 or int64 tensor as int32 words."""
    if tensor.dtype is torch.int32:
        return tensor
    if tensor.stride(-1) != 1:  # Possible when the last dimension has one entry or none.
        tensor = tensor.as_strided(tensor.shape, (*tensor.stride()[:-1], 1))
    return tensor.view(torch.int32)


def index(tensor: Tensor) -> Index:
    """An index for `read_index`: its int32 words, and how many make one entry. One variant serves both dtypes."""
    return Index(as_words(tensor), tensor.element_size() // 4)


def optional_index(tensor: Tensor | None, dummy: Tensor) -> Index:
    """As `index`, with 0 words per entry when there is none. The int32 dummy is never read."""
    return Index(dummy, 0) if tensor is None else index(tensor)


def index_matrix(tensor: Tensor) -> IndexMatrix:
    """As `index`, followed by the row stride and the width, both in entries."""
    return IndexMatrix(*index(tensor), tensor.stride(0), tensor.shape[1])
