"""What it takes to undo a step that was interrupted while it wrote. Keeping it launches nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..stages.user_run import Write
from .tables import SlotTables


@dataclass(eq=False, slots=True)
class Journal:
    #: From `begin_step`: each row's slot or -1, and its position. A request's least position was its length.
    live: Tensor
    positions: Tensor
    #: The writes that put the state of users' stages back.
    stage_state: Sequence[Write]
    #: The step's results, once it has them.
    tokens: Tensor | None = None
    finish: Tensor | None = None

    def has_news(self) -> bool:
        """Whether the step gave any request a token or an end. This waits for the device."""
        assert self.tokens is not None and self.finish is not None
        return bool((self.tokens >= 0).any() or self.finish.any())

    def undo(self, tables: SlotTables) -> None:
        """This waits for the device. A request that had no row to draw stays ended, as the retry would end it."""
        lengths: dict[int, int] = {}
        for slot, position in zip(self.live.tolist(), self.positions.tolist(), strict=True):
            if slot >= 0:
                lengths[slot] = min(position, lengths.get(slot, position))
        for slot, length in lengths.items():
            tables.rewind(slot, length)
        for table, written, values in self.stage_state:
            table[written] = values
