"""What `update`, `fork`, `append` and `finish` do to a slot on the device.

The changes run in stream order, after the steps in flight. They are tensor operations because the host does not know
how long the request is by then.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.step import Finish
from ..ops.tensors import MAX_DRAFTS
from ..registry.api import Ops
from ..stages.call import SampleCall
from ..stages.user_run import UserRun
from .config import Config
from .delivery.transfer import upload
from .params import SamplingParams
from .request import Request
from .tables import SlotTables

#: The tables of a record that steps change, besides the history and the users' state.
_PROGRESS = ("lengths", "finish", "thinking_opened")
_STOP_COUNTS = ("num_stop_ids", "num_stop_entries")


class RequestUpdates:
    def __init__(self, ops: Ops, config: Config, tables: SlotTables) -> None:
        self._ops, self._config, self._tables = ops, config, tables
        self._stateful = [entry for entry in config.user_stages if entry.state]
        # `append` passes empty lists of stops instead of None, so it launches the kernel that steps have compiled.
        self._end_tables: dict[str, Any] = tables.end_step | {
            name: torch.zeros_like(table) for name, table in tables.end_step.items() if name in _STOP_COUNTS
        }

    def with_settings(self, record: Tensor, old: SamplingParams, wanted: Request, applies_limit: bool = True) -> Tensor:
        """Return a record with this one's progress, and the params and seed of `wanted`.

        With `applies_limit`, a request that already reaches the new length limit ends with `LENGTH`.
        """
        tables, params = self._tables, wanted.params
        settings = tables.record(wanted, with_history=False)
        changed = torch.cat((settings, record[len(settings) :]))
        staying = [entry for entry in self._stateful if entry.is_used(old) and entry.is_used(params)]
        for name in (*tables.named(_PROGRESS), *(name for entry in staying for name in entry.state_tables())):
            tables.words(changed, name).copy_(tables.words(record, name))
        if applies_limit and not params.pooling:
            finish, length = tables.words(changed, "finish"), tables.words(changed, "lengths")
            is_full = length >= self._config.max_length(len(wanted.prompt_ids), params)
            finish.masked_fill_(is_full & (finish == Finish.NONE.value), Finish.LENGTH.value)
        return changed

    def append(self, slot: int, params: SamplingParams, token_ids: Sequence[int]) -> None:
        """Add tokens to the slot's history, and advance the state of users' stages over those that fit."""
        slots, length = self._tables.slot_tensor(slot), self._tables["lengths"][slot : slot + 1]
        tokens = upload(torch.frombuffer(array("q", token_ids), dtype=torch.int64), self._ops.device)
        stages = [entry for entry in self._stateful if entry.is_used(params)]
        first = length.long() if stages else length
        for run in tokens.split(MAX_DRAFTS + 1):
            self._ops.end_step(slots, run[None], **self._end_tables)
        self._tables.renew_draft_seeds()
        if not stages:
            return
        positions, only_row = first + torch.arange(len(tokens), device=slots.device), torch.zeros_like(slots)
        live, no_logits = torch.where(positions < length, slots, -1), torch.empty((1, 0), device=slots.device)
        for token, own, position in zip(tokens.split(1), live.split(1), positions.split(1), strict=True):
            for entry in stages:
                stage = UserRun(entry, SampleCall(no_logits, own, position, self._tables.state))
                for table, written, values in stage.writes(token, None, stage.rows(only_row)):
                    table[written] = values

    def finish(self, slot: int, kept_length: int | None) -> None:
        """End the request, and cut it to `kept_length`. As in a step, a stop on the last token wins over the limit."""
        finish, length = (self._tables[name][slot : slot + 1] for name in ("finish", "lengths"))
        stops = finish == Finish.NONE.value
        if kept_length is not None:
            stops |= length >= kept_length
            length.clamp_(max=kept_length)
        finish.masked_fill_(stops, Finish.STOP.value)
