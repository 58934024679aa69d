"""Records what an op's launcher allocates and launches, by running it on placeholders in place of tensors.

A launcher is the Python function of an op that allocates its results and launches its kernels.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from portable_sampling import SlotState

#: Triton compiles vector loads for addresses and integers that are multiples of this.
ALIGNMENT = 16

Record = TypeVar("Record")


class NotCacheable(Exception):
    """The launcher does more than allocate and launch, so it must run for every call."""


def _torch_view(name: str) -> Callable[..., "Placeholder"]:
    """Returns a method that lets torch work out the layout of a view, on a tensor that has no memory."""

    def method(self: "Placeholder", *args: Any, **kwargs: Any) -> "Placeholder":
        whole = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        view = getattr(whole, name)(*args, **kwargs)
        if view is not whole and view._base is not whole:
            raise NotCacheable(f"{name} makes a copy")
        return self._view(self.dtype, view.shape, view.stride(), view.storage_offset() * self.dtype.itemsize)

    return method


class Placeholder:
    """Stands in for a tensor. It has the tensor's layout and can make views, but it has no values."""

    __slots__ = ("_alignments", "_remainder", "dtype", "offset", "shape", "source", "strides")

    def __init__(
        self,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int],
        source: int,
        offset: int,
        remainder: int,
        alignments: dict[int, int],
    ) -> None:
        self.dtype, self.shape, self.strides = dtype, shape, strides
        #: The number of the argument or allocation that it is a view of, and how many bytes into that it starts.
        self.source, self.offset = source, offset
        self._remainder, self._alignments = remainder, alignments

    def data_ptr(self) -> int:
        """Returns an address with the tensor's alignment. The recording then holds only for that alignment."""
        self._alignments[self.source] = self._remainder
        return self._remainder + self.offset

    def ptr_range(self) -> int:
        """Returns how many bytes it spans. AMD's Triton asks for this, and uses 32-bit offsets where they suffice."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise NotCacheable("the launcher reads a tensor's value")

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> "Placeholder":
        return self._view(self.dtype, shape, strides)

    def view(self, *shape_or_dtype: Any) -> "Placeholder":
        if not isinstance(dtype := shape_or_dtype[0], torch.dtype):
            return self._reshaped(*shape_or_dtype)
        old, new = self.dtype.itemsize, dtype.itemsize
        shape = *self.shape[:-1], self.shape[-1] * old // new
        strides = *[stride * old // new for stride in self.strides[:-1]], self.strides[-1]
        return self._view(dtype, shape, strides)

    _reshaped = _torch_view("view")
    __getitem__ = _torch_view("__getitem__")
    expand = _torch_view("expand")
    flatten = _torch_view("flatten")
    narrow = _torch_view("narrow")
    select = _torch_view("select")
    squeeze = _torch_view("squeeze")
    unsqueeze = _torch_view("unsqueeze")

    def _view(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "Placeholder":
        return Placeholder(dtype, shape, strides, self.source, self.offset + skip, self._remainder, self._alignments)


@dataclasses.dataclass(frozen=True, eq=False)
class ArgumentTypes:
    """The places of a launch's pointers and integers. There is one instance for each sequence of types."""

    pointers: Sequence[int]
    integers: Sequence[int]


@functools.cache
def _argument_types(*types: type) -> ArgumentTypes:
    if unknown := set(types) - {Placeholder, int, float, bool}:
        raise NotCacheable(f"a kernel gets a {unknown.pop().__name__} that is not an argument or from runtime.empty")
    return ArgumentTypes(
        pointers=[place for place, each in enumerate(types) if each is Placeholder],
        integers=[place for place, each in enumerate(types) if each is int],
    )


class Launch(NamedTuple):
    """A `triton.jit` function, and everything that it would be launched with."""

    function: Any
    programs: int
    args: Sequence[Any]
    types: ArgumentTypes
    constants: Mapping[str, Any]
    options: Mapping[str, Any]


class Recording:
    """What one run of a launcher did. Each tensor that it was given or that it allocated is a numbered source.

    Two arguments are different sources even if they share memory in the recorded call.
    """

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.allocations: list[Placeholder] = []
        #: For each source that is an argument: the argument's name.
        self.arguments: dict[int, str] = {}
        #: For each source inside a `SlotState`: the argument's name, and a function that gets the tensor from it.
        self.tables: dict[int, tuple[str, Callable[[SlotState], Tensor]]] = {}
        #: For each given source whose alignment the launcher asked for: its address modulo ALIGNMENT.
        self.alignments: dict[int, int] = {}
        self.num_sources = 0

    def placeholders(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a call's arguments with a placeholder for every tensor."""
        replaced = dict(given)
        for name, value in given.items():
            if value is None:
                continue
            if isinstance(value, Tensor):
                self.arguments[self.num_sources] = name
                replaced[name] = self._like(value)
            elif isinstance(value, SlotState):
                replaced[name] = self._state(name, value)
        return replaced

    def empty(self, dtype: torch.dtype, shape: Sequence[int]) -> Placeholder:
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= size or 1
        # An allocation is always aligned, so nothing needs to note that the launcher asked.
        placeholder = Placeholder(dtype, shape, tuple(strides[::-1]), self.num_sources, 0, 0, {})
        self.allocations.append(placeholder)
        self.num_sources += 1
        return placeholder

    def launch(
        self,
        function: Any,
        programs: int,
        args: Sequence[Any],
        constants: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        self.launches.append(Launch(function, programs, args, _argument_types(*map(type, args)), constants, options))

    def _state(self, name: str, state: SlotState) -> SlotState:
        fields: dict[str, Any] = {}
        for field, tensor in state.tensors().items():
            self.tables[self.num_sources] = name, operator.attrgetter(field)
            fields[field] = self._like(tensor)
        for stage, tables in (state.stages or {}).items():
            own = fields.setdefault("stages", {})[stage] = dict(tables)
            for key, table in tables.items():
                if isinstance(table, Tensor):
                    self.tables[self.num_sources] = name, functools.partial(_stage_table, stage, key)
                    own[key] = self._like(table)
        return copy_with(state, fields)

    def _like(self, tensor: Tensor) -> Placeholder:
        source, remainder = self.num_sources, tensor.data_ptr() % ALIGNMENT
        self.num_sources += 1
        return Placeholder(tensor.dtype, tensor.shape, tensor.stride(), source, 0, remainder, self.alignments)


def _stage_table(stage: str, name: str, state: Any) -> Any:
    return state.stages[stage][name]


def copy_with(record: Record, changes: Mapping[str, Any]) -> Record:
    """Like `dataclasses.replace`, but it skips the record's checks, which are slow and would refuse a placeholder."""
    copy = object.__new__(type(record))
    object.__setattr__(copy, "__dict__", {**vars(record), **changes})
    return copy
