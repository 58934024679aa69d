"""The sampler's tensors on the device. Each is a table with an entry for every slot."""

import dataclasses
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..ops import OPS
from ..ops.nested import map_tensors
from ..ops.state import HISTORY_FIELDS, SlotState
from ..ops.step import FREE, POOLING, Finish
from ..ops.tensors import words_for
from ..ops.thinking import CLOSED, advance, ends_with
from ..registry.api import Ops
from ..registry.devices import total_memory
from ..stages.base import BaseStage, Table
from ..stages.call import state_of
from ..stages.table import BANNED_SEQUENCES, SOFT_CAP
from .config import Config, stops_of
from .delivery.transfer import upload
from .packed_tables import PackedTables, as_words
from .params import SamplingParams
from .request import Request
from .request_output import DeviceOutput, wants_logprobs
from .stage_tables import StageTables

_HOW_TO_SHRINK = {"history": "Lower max_len", "counts": "Pass penalties=False"}
_SEED_WORDS = 2
_NO_ROOM = -1  # The `max_lengths` entry of an empty prompt with `max_tokens=0`, since 0 would mean pooling.
_LEAST_RECOUNT = 4096
# An odd number without a pattern, which stays within int64 when it is multiplied by a length.
_SEED_STEP = 0x4F1BBCDCBF


def _for_the_device(prompt: Sequence[int], vocab_size: int) -> Sequence[int]:
    """Make every placeholder negative, because the drafter and users' stages do not know the vocabulary's size."""
    if max(prompt, default=0) < vocab_size:
        return prompt
    return [token if token < vocab_size else -1 for token in prompt]


def _separated(sequences: Iterable[Sequence[int]]) -> list[int]:
    return [entry for sequence in sequences for entry in (*sequence, -1)]


def _step_tables(config: Config) -> dict[str, Table]:
    """The tables that belong to no stage."""
    numbers, lists = ["lengths", "finish", "prompt_lengths", "max_lengths"], {}
    if config.max_stop_token_ids:
        numbers.append("num_stop_ids")
        lists["stop_ids"] = config.max_stop_token_ids
    if entries := config.max_stop_sequence_tokens * 3 // 2:  # Each sequence has at least two tokens, and a separator.
        numbers.append("num_stop_entries")
        lists["stop_sequences"] = entries
    if config.think_start:
        numbers += ["thinking_budgets", "thinking_opened", "stops_while_thinking"]
    if config.max_logprob_token_ids:
        lists["named_ids"] = config.max_logprob_token_ids
    if config.reports_scores:
        numbers.append("wants_scores")
    if config.logprobs_mode != "raw":
        numbers.append("logprobs_modes")
    tables = {name: Table(torch.int32, lists.get(name)) for name in (*numbers, *lists)}
    return tables | {"temperature": Table(torch.float32)}


def _check_memory(config: Config, device: torch.device) -> None:
    """Limits that are each legal may together need more than the device has."""
    tables = _step_tables(config) | {"history": Table(torch.int32, config.max_len)}
    if config.penalties:
        tables |= {
            "counts": Table(torch.int32, config.vocab_size),
            "seen": Table(torch.int32, words_for(config.vocab_size)),
        }
    for stage in config.declared:
        tables |= stage.tables(config)
    for stage in config.user_stages:
        tables |= stage.state_tables()
    sizes = {name: 4 * config.max_requests * (table.width or 1) for name, table in tables.items()}
    if (memory := total_memory(device)) is not None and sum(sizes.values()) > memory:
        name = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"this Sampler's tables need {sum(sizes.values()) / 1e9:,.1f} GB, but {device} has {memory / 1e9:,.1f} GB. "
            f"The largest is {name}, with {sizes[name] / 1e9:,.1f} GB for max_requests={config.max_requests} "
            f"and {tables[name].width or 1} entries each. "
            f"{_HOW_TO_SHRINK.get(name, 'Lower its limit')}, or lower max_requests"
        )


class SlotTables:
    """The tensors, under the names of the ops' arguments. A feature that is turned off has none.

    A *record* is a copy of one slot as a flat int32 tensor. It holds the seed, the entries of the tables that belong to
    no stage, the state of users' stages, and the history. The other tables follow from the history or the params.
    """

    def __init__(self, ops: Ops, config: Config) -> None:
        _check_memory(config, ops.device)
        self._ops, self._config = ops, config
        self._packed = PackedTables(_step_tables(config), config.max_requests, ops.device)
        self._tables = self._packed.tensors | {
            "seeds": self._zeros(config.max_requests, dtype=torch.int64),
            "history": self._zeros(config.max_requests, config.max_len),
        }
        self["finish"].fill_(FREE)
        self._draft_seeds = torch.zeros_like(self["seeds"]) if config.verifies_blocks else self["seeds"]
        self._offsets = {name: _SEED_WORDS + offset for name, offset in self._packed.offsets.items()}
        self._history_offset = self._add_stage_state(_SEED_WORDS + self._packed.size)
        if config.penalties:
            self._tables["seen"] = self._zeros(config.max_requests, words_for(config.vocab_size))
            self._tables["counts"] = self._zeros(config.max_requests, config.vocab_size)
        if config.soft_cap:
            self._tables["soft_cap"] = self._zeros(config.max_requests, dtype=torch.float32).fill_(config.soft_cap)
        markers = {
            "think_start": config.think_start,
            "think_end": config.think_end,
            "think_close": _separated(config.think_close),
        }
        self._tables |= {
            name: torch.tensor(ids, dtype=torch.int32, device=ops.device) for name, ids in markers.items() if ids
        }
        self._slot_numbers = torch.arange(config.max_requests, device=ops.device)
        self._stages: dict[BaseStage[Any], StageTables] = {}
        #: Every table that `sample` can read, for users. It holds views, so a user cannot reshape the real tables.
        self.state: SlotState
        self.add_stages(config.declared)

        #: The arguments of these three ops that are the same in every step.
        self.gather_inputs, self.begin_step, self.end_step = map(
            self._arguments_of, ("gather_inputs", "begin_step", "end_step")
        )
        #: Those of `mark_rows`, if the sampler has a watermark.
        self.mark_rows: dict[str, Any] = {}
        if config.watermark is not None:
            self.mark_rows = self._arguments_of("mark_rows") | config.watermark.arguments(ops.device)
        if not config.stops:
            for name in ("stop_ids", "num_stop_ids", "stop_sequences", "num_stop_entries"):
                self.end_step.pop(name, None)
        if "stop_sequences" not in self.end_step:  # It reads these two only to match stop sequences.
            del self.end_step["prompt_lengths"], self.end_step["min_lengths"]

    def _arguments_of(self, op: str) -> dict[str, Any]:
        return self.named(OPS[op].kinds) | {"vocab_size": self._config.vocab_size}

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._ops.device)

    def _add_stage_state(self, offset: int) -> int:
        """Allocate the state of users' stages from this place in a record on. Returns the place after it."""
        self._stage_state = {
            name: table for stage in self._config.user_stages for name, table in stage.state_tables().items()
        }
        for name, (dtype, width) in self._stage_state.items():
            # The spare last row takes the writes of padding rows.
            self._tables[name] = self._zeros(self._config.max_requests + 1, *[width] if width else [], dtype=dtype)
            self._offsets[name] = offset
            offset += width or 1
        return offset

    def add_stages(self, stages: Iterable[BaseStage[Any]]) -> bool:
        """Allocate the tables of those stages that have none yet. Returns True if there were any."""
        if not (
            new := {
                stage: StageTables(stage, self._config, self._ops.device)
                for stage in stages
                if stage not in self._stages
            }
        ):
            return False
        for tables in new.values():
            self._tables |= tables.tensors
        in_state = (stage for stage in self._stages | new if stage is not BANNED_SEQUENCES)
        whole = self.state_for((stage, tuple(stage.own), ()) for stage in in_state if stage.can_run(self._config))
        with torch.inference_mode(False):
            self.state = map_tensors(
                dataclasses.replace(whole, seeds=self._draft_seeds, **self.named(HISTORY_FIELDS)), Tensor.detach
            )
        self._stages |= new
        return True

    def renew_draft_seeds(self) -> None:
        """Under block verification, make the seeds in `state` depend on each request's length.

        Whether a block is accepted depends on drafts at positions that it does not reach. A drafter that used the same
        noise for those positions in the next step would bias the output.
        """
        if self._config.verifies_blocks:
            self._draft_seeds.copy_(self["seeds"] + self["lengths"].long() * _SEED_STEP)

    def state_for(self, uses: Iterable[tuple[Any, ...]], with_soft_cap: bool = True) -> SlotState:
        """The state that turns on just these stages and the sampler's soft cap, if it has one.

        Each use starts with a stage, its table names and its sizes.
        """
        shared, by_stage = ["temperature", "seeds"], {SOFT_CAP.name: self.named(SOFT_CAP.own) if with_soft_cap else {}}
        for use in uses:
            stage, names, sizes = use[0], use[1], use[2]
            if stage.is_in_sample:
                by_stage[stage.name] = {**self.named(names), **dict(sizes)}
                shared += HISTORY_FIELDS if stage.reads_history else ()
        return state_of(self.named(shared), by_stage)

    def write_settings(self, slot: int, request: Request, used: Collection[BaseStage[Any]]) -> None:
        """Fill a slot's entries of the stages' tables. `used` are the stages that its request uses."""
        for stage, tables in self._stages.items():
            tables.write(slot, tables.entries(request.params, len(request.prompt_ids), stage in used))

    def entries(self, request: Request) -> dict[str, Any]:
        """A request's entries of all the tables that no step changes."""
        config, length = self._config, len(request.prompt_ids)
        by_stage = (stage.entries(request.params, length, config) for stage in config.stages)
        return _step_entries(config, length, request.params) | {name: x for own in by_stage for name, x in own.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._tables[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tables

    def named(self, names: Iterable[str]) -> dict[str, Any]:
        """The tables with these names. Names that no table has are left out."""
        return {name: self._tables[name] for name in names if name in self._tables}

    def slot_tensor(self, slot: int) -> Tensor:
        """The tensor `[slot]`, on the device."""
        return self._slot_numbers[slot : slot + 1]

    def record(
        self, request: Request, stage_state: Mapping[str, Sequence[int]] | None = None, with_history: bool = True
    ) -> Tensor:
        """The record of a request that the config admits, on the device. `stage_state` is as `stage_state` gives it."""
        config, prompt, output, params = self._config, request.prompt_ids, request.tokens, request.params
        entries = _step_entries(config, len(prompt), params) | {
            "lengths": len(prompt) + len(output),
            "finish": int(request.finish),
            "thinking_opened": _thinking_state(config, prompt, output)
            if config.think_start and with_history
            else CLOSED,
        }
        first_state = {name: x for stage in config.user_stages for name, x in stage.first_state(params, prompt).items()}

        words = array("i", array("Q", [request.seed % 2**64]).tobytes()) + self._packed.encode(entries)
        for name, table in self._stage_state.items():
            words.extend(
                stage_state[name] if stage_state and name in stage_state else as_words(first_state[name], table.dtype)
            )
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
        return seed, *self._packed.parts(slot), *state, self["history"][slot]

    def write(self, slot: int, record: Tensor, recount: bool = True) -> None:
        """Fill a slot from a record. Pass `recount=False` if its history and length stay as they are."""
        start = 0
        for part in self._parts(slot):
            piece = record[start : start + len(part)]  # A new request's history is shorter than the table.
            part[: len(piece)].copy_(piece)
            start += len(part)
        self.renew_draft_seeds()
        if recount:
            self._recount(slot, self.history_length(record) or self._config.max_len)

    def rewind(self, slot: int, length: int) -> None:
        """Make the slot a running request of this length. This waits for the device."""
        self["lengths"][slot], self["finish"][slot] = length, Finish.NONE.value
        if self._config.think_start:
            history, prompt_length = self["history"][slot, :length].tolist(), int(self["prompt_lengths"][slot])
            opened = _thinking_state(self._config, history[:prompt_length], history[prompt_length:])
            self["thinking_opened"][slot] = opened
        self.renew_draft_seeds()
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


def _step_entries(config: Config, prompt_length: int, params: SamplingParams) -> dict[str, Any]:
    """A request's entries of the tables that belong to no stage and that no step changes."""
    stop_ids, stop_sequences = stops_of(params)
    stop_entries = _separated(stop_sequences)
    return {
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
        "wants_scores": int(config.entropy or wants_logprobs(params)),
        "logprobs_modes": config.mode_number(params),
    }


def _thinking_state(config: Config, prompt: Sequence[int], output: Sequence[int]) -> int:
    """In the prompt only the last start marker counts, because instructions often mention one without closing it."""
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
