"""What a draw is asked for: each row's temperature and cuts, read from the slot tables, and the edits before them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from portable_sampling.ops.cuts import OVER_KEPT
from portable_sampling.ops.stream import DRAW_STREAM


class Cuts(NamedTuple):
    """Slot tables. None is off."""

    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    top_p_over: Tensor | None = None

    def of_slot(self, slot: int) -> tuple[int, float, float, int]:
        return (
            0 if self.top_k is None else int(self.top_k[slot]),
            1.0 if self.top_p is None else float(self.top_p[slot]),
            0.0 if self.min_p is None else float(self.min_p[slot]),
            OVER_KEPT if self.top_p_over is None else int(self.top_p_over[slot]),
        )


class Edit(NamedTuple):
    """A ban, a penalty or the soft cap."""

    #: Changes a float32 copy of the given rows of the batch, in place.
    apply: Callable[[Tensor, slice], None]
    #: On a CPU: whether it can change this row, which has this slot.
    concerns: Callable[[int, int], object]


class Draws(NamedTuple):
    """One call's worth of draws."""

    logits: Tensor
    slots: Tensor
    temperature: Tensor
    seeds: Tensor
    positions: Tensor
    cuts: Cuts
    edits: Sequence[Edit] = ()
    scaled: bool = False
    stream: int = DRAW_STREAM
    marks: Tensor | None = None


class Row(NamedTuple):
    """On a CPU: one row of the batch, with its settings."""

    number: int
    slot: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    top_p_over: int = OVER_KEPT
