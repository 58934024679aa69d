"""Running a user's stage in a step. All shapes are fixed and no value is read, so the step can be captured."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..batched.slots import temperature_of, without_repeats
from ..ops.rows import BANNED, clean
from . import user_values
from .base import Advance, Write
from .call import SampleCall
from .draft_rows import DraftRows
from .user import StageRows
from .user_stage import UserStage

Tensors = dict[str, Tensor]


class UserRun:
    """One user's stage in one call.

    The stage's state tables have a spare last row. It takes the writes of rows that must not change any request.
    """

    def __init__(self, stage: UserStage, call: SampleCall) -> None:
        self._stage, self._call = stage, call
        self._layout = DraftRows.of(call)
        self._num_rows = call.slots.shape[0]
        self._drafts = self._layout.by_row(self._layout.paths, self._num_rows, -1)

    def apply(self) -> Advance | None:
        """Change the call's float32 logits in place, in the rows that use the stage."""
        logits = self._call.logits
        if not self._num_rows:
            return None
        if self._stage.state and self._call.drafts is not None:
            return self._apply_node_by_node(logits)
        rows = self.rows(torch.arange(self._num_rows, device=logits.device))
        edited, saved = self._call_apply(logits, rows)
        logits.copy_(torch.where(rows.on[:, None], edited, logits))
        if not self._stage.state:
            return None
        return lambda runs: self.writes(runs[:, 0], edited, dataclasses.replace(rows, saved=saved))

    def _apply_node_by_node(self, logits: Tensor) -> Advance | None:
        """A row's state follows from its parent row's, so the stage gets one row of each request at a time."""
        layout, drafts = self._layout, self._call.drafts
        assert drafts is not None
        if not drafts.shape[0]:
            return None
        requests, num_nodes = torch.arange(drafts.shape[0], device=logits.device), layout.rows.shape[1]
        # Each of these has an entry for every node of every request.
        edited = logits[layout.rows.clamp(max=self._num_rows - 1)]
        states = _for_every_node(self.rows(layout.rows[:, 0]).state, num_nodes)
        saved: Tensors = {}
        on = torch.zeros_like(layout.rows, dtype=torch.bool)

        def at(nodes: Tensor | int) -> tuple[Tensor, StageRows]:
            state, kept = ({key: x[requests, nodes] for key, x in each.items()} for each in (states, saved))
            return edited[requests, nodes], self.rows(layout.rows[requests, nodes], state, kept)

        for node in range(num_nodes):
            if node:
                tokens = drafts[:, node - 1].long().clamp(0, logits.shape[1] - 1)
                for key, value in self._call_advance(tokens, *at(layout.parents[:, node - 1])).items():
                    states[key][:, node] = value
            node_logits, rows = at(node)
            edited[:, node], from_apply = self._call_apply(node_logits, dataclasses.replace(rows, saved={}))
            on[:, node] = rows.on
            if not node:
                saved.update(_for_every_node(from_apply, num_nodes))
            for key, value in from_apply.items():
                saved[key][:, node] = value

        places = torch.arange(on.numel(), device=logits.device).view_as(on).masked_fill(~on, -1)
        source = layout.by_row(places, self._num_rows, -1)
        logits.copy_(torch.where(source[:, None] >= 0, edited.flatten(0, 1)[source], logits))

        def advance(runs: Tensor) -> list[Write]:
            last = ((runs >= 0).sum(1) - 1).clamp(min=0)
            return self.writes(runs[requests, last], *at(layout.last_nodes(runs, on)))

        return advance

    def rows(self, numbers: Tensor, state: Tensors | None = None, saved: Tensors | None = None) -> StageRows:
        """Describe these rows of the call, where row N is padding. Their state is their slots', unless it is given."""
        call, stage = self._call, self._stage
        assert call.state.history is not None and call.state.prompt_lengths is not None
        inside = numbers.clamp(max=self._num_rows - 1)
        slots = call.slots[inside].masked_fill(numbers >= self._num_rows, -1)
        safe = slots.clamp(min=0)
        temperature = call.cut_temperature if stage.phase == "cut" else call.state.temperature

        def read(name: str, declared: Any) -> Tensor:
            return self._table(name)[safe].to(user_values.dtype_of(declared))

        return StageRows(
            on=self._table(stage.switch)[slots] > 0,
            slots=slots,
            positions=call.positions[inside],
            temperature=temperature_of(temperature, slots)[0][:, 0],
            values={key: read(stage.param_table(key), neutral) for key, neutral in stage.params.items()},
            state=state or {key: read(stage.state_table(key), first) for key, first in stage.state.items()},
            drafts=self._drafts[inside],
            history=call.state.history,
            prompt_lengths=call.state.prompt_lengths[safe],
            saved=saved or {},
        )

    def writes(self, tokens: Tensor, logits: Tensor | None, rows: StageRows) -> list[Write]:
        """How these rows' tokens change their slots' state. A token of -1 changes nothing."""
        state, spare_row = self._call_advance(tokens.clamp(min=0), logits, rows), rows.history.shape[0]
        slots = without_repeats(rows.slots)  # As in `end_step`, only a request's first entry counts.
        slots = slots.masked_fill(~rows.on | (tokens < 0) | (slots < 0), spare_row)
        tables = {key: self._table(self._stage.state_table(key)) for key in state}
        return [Write(table, slots, state[key].to(table.dtype)) for key, table in tables.items()]

    def _table(self, name: str) -> Tensor:
        table: Tensor = self._call.argument(self._stage.name, name)
        return table

    def _call_apply(self, logits: Tensor, rows: StageRows) -> tuple[Tensor, Tensors]:
        """Call `Stage.apply` on a copy. Returns the new logits, and what the stage saved for its `advance`."""
        copy, where = clean(logits), f"{self._stage.name}'s apply"
        was_banned = copy == BANNED
        result: Any = self._stage.stage.apply(copy, rows)
        if isinstance(result, Mapping):
            result = None, result
        edited, saved = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if edited is not None and (not isinstance(edited, Tensor) or edited.shape != logits.shape):
            raise TypeError(f"{where} must return None, or logits of shape {list(logits.shape)}")
        if not isinstance(saved, Mapping) or not all(_has_rows(value, logits.shape[0]) for value in saved.values()):
            raise TypeError(f"{where} must save a dict of tensors, each with an entry for each row")
        # A function such as `tanh` or `clamp` would otherwise undo the grammar and every other ban.
        edited = (copy if edited is None else edited).detach().float().masked_fill(was_banned, BANNED)
        return edited, {key: value.detach() for key, value in saved.items()}

    def _call_advance(self, tokens: Tensor, logits: Tensor | None, rows: StageRows) -> Tensors:
        """Call `Stage.advance`. Returns the rows' whole new state."""
        state, where = dict(rows.state), f"{self._stage.name}'s advance"
        changes = self._stage.stage.advance(tokens, logits, rows)
        if not isinstance(changes, Mapping):
            raise TypeError(f"{where} must return the new state as a dict, not {type(changes).__name__}")
        for key, value in changes.items():
            if key not in state:
                raise ValueError(f"{where} gave {key!r}, which is not in its state")
            if not isinstance(value, Tensor) or value.shape != state[key].shape:
                raise TypeError(f"{where} must give {key!r} as a tensor of shape {list(state[key].shape)}")
            if value.is_floating_point() and not state[key].is_floating_point():
                raise TypeError(f"{where} gave {key!r} as floats, but its state declares no float, such as 0.0")
            state[key] = value.detach().to(state[key].dtype)
        return state


def _for_every_node(by_request: Mapping[str, Tensor], num_nodes: int) -> Tensors:
    return {key: value[:, None].repeat_interleave(num_nodes, dim=1) for key, value in by_request.items()}


def _has_rows(value: object, rows: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (rows,)
