"""The sampler's per-slot tensors, laid out so that one upload and four copies fill a slot."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from ..ops.state import STATE_FIELDS, SlotState
from ..ops.step import FREE, POOLING, Finish
from ..ops.tensors import words_for
from ..ops.thinking import CLOSED, advance, ends_with
from ..registry.selection import Ops
from ..stages.base import Table
from ..stages.choosing import user_entries
from .config import Config, stops_of
from .delivery.transfer import upload
from .params import SamplingParams
from .request import Request
from .request_output import DeviceOutput

_SEED_WORDS = 2
_NO_ROOM = -1  # In `max_lengths`, for an empty prompt with `max_tokens=0`: a 0 there means pooling.
_LEAST_RECOUNT = 4096
_ALIGNMENT = 16  # In words. Every table starts on such a boundary.


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _for_the_device(prompt: Sequence[int], vocab_size: int) -> Sequence[int]:
    """There every placeholder is negative, since the drafter and users' stages do not know the vocabulary."""
    if max(prompt, default=0) < vocab_size:
        return prompt
    return [token if token < vocab_size else -1 for token in prompt]


def _separated(sequences: Iterable[Sequence[int]]) -> list[int]:
    return [entry for sequence in sequences for entry in (*sequence, -1)]


def _step_tables(config: Config) -> dict[str, Table]:
    """The tables in a record that are no stage's."""
    numbers, lists = ["lengths", "finish", "prompt_lengths", "max_lengths"], {}
    if config.max_stop_token_ids:
        numbers.append("num_stop_ids")
        lists["stop_ids"] = config.max_stop_token_ids
    if entries := config.max_stop_sequence_tokens * 3 // 2:  # Each has two tokens or more, and a separator.
        numbers.append("num_stop_entries")
        lists["stop_sequences"] = entries
    if config.think_start:
        numbers += ["thinking_budgets", "thinking_opened"] + ["stops_while_thinking"] * config.can_ignore_stops
    if config.max_logprob_token_ids:
        lists["named_ids"] = config.max_logprob_token_ids
    if config.logprobs_mode != "raw":
        numbers.append("logprobs_modes")
    tables = {name: Table(torch.int32, lists.get(name)) for name in (*numbers, *lists)}
    return tables | {"temperature": Table(torch.float32)}


class SlotTables:
    """The tensors by name, as the ops call them. A feature that is off has none.

    A *record* is one slot as a flat int32 tensor: its seed, scalars, lists, the users' state, and its history.
    `seen` and `counts` are not in it, since the history gives them.
    """

    def __init__(self, ops: Ops, config: Config) -> None:
        self._ops, self._config = ops, config
        self._tables: dict[str, Tensor] = {"seeds": self._zeros(config.max_requests, dtype=torch.int64)}
        self._offsets: dict[str, int] = {}
        by_stage = {stage: stage.tables(config) for stage in config.stages}
        tables = _step_tables(config) | {name: table for own in by_stage.values() for name, table in own.items()}
        kept = {name: table for entry in user_entries(config.stages) for name, table in entry.state_tables().items()}
        self._floats = {name for name, table in (tables | kept).items() if table.dtype.is_floating_point}
        self._history_offset = self._add_stage_state(kept, self._add_settings(tables, _SEED_WORDS))

        self._tables["history"] = self._zeros(config.max_requests, config.max_len)
        if config.penalties:
            self._tables["seen"] = self._zeros(config.max_requests, words_for(config.vocab_size))
            self._tables["counts"] = self._zeros(config.max_requests, config.vocab_size)
        if config.think_start:
            for name in ("think_start", "think_end"):
                self._tables[name] = torch.tensor(getattr(config, name), dtype=torch.int32, device=ops.device)
        if config.think_close:
            entries = _separated(config.think_close)
            self._tables["think_close"] = torch.tensor(entries, dtype=torch.int32, device=ops.device)
        self._slot_numbers = torch.arange(config.max_requests, device=ops.device)
        self["finish"].fill_(FREE)
        unused = () if config.max_stop_token_ids else ("min_lengths",)
        stages = {stage.name: self.named(own) for stage, own in by_stage.items() if stage.is_opt_in}
        self.state = SlotState(**self.named(name for name in STATE_FIELDS if name not in unused), stages=stages)

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._ops.device)

    def _add_settings(self, tables: Mapping[str, Table], offset: int) -> int:
        """All scalars share one buffer, and all lists another. Returns where the record goes on."""
        slots = self._config.max_requests
        scalars = [name for name, table in tables.items() if table.width is None]
        widths = {name: table.width for name, table in tables.items() if table.width is not None}
        *starts, total = accumulate(map(_aligned, widths.values()), initial=0)
        self._scalars, self._lists = self._zeros(len(scalars), _aligned(slots))[:, :slots], self._zeros(slots, total)
        words = dict(zip(scalars, self._scalars, strict=True))
        self._offsets |= {name: offset + index for index, name in enumerate(scalars)}
        for (name, width), start in zip(widths.items(), starts, strict=True):
            words[name] = self._lists[:, start : start + width]
            self._offsets[name] = offset + len(scalars) + start
        self._tables |= {
            name: table.view(torch.float32) if name in self._floats else table for name, table in words.items()
        }
        return offset + len(scalars) + total

    def _add_stage_state(self, tables: Mapping[str, Table], offset: int) -> int:
        """Each has a spare last row, for the writes of padding. Returns where the record goes on."""
        self._stage_state = tables
        for name, (dtype, width) in tables.items():
            self._tables[name] = self._zeros(self._config.max_requests + 1, *[width] if width else [], dtype=dtype)
            self._offsets[name] = offset
            offset += width or 1
        return offset

    def __getitem__(self, name: str) -> Tensor:
        return self._tables[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tables

    @property
    def by_name(self) -> Mapping[str, Tensor]:
        return self._tables

    def get(self, name: str) -> Tensor | None:
        return self._tables.get(name)

    def named(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of the tables that exist."""
        return {name: self._tables[name] for name in names if name in self._tables}

    def slot_tensor(self, slot: int) -> Tensor:
        """`[slot]`, on the device."""
        return self._slot_numbers[slot : slot + 1]

    def record(
        self, request: Request, stage_state: Mapping[str, Sequence[int]] | None = None, with_history: bool = True
    ) -> Tensor:
        """The record of a request that the config admits, on the device. `stage_state` is as `stage_state` gives it."""
        config, prompt, output, params = self._config, request.prompt_ids, request.tokens, request.params
        entries = entries_of(config, len(prompt), params) | {
            "lengths": len(prompt) + len(output),
            "finish": int(request.finish),
            "thinking_opened": _thinking_state(config, prompt, output)
            if config.think_start and with_history
            else CLOSED,
        }
        for entry in user_entries(config.stages):
            entries |= entry.first_state(params, prompt)

        words = array("i", [-1]) * self._history_offset
        words[:_SEED_WORDS] = array("i", array("Q", [request.seed % 2**64]).tobytes())
        for name, value in entries.items():
            if (offset := self._offsets.get(name)) is None:
                continue
            numbers = [value] if isinstance(value, int | float) else value
            packed = array("i", array("f" if name in self._floats else "i", numbers).tobytes())
            words[offset : offset + len(packed)] = packed
        for name, kept in (stage_state or {}).items():
            words[self._offsets[name] : self._offsets[name] + len(kept)] = array("i", kept)
        if with_history:
            words.extend(_for_the_device(prompt, config.vocab_size))
            words.extend(output)
        return upload(torch.frombuffer(words, dtype=torch.int32), self._ops.device)

    def words(self, record: Tensor, name: str) -> Tensor:
        """A view of a record's entry of a table."""
        return record[self._offsets[name] :][: self[name].shape[1:].numel()]

    def _parts(self, slot: int) -> tuple[Tensor, ...]:
        seed = self["seeds"][slot : slot + 1].view(torch.int32)
        state = (self[name][slot].view(-1).view(torch.int32) for name in self._stage_state)
        return seed, self._scalars[:, slot], self._lists[slot], *state, self["history"][slot]

    def write(self, slot: int, record: Tensor, recount: bool = True) -> None:
        """Fill a slot from a record. Pass `recount=False` if its history and length stay as they are."""
        start = 0
        for part in self._parts(slot):
            piece = record[start : start + len(part)]  # A new request's history is shorter than the table.
            part[: len(piece)].copy_(piece)
            start += len(part)
        if recount:
            self._recount(slot, self.history_length(record) or self._config.max_len)

    def rewind(self, slot: int, length: int) -> None:
        """Make the slot a running request of this length. This waits for the device."""
        self["lengths"][slot], self["finish"][slot] = length, Finish.NONE.value
        if self._config.think_start:
            history, prompt_length = self["history"][slot, :length].tolist(), int(self["prompt_lengths"][slot])
            opened = _thinking_state(self._config, history[:prompt_length], history[prompt_length:])
            self["thinking_opened"][slot] = opened
        self._recount(slot, length)

    def _recount(self, slot: int, longest: int) -> None:
        """Rebuild `seen` and `counts` of a slot whose history has at most `longest` tokens."""
        if self._config.penalties:
            width = max(1 << longest.bit_length(), _LEAST_RECOUNT)  # Rounding up keeps the call signatures few.
            tables = self.named(("prompt_lengths", "lengths", "seen", "counts"))
            self._ops.bincount(self.slot_tensor(slot), history=self["history"][:, :width], **tables)

    def read(self, slot: int, length: int) -> Tensor:
        """Copy the slot's record, with `length` tokens of history, as it will be after the steps launched so far."""
        *settings, history = self._parts(slot)
        return torch.cat((*settings, history[:length]))

    def history_length(self, record: Tensor) -> int:
        """Return how many tokens of history a record has room for."""
        return len(record) - self._history_offset

    def device_output(self, slot: int) -> DeviceOutput:
        return DeviceOutput(self["lengths"][slot : slot + 1], self["finish"][slot : slot + 1], self["history"][slot])

    def free(self, slot: int) -> None:
        self["finish"][slot].fill_(FREE)

    def stage_state(self, record: Tensor) -> dict[str, list[int]]:
        """Return the state of users' stages by table, as 32-bit words. This waits for the device."""
        return {name: self.words(record, name).tolist() for name in self._stage_state}


def entries_of(config: Config, prompt_length: int, params: SamplingParams) -> dict[str, Any]:
    """A request's entries of the tables that no step changes."""
    stop_ids, stop_sequences = stops_of(params)
    stop_entries = _separated(stop_sequences)
    entries: dict[str, Any] = {
        "prompt_lengths": prompt_length,
        "max_lengths": POOLING if params.pooling else config.max_length(prompt_length, params) or _NO_ROOM,
        "temperature": params.temperature,
        "num_stop_ids": len(stop_ids),
        "stop_ids": stop_ids,
        "num_stop_entries": len(stop_entries),
        "stop_sequences": stop_entries,
        "thinking_budgets": -1 if params.thinking_budget is None else min(params.thinking_budget, config.max_len),
        "named_ids": params.logprob_token_ids,
        "stops_while_thinking": int(params.stops_while_thinking),
        "logprobs_modes": config.mode_number(params),
    }
    for stage in config.stages:
        entries |= stage.entries(params, prompt_length, config)
    return entries


def _thinking_state(config: Config, prompt: Sequence[int], output: Sequence[int]) -> int:
    """In the prompt the last start marker counts, since instructions often mention one without closing it."""
    start, closers, opened = config.think_start, (config.think_end, *config.think_close), CLOSED
    last_tokens = {marker[-1] for marker in (start, *closers)}
    made: list[int] = []
    for token in chain(prompt, output):
        made.append(token)
        if token in last_tokens:
            opened = advance(opened, made, start, closers)
            if opened >= 0 and len(made) <= len(prompt) and ends_with(made, start):
                opened = len(made)
    return opened
