"""Repeats a recorded call on other tensors: it reads their addresses, allocates the results, and launches.

Nothing on the device is kept between calls. Scratch memory is one block from torch's allocator, which knows about
streams and graphs, and the stream is looked up at every call. So a cached launch is as safe as the launcher itself.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from . import compiled
from .recording import ALIGNMENT, Launch, NotCacheable, Placeholder, Recording

#: Returned in place of a result if the call's tensors are aligned differently, or Triton's driver has changed.
MISS = object()

_SCRATCH_ALIGNMENT = 512  # torch aligns its own blocks to this.


class CachedLaunch:
    """The allocations and launches of one op, for one call signature and one alignment of its tensors.

    A call fills in one list of values, and each launch picks its arguments from that list. The list starts with the
    address of each of the recording's sources. The scratch block's address and the stream follow, and then each
    launch's arguments.
    """

    def __init__(self, recording: Recording, result: Any, device: torch.device) -> None:
        self._driver = driver.active
        self._device_index = self._driver.get_current_device()
        self._address_type = compiled.address_type(self._driver)
        self._null = self._address_type(0)
        self._block_place, self._stream_place = recording.num_sources, recording.num_sources + 1
        self._values: list[Any] = [self._null] * (recording.num_sources + 2)
        #: Each entry is a place in the list, the place of another address, and the distance between the two.
        self._offsets: list[tuple[int, int, int]] = []
        self._alignments = list(recording.alignments.items())

        outputs, self._pack = _unpack(result)
        scratch_size = self._lay_out_scratch(recording, outputs)
        self._allocations = [
            (each.source, _allocator(each.dtype, device), each.shape, each.strides) for each in outputs
        ]
        if scratch_size:
            self._allocations.append((self._block_place, _allocator(torch.uint8, device), (scratch_size,), (1,)))

        used = set(recording.alignments)
        self._launches = []
        for launch in recording.launches:
            run, before, after = compiled.entry_point(launch, self._driver, self._device_index)
            places = self._add_arguments(launch, before, after, used)
            self._launches.append((run, operator.itemgetter(*places)))
        self._arguments = [pair for pair in recording.arguments.items() if pair[0] in used]
        self._tables = [(source, *table) for source, table in recording.tables.items() if source in used]
        #: The places of the addresses, if the driver's launcher cannot take them as plain integers.
        self._converted: Sequence[int] = ()
        if self._address_type is not int:
            self._converted = [*used, *(place for place, _, _ in self._offsets)]

    def _lay_out_scratch(self, recording: Recording, outputs: Sequence[Placeholder]) -> int:
        """Puts the allocations that are not results into one block, and returns its size. An empty one stays null."""
        scratch = [each for each in recording.allocations if each not in outputs]
        if len(scratch) + len(outputs) != len(recording.allocations):
            raise NotCacheable("each result must be a different tensor from runtime.empty")
        size = 0
        for each in scratch:
            if num_bytes := each.numel() * each.element_size():
                self._offsets.append((each.source, self._block_place, size))
                size += -(-num_bytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return size

    def _add_arguments(self, launch: Launch, before: Sequence[Any], after: Iterable[Any], used: set[int]) -> list[int]:
        """Adds a launch's arguments to the values and their sources to `used`. Returns the place of each argument."""
        values, start = self._values, len(self._values)
        values += launch.programs, 1, 1, *before, *launch.args, *after
        places = list(range(start, len(values)))
        places.insert(3, self._stream_place)  # It comes after the grid.
        skipped = 4 + len(before)
        for position in launch.types.pointers:
            pointer, place = launch.args[position], places[skipped + position]
            values[place] = self._null
            used.add(pointer.source)
            if pointer.offset == 0:
                places[skipped + position] = pointer.source
            elif pointer.numel():
                self._offsets.append((place, pointer.source, pointer.offset))
        return places

    def run(self, given: Mapping[str, Any]) -> Any:
        values = self._values.copy()
        for place, name in self._arguments:
            values[place] = given[name].data_ptr()
        for place, name, get in self._tables:
            values[place] = get(given[name]).data_ptr()
        for place, remainder in self._alignments:
            if values[place] % ALIGNMENT != remainder:
                return MISS
        if driver.active is not self._driver:
            return MISS
        made = []
        for place, allocate, shape, strides in self._allocations:
            made.append(tensor := allocate(shape, strides))
            values[place] = tensor.data_ptr()
        for place, start, offset in self._offsets:
            values[place] = values[start] + offset
        for place in self._converted:
            values[place] = self._address_type(values[place])
        values[self._stream_place] = self._driver.get_current_stream(self._device_index)
        for run, pick in self._launches:
            run(*pick(values))  # This launches a kernel. `run` is Triton's launcher, from `compiled.entry_point`.
        return self._pack(made)


@functools.cache
def _allocator(dtype: torch.dtype, device: torch.device) -> Callable[[Sequence[int], Sequence[int]], Tensor]:
    """Returns a function of a shape and strides. It is quicker than `torch.empty_strided`, which parses keywords."""
    return torch.empty(0, dtype=dtype, device=device).new_empty_strided


def _unpack(result: Any) -> tuple[Sequence[Placeholder], Callable[[list[Tensor]], Any]]:
    """Returns a result's placeholders, and a function that builds such a result from the first tensors of a list."""
    if result is None:
        return (), lambda made: None
    if isinstance(result, Placeholder):
        return (result,), operator.itemgetter(0)
    if dataclasses.is_dataclass(result):
        record: Any = type(result)
        count = len(outputs := tuple(vars(result).values()))
        return outputs, lambda made: record(*made[:count])
    count = len(result)
    return result, lambda made: tuple(made[:count])
