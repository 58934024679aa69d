"""Cutting each run at its stop or limit, recording it, and finishing the request: one warp per request."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import step

from ...collect import implements
from ..common.blocks import needs_job_loop, own_jobs
from ..common.drafts import request_rows
from ..common.launch import Runtime, index, index_matrix, kernel, matrix, optional_index, optional_matrix
from ..common.scalars import MAX_INT, list_length, read_below, read_index, row_of
from .suffix_matching import LANES, advance_lanes, markers, room_of, run_length, sequence_start

_SEARCH = constexpr(256)
_POOLING = constexpr(step.POOLING)
_NONE = constexpr(step.Finish.NONE.value)
_STOP = constexpr(step.Finish.STOP.value)
_LENGTH = constexpr(step.Finish.LENGTH.value)
_REPETITION = constexpr(step.Finish.REPETITION.value)
_ERROR = constexpr(step.Finish.ERROR.value)


@implements
def end_step(
    runtime: Runtime,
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
    def table(given: Tensor | None) -> Tensor:
        """An absent feature has a width of 0, and its pointers are never read."""
        return lengths if given is None else given

    requests = tokens.shape[0]
    emitted = runtime.empty(torch.int64, *tokens.shape)
    num_emitted, reasons = runtime.empty(torch.int32, requests), runtime.empty(torch.int32, requests)
    runtime.launch(
        _end_runs,
        requests,
        markers(think_start, think_end, think_close, lengths),
        slots=index(slots),
        num_rows=slots.shape[0],
        starts=optional_index(row_starts, lengths),
        runs=index_matrix(tokens),
        num_slots=history.shape[0],
        history=matrix(history),
        lengths=lengths,
        max_lengths=max_lengths,
        finish=finish,
        vocab=vocab_size,
        stop_ids=optional_matrix(stop_ids, lengths),
        num_stops=table(num_stop_ids),
        sequences=optional_matrix(stop_sequences, lengths),
        num_entries=table(num_stop_entries),
        prompt_lengths=table(prompt_lengths),
        min_lengths=table(min_lengths),
        seen=optional_matrix(seen, lengths),
        counts=table(counts),
        counts_stride=0 if counts is None else counts.stride(0),
        opened_at=table(thinking_opened),
        stops_inside=table(stops_while_thinking),
        has_stops_inside=int(stops_while_thinking is not None),
        pooling_reason=(_STOP if pooled else _ERROR).value,
        repeated_after=optional_index(repeated_after, lengths),
        emitted=emitted,
        num_emitted=num_emitted,
        reasons=reasons,
        # The second variant is worth its compilation only on a GPU, where the draw itself is as short as this kernel.
        ONE_TOKEN=runtime.simt and row_starts is None and tokens.shape[1] == 1,
        LOOPS=needs_job_loop(runtime, requests),
    )
    return emitted, num_emitted, reasons


@triton.jit
def _earlier_mentions(
    slot: tensor,
    request: tensor,
    slots: tensor,
    slot_step: tensor,
    num_rows: tensor,
    starts: tensor,
    start_step: tensor,
) -> tensor:
    """More than 0 if a request before this one names the same slot. It reads nothing that the kernel writes."""
    mentions = 0
    for done in range(0, request, _SEARCH):
        other = tl.minimum(done + tl.arange(0, _SEARCH), request - 1)
        first, owned = other, num_rows - other
        if start_step != 0:
            first, owned = request_rows(starts, start_step, other, num_rows)
        named = read_index(slots, slot_step, tl.minimum(first, num_rows - 1))
        mentions += tl.sum(tl.where((owned > 0) & (named == slot), 1, 0))
    return mentions


@triton.jit
def _is_stop_id(token: tensor, stop_ids: tensor, num_stop_ids: tensor) -> tensor:
    stops = tl.zeros((LANES,), tl.int32)
    for at in range(num_stop_ids):
        stops = tl.where(token == tl.load(stop_ids + at), 1, stops)
    return stops


@triton.jit
def _first_stop_id(run: tensor, step: tensor, count: tensor, stop_ids: tensor, num_stop_ids: tensor) -> tensor:
    """The place of the first stop id among the run's `count` tokens, or else `count`."""
    found = count
    for first in range(0, count, LANES):
        lane = tl.minimum(first + tl.arange(0, LANES), count - 1)
        stops = _is_stop_id(tl.load(run + lane * step), stop_ids, num_stop_ids)
        found = tl.minimum(found, tl.min(tl.where(stops != 0, lane, count)))
    return found


@triton.jit
def _count_tokens(run: tensor, step: tensor, count: tensor, seen: tensor, counts: tensor) -> None:
    """A bit is added once, by its token's first lane, so adding does what `atomic_or` would."""
    for first in range(0, count, LANES):
        lane = first + tl.arange(0, LANES)
        token = tl.load(run + tl.minimum(lane, count - 1) * step)
        missing = tl.where(lane < count, (1 << (token & 31)) & ~tl.load(seen + (token >> 5)), 0)
        for earlier in range(count - 1):
            missing = tl.where((lane > earlier) & (token == tl.load(run + earlier * step)), 0, missing)
        tl.atomic_add(seen + (token >> 5), missing, mask=lane < count, sem="relaxed")
        tl.atomic_add(counts + token, tl.where(lane < count, 1, 0), mask=lane < count, sem="relaxed")


@kernel()
def _end_runs(
    jobs: tensor,
    slots: tensor,
    slot_step: tensor,
    num_rows: tensor,
    starts: tensor,
    start_step: tensor,
    runs: tensor,
    run_step: tensor,
    run_stride: tensor,
    width: tensor,
    num_slots: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    lengths: tensor,
    max_lengths: tensor,
    finish: tensor,
    vocab: tensor,
    stop_ids: tensor,
    stop_stride: tensor,
    max_stops: tensor,
    num_stops: tensor,
    sequences: tensor,
    sequence_stride: tensor,
    max_entries: tensor,
    num_entries: tensor,
    prompt_lengths: tensor,
    min_lengths: tensor,
    seen: tensor,
    seen_stride: tensor,
    seen_words: tensor,
    counts: tensor,
    counts_stride: tensor,
    opened_at: tensor,
    stops_inside: tensor,
    has_stops_inside: tensor,
    start: tensor,
    start_size: tensor,
    end: tensor,
    end_size: tensor,
    close: tensor,
    close_size: tensor,
    pooling_reason: tensor,
    repeated_after: tensor,
    repeated_step: tensor,
    emitted: tensor,
    num_emitted: tensor,
    reasons: tensor,
    ONE_TOKEN: constexpr,
    LOOPS: constexpr,
) -> None:
    if ONE_TOKEN:  # In a step without drafts, these constants fold every loop over a run away.
        start_step, width = 0, 1
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for request in range(tl.program_id(0), jobs_end, jobs_step):
        first, owned, slot, reason, count = request, num_rows - request, -1, -1, 0
        if start_step != 0:
            first, owned = request_rows(starts, start_step, request, num_rows)
        if owned > 0:
            slot = read_below(slots, slot_step, first, num_slots)
        if slot >= 0:
            mentions = _earlier_mentions(slot, request, slots, slot_step, num_rows, starts, start_step)
            if mentions == 0:
                reason = tl.load(finish + slot)
        run = row_of(runs, run_stride * run_step, request)

        length = 0
        if reason == _NONE:
            length, max_length = tl.load(lengths + slot), tl.load(max_lengths + slot)
            room = room_of(length, max_length, max_len)
            count = tl.minimum(run_length(run, run_step, width, vocab), room)
            unstopped = tl.where(count > 0, _NONE, _ERROR)
            if repeated_step != 0:
                until_repeated = tl.load(repeated_after + request)
                is_repeated = (until_repeated > 0) & (until_repeated <= count)
                count, unstopped = (
                    tl.where(is_repeated, until_repeated, count),
                    tl.where(is_repeated, _REPETITION, unstopped),
                )
            first_stop, used = count, list_length(num_entries, slot, max_entries)
            num_stop_ids = list_length(num_stops, slot, max_stops)
            # Most requests have neither stop sequences nor thinking, and they skip the long set-up of this loop.
            if (used > 0) | (end_size > 0):
                past, opened = row_of(history, history_stride, slot), 0
                for done in range(0, count, LANES):
                    lane = tl.minimum(done + tl.arange(0, LANES), count - 1)
                    token = tl.load(run + lane * run_step)
                    stops = _is_stop_id(token, row_of(stop_ids, stop_stride, slot), num_stop_ids)
                    if used > 0:
                        entries, last = row_of(sequences, sequence_stride, slot), length + lane
                        begins = sequence_start(past, length, run, run_step, count, last, entries, used)
                        in_output = begins >= tl.maximum(tl.load(prompt_lengths + slot), 0)
                        stops = tl.where(in_output & (last >= tl.load(min_lengths + slot)), 1, stops)
                    if (end_size > 0) & (first_stop == count):
                        if done == 0:
                            opened = tl.load(opened_at + slot)
                        opened, states = advance_lanes(
                            past, length, run, run_step, count, done, opened,
                            start, start_size, end, end_size, close, close_size,
                        )  # fmt: skip
                        ignores = (has_stops_inside != 0) & (tl.load(stops_inside + slot) == 0)
                        inside = tl.where((states >= 0) & (states <= length + lane), 1, 0)
                        stops = tl.where(inside * tl.where(ignores, 1, 0) != 0, 0, stops)
                        final = tl.min(tl.where(stops != 0, lane, tl.minimum(done + LANES, count) - 1))
                        tl.store(opened_at + slot, tl.min(tl.where(lane == final, states, MAX_INT)))
                    first_stop = tl.minimum(first_stop, tl.min(tl.where(stops != 0, lane, count)))
            elif num_stop_ids > 0:
                first_stop = _first_stop_id(run, run_step, count, row_of(stop_ids, stop_stride, slot), num_stop_ids)
            stopped = first_stop < count
            count = tl.minimum(tl.where(stopped, first_stop + 1, count), width)
            reason = tl.where(stopped, _STOP, tl.where(count == room, _LENGTH, unstopped))
            reason = tl.where(max_length == _POOLING, pooling_reason, reason)
            if seen_words != 0:
                own_seen, own_counts = row_of(seen, seen_stride, slot), row_of(counts, counts_stride, slot)
                _count_tokens(run, run_step, count, own_seen, own_counts)
            tl.store(lengths + slot, length + count)
            tl.store(finish + slot, reason)

        for column in range(0, width, LANES):
            columns = column + tl.arange(0, LANES)
            kept = tl.where(columns < count, tl.load(run + tl.minimum(columns, width - 1) * run_step), -1)
            tl.store(emitted + request * width + columns, kept.to(tl.int64), mask=columns < width)
            if column < count:
                tl.store(row_of(history, history_stride, slot) + length + columns, kept, mask=columns < count)
        tl.store(num_emitted + request, count)
        tl.store(reasons + request, tl.maximum(reason, 0))
