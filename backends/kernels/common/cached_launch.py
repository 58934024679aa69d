"""Repeats a recorded call on other tensors: it reads their addresses, allocates the results, and launches.

Nothing on the device is kept between calls. Scratch memory is one block from torch's allocator, which knows about
streams and graphs, and the stream is looked up at every call. So a cached launch is as safe as the launcher itself.
"""

import dataclasses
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
    address of each of the recording's sources. The scratch block's address follows, and then each launch's arguments.
    """

    def __init__(self, recording: Recording, result: Any, device: torch.device) -> None:
        self._device, self._driver = device, driver.active
        self._device_index = self._driver.get_current_device()
        self._address_type = compiled.address_type(self._driver)
        self._null = self._address_type(0)
        self._values: list[Any] = [self._null] * (recording.num_sources + 1)
        #: Each entry is a place in the list, the place of another address, and the distance between the two.
        self._offsets: list[tuple[int, int, int]] = []
        self._alignments = list(recording.alignments.items())

        outputs, self._pack = _unpack(result)
        self._allocations = [(each.source, each.shape, each.strides, each.dtype) for each in outputs]
        self._lay_out_scratch(recording, outputs)

        used = set(recording.alignments)
        self._launches = []
        for launch in recording.launches:
            run, before, after = compiled.entry_point(launch, self._driver, self._device_index)
            places = self._add_arguments(launch, before, after, used)
            self._launches.append((run, launch.programs, operator.itemgetter(*places)))
        self._arguments = [pair for pair in recording.arguments.items() if pair[0] in used]
        self._tables = [(source, *table) for source, table in recording.tables.items() if source in used]
        #: The places of the addresses, if the driver's launcher cannot take them as plain integers.
        self._converted: Sequence[int] = ()
        if self._address_type is not int:
            self._converted = [*used, *(place for place, _, _ in self._offsets)]

    def _lay_out_scratch(self, recording: Recording, outputs: Sequence[Placeholder]) -> None:
        """Puts every allocation that is not a result into one block. An empty one keeps the null address."""
        scratch = [each for each in recording.allocations if each not in outputs]
        if len(scratch) + len(outputs) != len(recording.allocations):
            raise NotCacheable("each result must be a different tensor from runtime.empty")
        block, size = recording.num_sources, 0
        for each in scratch:
            if num_bytes := each.numel() * each.element_size():
                self._offsets.append((each.source, block, size))
                size += -(-num_bytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        if size:
            self._allocations.append((block, (size,), (1,), torch.uint8))

    def _add_arguments(self, launch: Launch, before: Sequence[Any], after: Iterable[Any], used: set[int]) -> list[int]:
        """Adds a launch's arguments to the values and their sources to `used`. Returns the place of each argument."""
        values, start, skipped = self._values, len(self._values), len(before)
        values += *before, *launch.args, *after
        places = list(range(start, len(values)))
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
        for place, shape, strides, dtype in self._allocations:
            made.append(tensor := torch.empty_strided(shape, strides, dtype=dtype, device=self._device))
            values[place] = tensor.data_ptr()
        for place, start, offset in self._offsets:
            values[place] = values[start] + offset
        for place in self._converted:
            values[place] = self._address_type(values[place])
        stream = self._driver.get_current_stream(self._device_index)
        for run, programs, pick in self._launches:
            run(programs, 1, 1, stream, *pick(values))
        return self._pack(made)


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
