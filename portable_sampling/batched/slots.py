"""Reading the slot tables for each row. A slot may hold any value, so it is clamped before it becomes an address."""

import torch
from torch import Tensor

from ..ops.rows import GREEDY_BELOW, MAX_TEMPERATURE
from .integers import sort_integers


def is_live(slots: Tensor, table: Tensor) -> Tensor:
    """Which slots are in the table. The others are padding."""
    return (slots >= 0) & (slots < table.shape[0])


def first_slots(slots: Tensor, row_starts: Tensor) -> Tensor:
    """Each request's slot, which its first row names. It is -1 for a request that has no rows."""
    bounds = row_starts.long().clamp(0, slots.shape[0])
    return rows_of(slots, bounds[:-1]).masked_fill(bounds[1:] <= bounds[:-1], -1)


def without_repeats(slots: Tensor) -> Tensor:
    """The slots, with -1 in place of each one that an earlier entry names too."""
    ordered, order = sort_integers(slots.clamp(-1, 2**31 - 1), 31)
    repeats = ordered == torch.nn.functional.pad(ordered, (1, 0), value=-1)[:-1]
    return torch.empty_like(ordered).scatter_(0, order, ordered.masked_fill(repeats, -1))


def rows_of(table: Tensor, slots: Tensor) -> Tensor:
    """A copy of each slot's row of the table, with arbitrary values for padding."""
    if table.shape[0] == 0:
        return table.new_zeros((*slots.shape, *table.shape[1:]))
    return table[slots.clamp(0, table.shape[0] - 1)]


def setting(table: Tensor, slots: Tensor, off: float) -> Tensor:
    """Each row's value as [N, 1], with `off` for padding."""
    return rows_of(table, slots).masked_fill(~is_live(slots, table), off)[:, None]


def temperature_of(temperature: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """What to divide each row by, and whether the row is random, both as [N, 1].

    Greedy rows and padding are not random, and are divided by 1.
    """
    row_temperature = setting(temperature, slots, 0.0)
    random = row_temperature >= GREEDY_BELOW
    return row_temperature.clamp(max=MAX_TEMPERATURE).masked_fill(~random, 1.0), random
