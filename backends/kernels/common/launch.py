"""Launching: a vendor's runtime, and kernels that compile into at most two variants per dtype."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.language import constexpr

from portable_sampling.ops.stream import TILE
from portable_sampling.registry.prepared import Preparable

from ...chip import Chip
from ...collect import functions_in
from ...triton_builds import interpreting
from . import compiled
from .cached_launch import ALIGNMENT, MISS, CachedLaunch
from .recording import Launch, Recording, Unrepeatable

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


class Kernel:
    """A kernel whose first argument is its number of jobs, which its programs share out in a loop.

    Triton recompiles whenever an integer or an address gains or loses a factor of 16, or an integer becomes 1. Here
    that is off, except for the `aligned` arguments and only when all of them qualify, which allows vector loads.
    """

    def __init__(self, function: Callable[..., None], aligned: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters
        self.name = function.__name__
        self.constants = [name for name, parameter in parameters.items() if parameter.annotation is constexpr]
        names = [name for name in parameters if name not in self.constants]
        self.general = triton.jit(function, do_not_specialize=names)
        self.vectorized = triton.jit(function, do_not_specialize=[name for name in names if name not in aligned])
        self._names = names[1:]
        self._places = {name: place for place, name in enumerate(self._names)}
        self._aligned = [self._places[name] for name in aligned]
        _kernels[function.__module__, self.name] = self

    def is_aligned(self, args: Sequence[Any]) -> bool:
        return bool(self._aligned) and aligned(*(args[place] for place in self._aligned))

    def arrange(self, groups: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """The run-time arguments after the number of jobs, in order. Each must be given exactly once."""
        args: list[Any] = [None] * len(self._names)
        for group in (*groups, named):
            for name, value in (group._asdict() if hasattr(group, "_asdict") else group).items():
                if (first := self._places.get(name)) is None:
                    raise TypeError(f"{self.name} has no argument {name!r}")
                for place, part in enumerate(self._parts(first, value), first):
                    if args[place] is not None:
                        raise TypeError(f"{self.name} got {self._names[place]!r} twice")
                    args[place] = part
        if missing := [name for name, value in zip(self._names, args, strict=True) if value is None]:
            raise TypeError(f"{self.name} needs {', '.join(map(repr, missing))}")
        return args

    def _parts(self, first: int, value: Any) -> tuple[Any, ...]:
        """A `matrix` or an `index` fills its own parameter and the next ones, whose names must say what they get."""
        if not isinstance(value, tuple):
            return (value,)
        names = self._names[first : first + len(value)]
        if not isinstance(value, Matrix | Index | IndexMatrix) or len(names) < len(value):
            raise TypeError(f"{self.name} cannot take a {type(value).__name__} of {len(value)} as {names[0]!r}")
        for field, name in zip(value._fields, names, strict=True):
            if field in ("step", "stride") and not name.endswith(field):
                raise TypeError(f"{self.name} would get the {field} of {names[0]!r} as {name!r}")
        return value


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, aligned)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runtime(Chip):
    """How one device runs the shared kernels: its chip's traits, and what no other package may set."""

    device: torch.device
    #: The second step, after the summary. `direct.draw` and `direct.cut` work everywhere.
    draw: Callable[..., tuple[Tensor, Tensor]]
    cut: Callable[..., tuple[Tensor, Tensor]]
    #: Entered around each op, as to make the device current.
    guard: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    #: Takes the allocations and launches, which then do not run.
    recording: Recording | None = None

    def __post_init__(self) -> None:
        """The chip was checked already, and launchers copy runtimes."""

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
            "UNSIGNED": self.umulhi,
            "JOIN": self.join,
            "DIV_RN": self.div_rn,
        }

    def launch(self, kernel: Kernel, jobs: int, /, *groups: Any, warps: int = 1, **named: Any) -> None:
        """Arguments go by name: as keywords, or in groups, which are named tuples or mappings."""
        if missing := [name for name in kernel.constants if name not in named and name not in self.constants]:
            raise TypeError(f"{kernel.name} needs the constant {missing[0]!r}")
        constants = {name: named.pop(name) if name in named else self.constants[name] for name in kernel.constants}
        args = kernel.arrange(groups, named)
        if jobs == 0:
            return
        variant = kernel.vectorized if self.vectorize and kernel.is_aligned(args) else kernel.general
        options = self.options_for(kernel, warps)
        programs = min(jobs, self.max_programs)
        if self.recording is None:
            variant[(programs,)](jobs, *args, **constants, **options)
        else:
            self.recording.launches.append(Launch(variant, programs, (jobs, *args), constants, options))

    def options_for(self, kernel: Kernel, warps: int) -> Mapping[str, Any]:
        return {"num_warps": warps, **self.options} if self.has_warps else self.options

    def launch_rows(self, kernel: Kernel, rows: int, /, *groups: Any, **named: Any) -> None:
        """One job per row."""
        self.launch(kernel, rows, *groups, warps=self.row_warps, **named)

    def launch_blocks(self, kernel: Kernel, rows: int, vocab: int, /, *groups: Any, **named: Any) -> None:
        """One job per block of each row."""
        blocks = -(-vocab // (self.block_tiles * TILE))
        self.launch(kernel, rows * blocks, *groups, warps=self.block_warps, **named)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        if self.recording is not None:
            return self.recording.empty(shape, dtype, self.device)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def implementations(self) -> dict[str, Callable[..., Any]]:
        """Every op of the shared kernels, bound to this runtime."""
        return {name: self.bind(function) for name, function in functions_in(_SHARED_KERNELS).items()}

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A launcher as an op's implementation."""
        compiled.fix_cache_keys(v for _, each in sorted(_kernels.items()) for v in (each.general, each.vectorized))
        launcher = _Launcher(self, function)

        def bound(*args: Any, **kwargs: Any) -> Any:
            with self.guard():
                return function(self, *args, **kwargs)

        bound.__signature__ = launcher.signature  # type: ignore[attr-defined]
        return Preparable(bound, launcher.prepare, launcher.compilations)


class _Launcher:
    """A launcher's Python runs once for each kind of call and alignment. Later calls replay what it did."""

    def __init__(self, runtime: Runtime, function: Callable[..., Any]) -> None:
        self._runtime, self._function = runtime, function
        self.signature = inspect.signature(functools.partial(function, runtime))

    def prepare(self, **given: Any) -> Callable[..., Any]:
        runtime, function, guard, is_watched = self._runtime, self._function, self._runtime.guard, compiled.is_watched
        replays: list[CachedLaunch] = []
        repeatable = not interpreting()

        def run(*args: Any) -> Any:
            nonlocal repeatable
            with guard():
                if repeatable and not is_watched():
                    for replay in replays:
                        if (result := replay(args)) is not MISS:
                            return result
                    if (new := self._replay(args)) is not None:
                        replays.append(new)
                        return new(args)
                    repeatable = False
                return function(runtime, *args)

        return run

    def compilations(self, **given: Any) -> dict[Hashable, Callable[[], object]]:
        if interpreting() or compiled.is_watched() or not compiled.COMPILES_IN_THREADS:
            return {}
        call, recording = self.signature.bind(**given), Recording()
        call.apply_defaults()
        with contextlib.suppress(Unrepeatable):  # The later launches compile when they are made.
            self._record(recording, call.args)
        return {_variant_of(launch): functools.partial(self._compile, launch) for launch in recording.launches}

    def _compile(self, launch: Launch) -> None:
        with self._runtime.guard():
            compiled.compile_launch(launch)

    def _record(self, recording: Recording, args: Sequence[Any]) -> Any:
        runtime = dataclasses.replace(self._runtime, recording=recording)
        return recording.run(functools.partial(self._function, runtime), args)

    def _replay(self, args: Sequence[Any]) -> CachedLaunch | None:
        if not compiled.can_launch_directly():
            return None
        recording = Recording()
        try:
            return CachedLaunch(recording, self._record(recording, args), self._runtime.device)
        except Unrepeatable:
            return None


def _variant_of(launch: Launch) -> Hashable:
    dtypes = (value.dtype for value in launch.args if isinstance(value, Tensor))
    return id(launch.variant), *dtypes, *launch.constants.items(), *launch.options.items()


def tile_count(vocab: int) -> int:
    return -(-vocab // TILE)


def aligned(*values: Tensor | int) -> bool:
    """Whether these addresses and integers allow vector loads."""
    return not any((value if isinstance(value, int) else value.data_ptr()) % ALIGNMENT for value in values)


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
    """An index vector for `read_index`: int32 words, and how many make one entry. So its dtype selects no variant."""
    return Index(as_words(tensor), tensor.element_size() // 4)


def optional_index(tensor: Tensor | None, dummy: Tensor) -> Index:
    """As `index`, with 0 words per entry when there is none. The int32 dummy is never read."""
    return Index(dummy, 0) if tensor is None else index(tensor)


def index_matrix(tensor: Tensor) -> IndexMatrix:
    """As `index`, followed by the row stride and the width, both in entries."""
    return IndexMatrix(*index(tensor), tensor.stride(0), tensor.shape[1])
