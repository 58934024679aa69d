"""Running a user's stage in a step. Shapes are fixed and no value is read, so the step can be captured."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops.rows import GREEDY_BELOW, MAX_TEMPERATURE, clean
from . import user_values
from .call import SampleCall
from .draft_rows import DraftRows
from .promises import no_promises
from .user import StageRows
from .user_entry import UserEntry

State = dict[str, Tensor]
#: `table[slots] = values`, to be done once the step can no longer be refused.
Write = tuple[Tensor, Tensor, Tensor]
#: Given each request's run of tokens, [B, S+1] padded with -1: how its state changes.
Advance = Callable[[Tensor], list[Write]]


class UserRun:
    """One stage in one call. Its state tables have a spare last row, which takes the writes that must not happen."""

    def __init__(self, entry: UserEntry, tables: Mapping[str, Tensor], call: SampleCall) -> None:
        self._entry, self._tables, self._call = entry, tables, call
        self._layout = DraftRows.of(call)
        self._num_rows = call.slots.shape[0]
        self._drafts = self._layout.by_row(self._layout.paths, self._num_rows, -1)

    def apply(self, logits: Tensor) -> Advance | None:
        """Change the rows that the stage concerns, in place."""
        if not self._num_rows:
            return None
        if self._entry.state and self._call.drafts is not None:
            return self._apply_node_by_node(logits)
        rows = self.rows(torch.arange(self._num_rows, device=logits.device))
        edited = self._edited(logits, rows)
        logits.copy_(torch.where(rows.on[:, None], edited, logits))
        if not self._entry.state:
            return None
        return lambda runs: self.writes(runs[:, 0], edited, rows)

    def _apply_node_by_node(self, logits: Tensor) -> Advance | None:
        """A row's state follows from its parent's row, so the stage gets one row of each request at a time."""
        layout, drafts = self._layout, self._call.drafts
        assert drafts is not None
        if not drafts.shape[0]:
            return None
        requests, num_nodes = torch.arange(drafts.shape[0], device=logits.device), layout.rows.shape[1]
        edited = logits[layout.rows.clamp(max=self._num_rows - 1)]
        first = self.rows(layout.rows[:, 0])
        states = {key: value[:, None].repeat_interleave(num_nodes, dim=1) for key, value in first.state.items()}
        on = torch.zeros_like(layout.rows, dtype=torch.bool)

        def at(nodes: Tensor | int) -> tuple[Tensor, StageRows]:
            state = {key: by_node[requests, nodes] for key, by_node in states.items()}
            return edited[requests, nodes], self.rows(layout.rows[requests, nodes], state)

        for node in range(num_nodes):
            if node:
                tokens = drafts[:, node - 1].long().clamp(0, logits.shape[1] - 1)
                for key, value in self._advanced(tokens, *at(layout.parents[:, node - 1])).items():
                    states[key][:, node] = value
            node_logits, rows = at(node)
            edited[:, node], on[:, node] = self._edited(node_logits, rows), rows.on

        places = torch.arange(on.numel(), device=logits.device).view_as(on).masked_fill(~on, -1)
        source = layout.by_row(places, self._num_rows, -1)
        logits.copy_(torch.where(source[:, None] >= 0, edited.flatten(0, 1)[source], logits))

        def advance(runs: Tensor) -> list[Write]:
            last = ((runs >= 0).sum(1) - 1).clamp(min=0)
            return self.writes(runs[requests, last], *at(layout.last_nodes(runs, on)))

        return advance

    def rows(self, numbers: Tensor, state: State | None = None) -> StageRows:
        """These rows of the call, where N is padding. Their state is their slots', unless it is given."""
        call, entry, tables = self._call, self._entry, self._tables
        inside = numbers.clamp(max=self._num_rows - 1)
        slots = call.slots[inside].masked_fill(numbers >= self._num_rows, -1)
        safe = slots.clamp(min=0)
        temperature = (call.cut_temperature if entry.phase == "cut" else call.state.temperature)[safe]
        random = temperature >= GREEDY_BELOW
        on = (slots >= 0) & (tables[entry.switch][safe] > 0)

        def read(name: str, declared: Any) -> Tensor:
            return tables[name][safe].to(user_values.dtype_of(declared))

        return StageRows(
            on=on & random if entry.phase == "cut" else on,
            slots=slots,
            positions=call.positions[inside],
            temperature=temperature.clamp(max=MAX_TEMPERATURE).masked_fill(~random, 1.0),
            values={key: read(entry.param_table(key), neutral) for key, neutral in entry.params.items()},
            state=state or {key: read(entry.state_table(key), first) for key, first in entry.state.items()},
            drafts=self._drafts[inside],
            history=tables["history"],
            prompt_lengths=tables["prompt_lengths"][safe],
        )

    def writes(self, tokens: Tensor, logits: Tensor | None, rows: StageRows) -> list[Write]:
        """What these rows' tokens do to their slots' state. A token of -1 does nothing."""
        state, spare_row = self._advanced(tokens.clamp(min=0), logits, rows), self._tables["history"].shape[0]
        slots = rows.slots.masked_fill(~rows.on | (tokens < 0), spare_row)
        tables = {key: self._tables[self._entry.state_table(key)] for key in state}
        return [(table, slots, state[key].to(table.dtype)) for key, table in tables.items()]

    def _edited(self, logits: Tensor, rows: StageRows) -> Tensor:
        copy = clean(logits)
        with no_promises():
            result = self._entry.stage.apply(copy, rows)
        if result is None:
            return copy.detach()
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            raise TypeError(f"{self._entry.name}'s apply must return None, or logits of shape {list(logits.shape)}")
        return result.detach().float()

    def _advanced(self, tokens: Tensor, logits: Tensor | None, rows: StageRows) -> State:
        state, where = dict(rows.state), f"{self._entry.name}'s advance"
        with no_promises():
            changes = self._entry.stage.advance(tokens, logits, rows)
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
