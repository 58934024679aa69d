"""Launching: a vendor's plan, and kernels that compile into at most two variants per dtype."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.language import constexpr

from portable_sampling.ops.stream import TILE
from portable_sampling.registry.tuning import Tuning

from ...collect import functions_in

_SHARED_KERNELS = __name__.rsplit(".", 2)[0]
_ALIGNMENT = 16  # What Triton specializes on: bytes for a pointer, and the value for an integer.


class Kernel:
    """A kernel whose first argument is its number of jobs, which its programs share out in a loop.

    Triton recompiles whenever an integer or an address gains or loses a factor of 16, or an integer becomes 1. Here
    that is off, except for the `aligned` arguments and only when all of them qualify, which allows vector loads.
    """

    def __init__(self, function: Callable[..., None], aligned: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters
        self.constants = [name for name, parameter in parameters.items() if parameter.annotation is constexpr]
        names = [name for name in parameters if name not in self.constants]
        self.general = triton.jit(function, do_not_specialize=names)
        self.vectorized = triton.jit(function, do_not_specialize=[name for name in names if name not in aligned])
        self._aligned = [names.index(name) - 1 for name in aligned]

    def is_aligned(self, args: tuple[Any, ...]) -> bool:
        for position in self._aligned:
            value = args[position]
            if (value if isinstance(value, int) else value.data_ptr()) % _ALIGNMENT:
                return False
        return bool(self._aligned)


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, aligned)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How one device runs the shared kernels."""

    device: torch.device
    #: The second step, after the summary. `direct.draw` and `direct.cut` work everywhere.
    draw: Callable[..., tuple[Tensor, Tensor]]
    cut: Callable[..., tuple[Tensor, Tensor]]

    #: A pass over the whole vocabulary: tiles per job, and warps per program.
    block_tiles: int = 32
    block_warps: int = 4
    #: A kernel with one job per row: tiles opened at once, summary entries read at once, and warps per program.
    row_tiles: int = 32
    summary_chunk: int = 2048
    row_warps: int = 8
    #: Neighbouring tokens handled together: 8 for one vector load, or 32 for contiguous copies of whole blocks.
    group: int = 8
    #: The same for `direct.cut`'s search, which reads no bitsets. At most what one thread holds, if there are threads.
    search_group: int = 8
    max_programs: int = 2**31 - 1

    unsigned_multiply: bool = True
    atomic_or: bool = True
    has_warps: bool = True
    vectorize: bool = True
    #: Entered around each op, as to make the device current.
    guard: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    #: Penalties must round after every operation.
    options: Mapping[str, Any] = dataclasses.field(default_factory=lambda: {"enable_fp_fusion": False})

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        """Given to any kernel that declares a constant of the same name."""
        return {
            "TILES": self.block_tiles,
            "ROW_TILES": self.row_tiles,
            "CHUNK": self.summary_chunk,
            "GROUP": self.group,
            "UNSIGNED": self.unsigned_multiply,
        }

    def launch(self, kernel: Kernel, jobs: int, *args: Any, warps: int = 1, **constants: Any) -> None:
        if jobs == 0:
            return
        for name in kernel.constants:
            if name not in constants:
                constants[name] = self.constants[name]
        variant = kernel.vectorized if self.vectorize and kernel.is_aligned(args) else kernel.general
        if self.has_warps:
            constants["num_warps"] = warps
        variant[(min(jobs, self.max_programs),)](jobs, *args, **constants, **self.options)

    def launch_rows(self, kernel: Kernel, rows: int, *args: Any, **constants: Any) -> None:
        """One job per row."""
        self.launch(kernel, rows, *args, warps=self.row_warps, **constants)

    def launch_blocks(self, kernel: Kernel, rows: int, vocab: int, *args: Any, **constants: Any) -> None:
        """One job per block of each row."""
        blocks = -(-vocab // (self.block_tiles * TILE))
        self.launch(kernel, rows * blocks, *args, warps=self.block_warps, **constants)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def implementations(self) -> dict[str, Callable[..., Any]]:
        """Every op of the shared kernels, bound to this plan."""
        return {name: self.bind(function) for name, function in functions_in(_SHARED_KERNELS).items()}

    def tuning(self, backend: str, architecture: str, choices: Mapping[str, Sequence[int]]) -> Tuning:
        """What `portable-sampling tune` may vary, with this plan's fields as the defaults."""
        return Tuning(
            backend=backend,
            architecture=architecture,
            defaults={name: getattr(self, name) for name in choices},
            choices=choices,
            implementations=lambda shape: dataclasses.replace(self, **dict[str, Any](shape)).implementations(),
        )

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def bound(*args: Any, **kwargs: Any) -> Any:
            with self.guard():
                return function(self, *args, **kwargs)

        bound.__signature__ = inspect.signature(functools.partial(function, self))  # type: ignore[attr-defined]
        return bound


def tile_count(vocab: int) -> int:
    return -(-vocab // TILE)


def matrix(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A two-dimensional tensor as kernel arguments: pointer, row stride and width."""
    return tensor, tensor.stride(0), tensor.shape[1]


def as_words(tensor: Tensor) -> Tensor:
    """An int32 or int64 tensor as int32 words."""
    if tensor.dtype is torch.int32:
        return tensor
    if tensor.stride(-1) != 1:  # Possible when the last dimension has one entry or none.
        tensor = tensor.as_strided(tensor.shape, (*tensor.stride()[:-1], 1))
    return tensor.view(torch.int32)


def index(tensor: Tensor) -> tuple[Tensor, int]:
    """An index vector for `read_index`: int32 words, and how many make one entry. So its dtype selects no variant."""
    return as_words(tensor), tensor.element_size() // 4


def optional_index(tensor: Tensor | None, dummy: Tensor) -> tuple[Tensor, int]:
    """As `index`, with 0 words per entry when there is none. The int32 dummy is never read."""
    return (dummy, 0) if tensor is None else index(tensor)


def index_matrix(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """As `index`, followed by the row stride and the width, both in entries."""
    return *index(tensor), tensor.stride(0), tensor.shape[1]
