"""One call of `sample`, as its stages see it."""

from typing import NamedTuple

from torch import Tensor

from ..ops.state import SlotState

#: The stage whose table replaces the temperature for the cuts.
TEMPERATURE_LAST = "temperature_last"


class SampleCall(NamedTuple):
    """The arguments of `sample`, in order."""

    logits: Tensor
    slots: Tensor
    positions: Tensor
    state: SlotState
    mask: Tensor | None = None
    mask_rows: Tensor | None = None
    drafts: Tensor | None = None
    row_starts: Tensor | None = None
    forced: Tensor | None = None
    parents: Tensor | None = None

    @property
    def cut_temperature(self) -> Tensor:
        """By slot: the temperature at which the cuts weigh the tokens."""
        stages = self.state.stages
        if stages is None or TEMPERATURE_LAST not in stages:
            return self.state.temperature
        table: Tensor = stages[TEMPERATURE_LAST]["cut_temperature"]
        return table

    def of_rows(self, table: Tensor) -> Tensor:
        """Each row's entry of a slot table. Padding rows get an arbitrary one."""
        if not len(table):
            return table.new_zeros((len(self.slots), *table.shape[1:]))
        return table[self.slots.clamp(0, len(table) - 1)]


#: The arguments that say which drafts come before each row.
DRAFT_ARGUMENTS = ("drafts", "row_starts", "parents")
