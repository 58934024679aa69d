"""The arguments of one call of `sample`, and where each stage finds its own among them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ..ops.state import STATE_FIELDS, SlotState

#: The stage whose table replaces the temperature for the cuts.
TEMPERATURE_LAST = "temperature_last"
#: The arguments that say which drafts come before each row.
DRAFT_ARGUMENTS = ("drafts", "row_starts", "parents")

_NO_FIELDS = dict.fromkeys(STATE_FIELDS)


@dataclass
class SampleCall:
    """The arguments of the op `sample`."""

    logits: Tensor
    slots: Tensor
    positions: Tensor
    state: SlotState
    mask: Tensor | None = None
    mask_rows: Tensor | None = None
    drafts: Tensor | None = None
    row_starts: Tensor | None = None
    parents: Tensor | None = None
    forced: Tensor | None = None
    marks: Tensor | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "SampleCall":
        """Pick the arguments of `sample` out of those of any op that has them."""
        return cls(**{name: given[name] for name in ARGUMENTS if name in given})

    def but(self, **changes: Any) -> "SampleCall":
        """A copy with some arguments replaced."""
        return SampleCall(**{**self.by_name(), **changes})

    def by_name(self) -> dict[str, Any]:
        """The keywords for `sample`. Every step calls this, and spelling them out is three times quicker than `zip`."""
        return {
            "logits": self.logits,
            "slots": self.slots,
            "positions": self.positions,
            "state": self.state,
            "mask": self.mask,
            "mask_rows": self.mask_rows,
            "drafts": self.drafts,
            "row_starts": self.row_starts,
            "parents": self.parents,
            "forced": self.forced,
            "marks": self.marks,
        }

    def argument(self, stage: str, name: str) -> Any:
        """What a stage's op gets for this argument, or None if the call does not have it."""
        if name in ARGUMENTS:
            return getattr(self, name)
        if name in _NO_FIELDS:
            return getattr(self.state, name)
        stages = self.state.stages
        return stages[stage].get(name) if stages is not None and stage in stages else None

    @property
    def cut_temperature(self) -> Tensor:
        """For each slot, the temperature at which the cuts weigh the tokens."""
        table = self.argument(TEMPERATURE_LAST, "cut_temperature")
        return self.state.temperature if table is None else table


#: The names of the arguments of `sample`.
ARGUMENTS = tuple(field.name for field in fields(SampleCall))


def state_of(shared: Mapping[str, Tensor], by_stage: Mapping[str, Mapping[str, Any]]) -> SlotState:
    """Build a state from tables that are known to be valid. `SampleCall.argument` finds each of them again.

    A table that `SlotState` has a field for goes into that field, and any other goes into `stages`.
    """
    own, stages = dict(shared), {}
    for stage, tables in by_stage.items():
        own.update({name: table for name, table in tables.items() if name in _NO_FIELDS})
        if others := {name: table for name, table in tables.items() if name not in _NO_FIELDS}:
            stages[stage] = others
    if torch.compiler.is_compiling():
        return SlotState(**own, stages=stages or None)
    state = object.__new__(SlotState)  # The constructor's checks take longer than a small draw.
    vars(state).update(_NO_FIELDS | own, stages=stages or None)
    return state
