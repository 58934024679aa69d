"""Putting arguments on the device between guard bands, and checking the bands afterwards."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from portable_sampling import SlotState
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.nested import map_tensors, named_tensors
from portable_sampling.ops.tensors import MAX_STRIDE

from ..inputs.exact import bits
from .outcomes import Failure, Skip

# A stray read shows too: 99 beats every logit, and 1 is a valid slot, id and count.
_FLOAT_GUARD, _INT_GUARD = 99.0, 1
_BAND = 64  # Elements. A multiple of this keeps the allocator's alignment.


@dataclass(frozen=True)
class Placement:
    """How the tensors of a call lie in memory."""

    #: Unused elements after each row.
    padding: int = 0
    #: Elements by which each tensor misses the allocator's alignment.
    offset: int = 0
    #: An argument whose last row starts more than 2^31 elements after its first. With an `offset`, its rows
    #: have the largest stride that the ops allow.
    far: str | None = None


DENSE = Placement()


def map_named(arguments: Arguments, change: Callable[[str, Tensor], Any]) -> Arguments:
    """Change each tensor, given its path, such as `logits` or `state.seeds`."""
    paths = (path for name, value in arguments.items() for path, _ in named_tensors(value, name))
    changed: Arguments = map_tensors(arguments, lambda tensor: change(next(paths), tensor))
    return changed


class Guarded:
    """A copy of a CPU tensor on the device, as a view of a buffer that is otherwise full of guard values."""

    def __init__(self, name: str, source: Tensor, device: torch.device, placement: Placement) -> None:
        self.name, shape = name, source.shape
        if source.dim() > 1 and source.stride(0) == 0:  # One row repeated stays one row.
            source = source[:1]
        self.source = source
        self._guard = _FLOAT_GUARD if source.is_floating_point() else _INT_GUARD
        strides = [1]
        for size in reversed(source.shape[1:]):
            strides.insert(0, max(strides[0] * size, 1) + placement.padding)
        self._row = row = strides[0]
        # Each band is wider than a row, so that the rows of slots -1 and R fall inside it.
        self._start = band = (row // _BAND + 1) * _BAND + placement.offset
        self._far = name == placement.far
        if self._far:
            strides[0] = MAX_STRIDE if placement.offset else (2**31 // (len(source) - 1) // _BAND + 1) * _BAND
            buffer = reserve((len(source) - 1) * strides[0] + row + 2 * band, source.dtype, device)
            self._window = buffer.as_strided((len(source), row + 2 * band), (strides[0], 1))
        else:
            self._window = buffer = torch.empty(len(source) * row + 2 * band, dtype=source.dtype, device=device)
        self._inner = (row + 2 * band, *strides[1:]) if self._far else tuple(strides)
        image = torch.full(self._window.shape, self._guard, dtype=source.dtype)
        self._content(image).copy_(source)
        self._window.copy_(image)
        self.tensor = buffer.as_strided(source.shape, strides, band).expand(shape)

    def refill(self, source: Tensor) -> None:
        """Other values at the same address. As with a kernel's writes, the tensor's version counter does not change."""
        self.tensor.data.copy_(source)
        self.source = source

    def _content(self, image: Tensor) -> Tensor:
        return image.as_strided(self.source.shape, self._inner, self._start)

    def read(self, may_change: bool) -> Tensor:
        """The tensor's values now. Fails if a guard has changed, or an input that the op must leave alone."""
        image = self._window.to("cpu", copy=True).contiguous()
        values = self._content(image).clone(memory_format=torch.contiguous_format)
        self._content(image).fill_(self._guard)
        if (stray := image.flatten() != self._guard).any():
            at = int(stray.nonzero()[0])
            value = image.flatten()[at].item()
            problem = f"stray write {self._locate(at)}: the guard value {self._guard} became {value}"
            raise Failure(problem).about(self.name, (at - self._start) // self._inner[0])
        if not may_change and not torch.equal(bits(values), bits(self.source)):
            index = tuple((bits(values) != bits(self.source)).nonzero()[0].tolist())
            change = f"{self.source[index].item()} to {values[index].item()}"
            problem = f"{self.name} is only an input, but {self.name}{list(index)} changed from {change}"
            raise Failure(problem).about(self.name, *index)
        return values.expand(self.tensor.shape)

    def _locate(self, at: int) -> str:
        row, column = divmod(at - self._start, self._inner[0])
        if row < 0:
            return f"before the start of {self.name}, at offset {at - self._start}"
        if row >= len(self.source):
            return f"past the end of {self.name}, at offset {at - self._start} (row {row}, column {column})"
        return f"in the padding of {self.name}, in row {row} at column {column}"


def reserve(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory that is mostly never touched, so that a CPU only lends the addresses."""
    try:
        return torch.empty(count, dtype=dtype, device=device)
    except RuntimeError:
        raise Skip(f"it needs {count * dtype.itemsize / 2**30:.0f} GiB of addresses, which {device} refused") from None


class Memory:
    """The device tensors of earlier calls, which later calls reuse as an engine's steps do."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[object, ...], Guarded] = {}
        self._states: dict[str, SlotState] = {}

    def guarded(self, name: str, source: Tensor, device: torch.device, placement: Placement) -> Guarded:
        key = name, source.shape, source.dtype, placement
        if key in self._tensors and 0 not in source.stride():
            self._tensors[key].refill(source)
            return self._tensors[key]
        guarded = Guarded(name, source, device, placement)
        if 0 not in source.stride():  # One repeated row cannot be refilled.
            self._tensors[key] = guarded
        return guarded

    def state(self, state: SlotState) -> SlotState:
        """The earlier state that has the same tensors and plain values, if there is one."""
        return self._states.setdefault(repr(map_tensors(vars(state), id)), state)  # type: ignore[arg-type]


class Placed:
    """All the arguments of one call, on the device."""

    def __init__(
        self, arguments: Arguments, device: torch.device, placement: Placement = DENSE, memory: Memory | None = None
    ) -> None:
        #: The CPU tensors whose values the arguments were given.
        self.sources = arguments
        self._guarded: dict[str, Guarded] = {}
        guarded = Guarded if memory is None else memory.guarded

        def place(name: str, tensor: Tensor) -> Tensor:
            self._guarded[name] = guarded(name, tensor, device, placement)
            return self._guarded[name].tensor

        self.arguments = map_named(arguments, place)
        if memory is not None and "state" in arguments:
            self.arguments["state"] = memory.state(self.arguments["state"])

    def refill(self, arguments: Arguments) -> None:
        """Other values at the same addresses."""
        for name, value in arguments.items():
            for path, tensor in named_tensors(value, name):
                self._guarded[path].refill(tensor)
        self.sources = arguments

    def read(self, writes: tuple[str, ...]) -> Arguments:
        """The arguments as they are now, on the CPU. Only those in `writes` may have changed."""
        return map_named(self.sources, lambda name, _: self._guarded[name].read(name.partition(".")[0] in writes))
