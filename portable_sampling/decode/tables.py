"""The sampler's per-slot tensors, laid out so that one upload and four copies fill a slot."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from ..ops.state import STATE_FIELDS, SlotState
from ..ops.step import FREE, POOLING, Finish
from ..ops.tensors import words_for
from ..ops.thinking import CLOSED, advance, ends_with
from ..registry.selected import Ops
from .config import Config, stops_of
from .delivery.transfer import upload
from .params import SamplingParams

_FLOATS = {"temperature", "top_p", "min_p", "repetition", "frequency", "presence", "bias_values"}
_SEED_WORDS = 2
_ALIGNMENT = 16  # In words. Every table starts on such a boundary.


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _fields(config: Config) -> dict[str, int | None]:
    """The tables of the features that are on: a list's width, or None for one value a slot."""
    c = config

    def feature(on: object, *scalars: str, **lists: int) -> dict[str, int | None]:
        return {**dict.fromkeys(scalars), **lists} if on else {}

    sequence_entries = c.max_stop_sequence_tokens * 3 // 2  # Each has two tokens or more, and a separator.
    words = c.max_bad_word_tokens
    return {
        **feature(True, "lengths", "finish", "prompt_lengths", "max_lengths", "min_lengths", "temperature"),
        **feature(c.cuts, "top_k", "top_p", "min_p"),
        **feature(c.penalties, "repetition", "frequency", "presence"),
        **feature(c.max_logit_bias, "num_bias", bias_ids=c.max_logit_bias, bias_values=c.max_logit_bias),
        **feature(c.max_allowed_token_ids, "num_allowed", allowed_ids=c.max_allowed_token_ids),
        **feature(c.max_stop_token_ids, "num_stop_ids", stop_ids=c.max_stop_token_ids),
        **feature(sequence_entries, "num_stop_entries", stop_sequences=sequence_entries),
        **feature(words, "num_bad_words", bad_word_ids=words, bad_word_offsets=words + 1),
        **feature(c.think_start, "thinking_budgets", "thinking_opened"),
        **feature(c.max_logprob_token_ids, named_ids=c.max_logprob_token_ids),
        **feature(c.logprobs_mode == "processed", "wants_raw"),
    }


class SlotTables:
    """The tensors by name, as the ops call them. A feature that is off has none.

    A *record* is one slot as a flat int32 tensor: its seed, scalars, lists and history. `seen` and `counts` are not in
    it, since the history gives them.
    """

    def __init__(self, ops: Ops, config: Config) -> None:
        self._ops, self._config = ops, config
        fields, slots = _fields(config), config.max_requests

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=ops.device)

        scalars = [name for name, width in fields.items() if width is None]
        widths = {name: width for name, width in fields.items() if width is not None}
        *starts, total = accumulate(map(_aligned, widths.values()), initial=0)
        self._scalars, self._lists = zeros(len(scalars), _aligned(slots))[:, :slots], zeros(slots, total)
        self._offsets = {name: _SEED_WORDS + index for index, name in enumerate(scalars)}
        tables: dict[str, Tensor] = dict(zip(scalars, self._scalars, strict=True))
        for (name, width), start in zip(widths.items(), starts, strict=True):
            tables[name] = self._lists[:, start : start + width]
            self._offsets[name] = _SEED_WORDS + len(scalars) + start
        self._history_offset = _SEED_WORDS + len(scalars) + total

        self._tables = tables | {name: tables[name].view(torch.float32) for name in _FLOATS & tables.keys()}
        self._tables |= {"seeds": zeros(slots, dtype=torch.int64), "history": zeros(slots, config.max_len)}
        if config.penalties:
            self._tables["seen"] = zeros(slots, words_for(config.vocab_size))
            self._tables["counts"] = zeros(slots, config.vocab_size)
        if config.think_start:
            for name in ("think_start", "think_end"):
                self._tables[name] = torch.tensor(getattr(config, name), dtype=torch.int32, device=ops.device)
        self._slot_numbers = torch.arange(slots, device=ops.device)
        self["finish"].fill_(FREE)
        unused = () if config.max_stop_token_ids else ("min_lengths",)
        self.state = SlotState(**self.named(name for name in STATE_FIELDS if name not in unused))

    def __getitem__(self, name: str) -> Tensor:
        return self._tables[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tables

    def get(self, name: str) -> Tensor | None:
        return self._tables.get(name)

    def named(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of the tables that exist."""
        return {name: self._tables[name] for name in names if name in self._tables}

    def slot_tensor(self, slot: int) -> Tensor:
        """`[slot]`, on the device."""
        return self._slot_numbers[slot : slot + 1]

    def record(
        self, prompt: Sequence[int], output: Sequence[int], params: SamplingParams, seed: int, finish: Finish
    ) -> Tensor:
        """The record of a request that the config admits, on the device."""
        words = array("i", [-1]) * self._history_offset
        words[:_SEED_WORDS] = array("i", array("Q", [seed % 2**64]).tobytes())
        for name, value in _values(self._config, prompt, output, params, finish).items():
            if (offset := self._offsets.get(name)) is None:
                continue
            entries = [value] if isinstance(value, int | float) else value
            packed = array("i", array("f" if name in _FLOATS else "i", entries).tobytes())
            words[offset : offset + len(packed)] = packed
        words.extend(prompt)
        words.extend(output)
        return upload(torch.frombuffer(words, dtype=torch.int32), self._ops.device)

    def _parts(self, slot: int) -> tuple[Tensor, ...]:
        seed = self["seeds"][slot : slot + 1].view(torch.int32)
        return seed, self._scalars[:, slot], self._lists[slot], self["history"][slot]

    def write(self, slot: int, record: Tensor) -> None:
        start = 0
        for part in self._parts(slot):
            piece = record[start : start + len(part)]  # A new request's history is shorter than the table.
            part[: len(piece)].copy_(piece)
            start += len(part)
        if self._config.penalties:
            tables = self.named(("history", "prompt_lengths", "lengths", "seen", "counts"))
            self._ops.bincount(self.slot_tensor(slot), **tables)

    def read(self, slot: int) -> Tensor:
        """A copy of the slot's record as it will be once the steps launched so far have run."""
        return torch.cat(self._parts(slot))

    def free(self, slot: int) -> None:
        self["finish"][slot].fill_(FREE)

    def progress(self, record: Tensor) -> tuple[list[int], Finish]:
        """The output and the finish reason in a record. This waits for the device."""
        host = record.cpu()
        prompt_length, length, finish = (int(host[self._offsets[n]]) for n in ("prompt_lengths", "lengths", "finish"))
        return host[self._history_offset :][prompt_length:length].tolist(), Finish(finish)


def _values(
    config: Config, prompt: Sequence[int], output: Sequence[int], params: SamplingParams, finish: Finish
) -> dict[str, Any]:
    p, bias, allowed = params, params.logit_bias or {}, params.allowed_token_ids or ()
    stop_ids, stop_sequences = stops_of(p)
    stop_entries = [entry for sequence in stop_sequences for entry in (*sequence, -1)]
    return {
        "lengths": len(prompt) + len(output),
        "finish": int(finish),
        "prompt_lengths": len(prompt),
        "max_lengths": POOLING if p.pooling else config.max_length(len(prompt), p),
        "min_lengths": min(len(prompt) + p.min_tokens, config.max_len),
        "temperature": p.temperature,
        "top_k": p.top_k if p.top_k < config.vocab_size else 0,
        "top_p": p.top_p,
        "min_p": p.min_p,
        "repetition": p.repetition_penalty,
        "frequency": p.frequency_penalty,
        "presence": p.presence_penalty,
        "num_bias": len(bias),
        "bias_ids": list(bias),
        "bias_values": list(bias.values()),
        "num_allowed": len(allowed),
        "allowed_ids": allowed,
        "num_stop_ids": len(stop_ids),
        "stop_ids": stop_ids,
        "num_stop_entries": len(stop_entries),
        "stop_sequences": stop_entries,
        "num_bad_words": len(p.bad_words),
        "bad_word_ids": list(chain(*p.bad_words)),
        "bad_word_offsets": list(accumulate(map(len, p.bad_words), initial=0)),
        "thinking_budgets": -1 if p.thinking_budget is None else min(p.thinking_budget, config.max_len),
        "thinking_opened": CLOSED if p.thinking_budget is None else _thinking_state(config, prompt, output),
        "named_ids": p.logprob_token_ids,
        "wants_raw": int(p.logprobs_mode == "raw"),
    }


def _thinking_state(config: Config, prompt: Sequence[int], output: Sequence[int]) -> int:
    """In the prompt the last start marker counts, since instructions often mention one without closing it."""
    start, end, opened = config.think_start, config.think_end, CLOSED
    made: list[int] = []
    for token in chain(prompt, output):
        made.append(token)
        if token in (start[-1], end[-1]):
            opened = advance(opened, made, start, end)
            if opened >= 0 and len(made) <= len(prompt) and ends_with(made, start):
                opened = len(made)
    return opened
