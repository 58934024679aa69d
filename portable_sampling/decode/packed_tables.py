"""Slot tables that share two buffers, so that one upload and two copies fill a slot."""

from array import array
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..stages.base import Table

_ALIGNMENT = 16  # Every table starts at a multiple of this many words.


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class PackedTables:
    """All the tables of single numbers share one buffer, and all the tables of lists share another.

    Every entry is a 32-bit word. A slot's words, in the order of `encode`, are its numbers and then its lists.
    """

    def __init__(self, tables: Mapping[str, Table], num_slots: int, device: torch.device) -> None:
        numbers = [name for name, table in tables.items() if table.width is None]
        widths = {name: table.width for name, table in tables.items() if table.width is not None}
        *starts, total = accumulate(map(_aligned, widths.values()), initial=0)
        # Each table of numbers is followed by at least one spare word, which stays 0.
        self._numbers = torch.zeros((len(numbers), _aligned(num_slots + 1)), dtype=torch.int32, device=device)
        self._lists = torch.zeros((num_slots, total), dtype=torch.int32, device=device)
        self._declared, self._num_slots = tables, num_slots
        #: Where each table's entry starts among a slot's words, and how many words a slot has.
        self.offsets = {name: index for index, name in enumerate(numbers)}
        self.size = len(numbers) + total
        words = {name: self._numbers[index, :num_slots] for name, index in self.offsets.items()}
        for (name, width), start in zip(widths.items(), starts, strict=True):
            words[name] = self._lists[:, start : start + width]
            self.offsets[name] = len(numbers) + start
        self._padding = array("i", [-1]) * self.size
        for name, width in widths.items():
            if tables[name].dtype.is_floating_point:  # The bits of -1 would be NaN.
                self._padding[self.offsets[name] : self.offsets[name] + width] = array("i", [0]) * width
        self.tensors = {name: table.view(tables[name].dtype) for name, table in words.items()}

    def with_spare_entry(self, name: str) -> Tensor:
        """A table of numbers with one more entry, so that the index -1 reads 0."""
        return self._numbers[self.offsets[name], : self._num_slots + 1].view(self._declared[name].dtype)

    def encode(self, entries: Mapping[str, Any]) -> "array[int]":
        """A slot's words for these entries. Lists of ids are padded with -1, and entries with no table are ignored."""
        words = self._padding[:]
        for name, offset in self.offsets.items():
            packed = as_words(entries[name], self._declared[name].dtype)
            words[offset : offset + len(packed)] = packed
        return words

    def parts(self, slot: int) -> tuple[Tensor, Tensor]:
        """Views of a slot's numbers and of its lists."""
        return self._numbers[:, slot], self._lists[slot]

    def write(self, slot: int, words: Tensor) -> None:
        count = self._numbers.shape[0]
        self._numbers[:, slot] = words[:count]
        if self.size > count:
            self._lists[slot] = words[count:]

    def fill(self, words: Tensor) -> None:
        """Give every slot the same words."""
        count = self._numbers.shape[0]
        self._numbers[:, : self._num_slots], self._lists[:] = words[:count, None], words[count:]


def as_words(entry: Any, dtype: torch.dtype) -> "array[int]":
    """A number or a list of numbers, as the bits of float32 or int32 values."""
    numbers = [entry] if isinstance(entry, int | float) else entry
    return array("i", array("f" if dtype.is_floating_point else "i", numbers).tobytes())
