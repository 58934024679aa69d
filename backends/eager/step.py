"""The ops around `sample` that make a whole decode step."""

from typing import NamedTuple

import torch
from torch import Tensor

from portable_sampling.batched.drafts import ancestors, draft_runs, owners
from portable_sampling.batched.integers import arange, leading
from portable_sampling.batched.slots import first_slots, rows_of, without_repeats
from portable_sampling.ops.rows import in_vocabulary
from portable_sampling.ops.step import FREE, POOLING, Finish

from ..collect import implements
from .history import post_update
from .host_or_device import idle
from .suffix_matching import Markers, completes_sequence, next_of_end, thinking_states, window
from .tables import pick, tally


class _Standing(NamedTuple):
    """Where some slots stand. `slots` is safe to index with, and the rest are columns."""

    slots: Tensor
    finish: Tensor
    length: Tensor
    room: Tensor


def _standing(slots: Tensor, history: Tensor, lengths: Tensor, max_lengths: Tensor, finish: Tensor) -> _Standing:
    safe = slots.long().clamp(0, history.shape[0] - 1)
    reason, length = finish[safe].masked_fill(safe != slots, FREE)[:, None], lengths[safe].long()[:, None]
    room = (max_lengths[safe].clamp(max=history.shape[1])[:, None] - length).clamp(min=0)
    return _Standing(safe, reason, length, room * ((length >= 0) & (reason == Finish.NONE.value)))


def _rows_in_use(
    slots: Tensor,
    room: Tensor,
    vocab_size: int,
    drafts: Tensor | None,
    row_starts: Tensor | None,
    parents: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: whether it can yield a token, how many drafts come before it, and drafts that begin with those."""
    if drafts is None or row_starts is None:
        return room > 0, torch.zeros_like(room), room[:, :0]
    request, step, _ = owners(row_starts, slots.shape[0])
    own = (rows_of(first_slots(slots, row_starts), request) == slots)[:, None]
    if parents is not None:
        path = ancestors(drafts, parents, vocab_size, request, step)
        depth = (path >= 0).sum(1, keepdim=True)
        return own & ((step[:, None] == 0) | (depth > 0)) & (depth < room), depth, path
    run, step = rows_of(draft_runs(drafts, vocab_size), request), step[:, None]
    return own & (step >= 0) & (step < room) & (step <= (run >= 0).sum(1, keepdim=True)), step.clamp(min=0), run


def _filled(slots: Tensor, value: int) -> Tensor:
    return torch.full_like(slots, value, dtype=torch.int64)


@implements
def gather_inputs(
    slots: Tensor,
    history: Tensor,
    lengths: Tensor,
    max_lengths: Tensor,
    finish: Tensor,
    vocab_size: int,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if history.shape[0] == 0:
        return _filled(slots, 0), _filled(slots, 0), _filled(slots, -1)
    own = _standing(slots, history, lengths, max_lengths, finish)
    live, step, run = _rows_in_use(slots, own.room, vocab_size, drafts, row_starts, parents)
    inputs = window(history, own.slots, own.length, run, 1)
    has_input = (own.length > 0) & in_vocabulary(inputs[:, :1], vocab_size)
    finish.masked_fill_(tally(own.slots[None], (live & ~has_input).T, finish.shape[0])[0] > 0, Finish.ERROR.value)
    token, position, live = pick(inputs, step), own.length + step - 1, live & has_input
    return (token * live)[:, 0], (position * live)[:, 0], own.slots.masked_fill(~live[:, 0], -1)


@implements
def begin_step(
    slots: Tensor,
    history: Tensor,
    lengths: Tensor,
    max_lengths: Tensor,
    finish: Tensor,
    vocab_size: int,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    thinking_budgets: Tensor | None = None,
    thinking_opened: Tensor | None = None,
    think_start: Tensor | None = None,
    think_end: Tensor | None = None,
    think_close: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    forced = _filled(slots, -1)
    if history.shape[0] == 0:
        return _filled(slots, -1), _filled(slots, 0), forced
    own = _standing(slots, history, lengths, max_lengths, finish)
    live, step, run = _rows_in_use(slots, own.room, vocab_size, drafts, row_starts, parents)
    position = (own.length + step) * live
    if thinking_budgets is not None and thinking_opened is not None:
        assert think_start is not None and think_end is not None
        budget, markers = thinking_budgets[own.slots, None], Markers(think_start, think_end, think_close)
        if not idle(limited := live & (budget >= 0)):
            tokens = window(history, own.slots, own.length, run, markers.reach())
            opened = pick(thinking_states(thinking_opened[own.slots, None].long(), tokens, own.length, markers), step)
            tail = pick(tokens, markers.reach() + step - len(think_end) + arange(len(think_end), step))
            spent = limited & (opened >= 0) & (position - opened >= budget)
            forced = next_of_end(tail, position - opened, think_end).masked_fill(~spent[:, 0], -1)
    return own.slots.masked_fill(~live[:, 0], -1), position[:, 0], forced


def _assign(table: Tensor, slots: Tensor, values: Tensor, changes: Tensor) -> None:
    """Adds differences, so the padding that shares a clamped slot with a request cannot undo its write."""
    table.index_add_(0, slots, (values[:, 0].int() - table[slots]) * changes[:, 0])


@implements
def end_step(
    slots: Tensor,
    tokens: Tensor,
    history: Tensor,
    lengths: Tensor,
    max_lengths: Tensor,
    finish: Tensor,
    vocab_size: int,
    row_starts: Tensor | None = None,
    stop_ids: Tensor | None = None,
    num_stop_ids: Tensor | None = None,
    stop_sequences: Tensor | None = None,
    num_stop_entries: Tensor | None = None,
    prompt_lengths: Tensor | None = None,
    min_lengths: Tensor | None = None,
    seen: Tensor | None = None,
    counts: Tensor | None = None,
    thinking_opened: Tensor | None = None,
    think_start: Tensor | None = None,
    think_end: Tensor | None = None,
    think_close: Tensor | None = None,
    stops_while_thinking: Tensor | None = None,
    pooled: bool = False,
    repeated_after: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if history.shape[0] == 0:
        nothing = history.new_zeros(tokens.shape[0])
        return _filled(tokens, -1), nothing, nothing.clone()
    if row_starts is not None or slots.shape[0] != tokens.shape[0]:
        slots = first_slots(slots, arange(tokens.shape[0] + 1, slots) if row_starts is None else row_starts)
    slots = without_repeats(slots)
    own = _standing(slots, history, lengths, max_lengths, finish)
    run, step = tokens.long(), arange(tokens.shape[1], tokens)
    valid = leading(in_vocabulary(run, vocab_size)) & (step < own.room)
    if repeated_after is not None:
        valid = valid & ((step < repeated_after[:, None]) | (repeated_after[:, None] <= 0))

    stops = torch.zeros_like(valid)
    if stop_ids is not None and num_stop_ids is not None:
        in_use = arange(stop_ids.shape[1], run) < num_stop_ids[own.slots, None]
        stops = ((run[:, :, None] == stop_ids[own.slots, None]) & in_use[:, None]).any(2)
    if stop_sequences is not None and num_stop_entries is not None:
        assert prompt_lengths is not None and min_lengths is not None
        if not idle((used := num_stop_entries[own.slots]) > 0):
            floor = prompt_lengths[own.slots, None]
            matches = completes_sequence(history, own.slots, own.length, run, stop_sequences, used, floor)
            stops = stops | (matches & (own.length + step >= min_lengths[own.slots, None]))
    states = None
    if thinking_opened is not None and think_start is not None and think_end is not None:
        markers = Markers(think_start, think_end, think_close)
        recent = window(history, own.slots, own.length, run, markers.reach())
        states = thinking_states(thinking_opened[own.slots, None].long(), recent, own.length, markers)
        if stops_while_thinking is not None:
            inside = (states[:, 1:] >= 0) & (states[:, 1:] <= own.length + step)
            stops = stops & ~(inside & (stops_while_thinking[own.slots, None] == 0))
    stops = stops & valid
    emitted = valid & (stops.cumsum(1, dtype=torch.int32) == stops)
    count = emitted.sum(1, keepdim=True, dtype=torch.int32)

    reason = (count == 0).int() * Finish.ERROR.value
    if repeated_after is not None:
        reason.masked_fill_((count == repeated_after[:, None]) & (count > 0), Finish.REPETITION.value)
    reason.masked_fill_(count == own.room, Finish.LENGTH.value)
    reason.masked_fill_(stops.any(1, keepdim=True), Finish.STOP.value)
    reason.masked_fill_(max_lengths[own.slots, None] == POOLING, (Finish.STOP if pooled else Finish.ERROR).value)
    running = own.finish == Finish.NONE.value
    if thinking_opened is not None and states is not None:
        _assign(thinking_opened, own.slots, pick(states, count), running)
    _assign(finish, own.slots, reason, running)
    post_update(slots, run, count[:, 0], history, lengths, seen, counts)
    return run.masked_fill(~emitted, -1), count[:, 0], torch.where(running, reason, own.finish.clamp(min=0))[:, 0]
