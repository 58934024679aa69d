"""Repeating a recorded call on other tensors: a few allocations, a list of addresses, and the launches.

Nothing on the device is kept between calls. Scratch is one block from torch's allocator, which knows about streams and
graphs, and the stream is looked up at every call. So a replay is as safe as the launcher that it stands for.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from . import compiled
from .recording import Pointer, Recording, Source, Unrepeatable

ALIGNMENT = 16  # What Triton specializes on: bytes for a pointer, and the value for an integer.
_SCRATCH_ALIGNMENT = 512  # As torch aligns a block of its own.

#: In place of a result: the call's tensors are aligned differently, or the driver has changed.
MISS = object()

_SCRATCH = Source(None, None)
_NULL = Pointer(Source(None, "nothing"), 0)


class CachedLaunch:
    """Each launch picks its arguments from one list: the sources' addresses, offsets from them, and constants."""

    def __init__(self, recording: Recording, result: Any, device: torch.device) -> None:
        outputs, self._pack = _unpack(result)
        made = [_allocation(recording, tensor) for tensor in outputs]
        self._layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in outputs]
        scratch, size = _lay_out_scratch(recording, made)
        if size:
            made.append(_SCRATCH)
            self._layouts.append((torch.Size((size,)), (1,), torch.uint8))

        def located(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.numel() == 0:  # It has no address.
                return _NULL
            source, offset = recording.pointer(value)
            return Pointer(_SCRATCH, scratch[source] + offset) if source in scratch else Pointer(source, offset)

        arguments = [[located(value) for value in launch.args] for launch in recording.launches]
        pointers = dict.fromkeys(v for args in arguments for v in args if isinstance(v, Pointer) and v != _NULL)
        given = dict.fromkeys((*(p.source for p in pointers if p.source.argument is not None), *recording.inspected))
        plain, fields = [s for s in given if s.part is None], [s for s in given if s.part is not None]
        self._plain, self._fields = [s.argument for s in plain], [tuple(s) for s in fields]
        places = {Pointer(source, 0): place for place, source in enumerate((*plain, *fields, *made))}
        self._alignments = [(places[Pointer(s, 0)], at % ALIGNMENT) for s, at in recording.inspected.items()]
        self._offsets = [(places[Pointer(p.source, 0)], p.offset) for p in pointers if p.offset]
        places |= {pointer: place for place, pointer in enumerate((p for p in pointers if p.offset), len(places))}

        self._address = compiled.address_type()
        self._constants: list[Any] = []

        def place_of(value: Any) -> int:
            if isinstance(value, Pointer) and value in places:
                return places[value]
            self._constants.append(self._address(0) if isinstance(value, Pointer) else value)
            return len(places) + len(self._constants) - 1

        self._launches = []
        # Triton unloads a kernel that nothing holds, and its cache drops one if two threads compiled it at once.
        self._kernels = []
        for launch, args in zip(recording.launches, arguments, strict=True):
            kernel, before, after = compiled.direct_launch(launch)
            pick = operator.itemgetter(*map(place_of, (*before, *args, *after)))
            self._launches.append((kernel.run, launch.programs, pick))
            self._kernels.append(kernel)
        self._device, self._driver = device, driver.active
        self._index = self._driver.get_current_device()

    def __call__(self, args: Sequence[Any]) -> Any:
        values = [args[position].data_ptr() for position in self._plain]
        if self._fields:
            values += [getattr(args[position], name).data_ptr() for position, name in self._fields]
        for place, remainder in self._alignments:
            if values[place] % ALIGNMENT != remainder:
                return MISS
        if driver.active is not self._driver:
            return MISS
        made = []
        for shape, strides, dtype in self._layouts:
            made.append(tensor := torch.empty_strided(shape, strides, dtype=dtype, device=self._device))
            values.append(tensor.data_ptr())
        for place, offset in self._offsets:
            values.append(values[place] + offset)
        if self._address is not int:
            values = list(map(self._address, values))
        values += self._constants
        stream = self._driver.get_current_stream(self._index)
        for run, programs, pick in self._launches:
            run(programs, 1, 1, stream, *pick(values))
        return self._pack(made)


def _unpack(result: Any) -> tuple[Sequence[Tensor], Callable[[list[Tensor]], Any]]:
    """A result's tensors, and what makes such a result from a list that starts with others."""
    if result is None:
        return (), lambda made: None
    if isinstance(result, Tensor):
        return (result,), operator.itemgetter(0)
    if dataclasses.is_dataclass(result):
        record: Any = type(result)
        tensors = tuple(vars(result).values())
        count = len(tensors)
        return tensors, lambda made: record(*made[:count])
    count = len(result)
    return result, lambda made: tuple(made[:count])


def _allocation(recording: Recording, tensor: Tensor) -> Source:
    for number, allocation in enumerate(recording.allocations):
        if allocation is tensor:
            return Source(None, number)
    raise Unrepeatable("a result is not a tensor from runtime.empty")


def _lay_out_scratch(recording: Recording, outputs: Sequence[Source]) -> tuple[dict[Source, int], int]:
    """Where each other allocation starts in one block, and that block's size."""
    if len(set(outputs)) < len(outputs):
        raise Unrepeatable("it returns a tensor twice")
    starts, size = {}, 0
    for number, allocation in enumerate(recording.allocations):
        if (source := Source(None, number)) not in outputs:
            starts[source] = size
            size += -(-allocation.nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
    return starts, size
