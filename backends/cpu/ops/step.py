"""The ops around `sample` that make a whole decode step."""

import torch

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.step import POOLING, Finish
from portable_sampling.ops.thinking import CLOSED

from ..native.functions import native
from ..native.kernels import LaunchSpec, kernel
from ..native.views import IndexMatrix, Indices, IntMatrix, Ints, LongMatrix, Longs
from ..rows.requests import NONE, PATH, ends_with, is_listed, pad_run, path_to, rows_of, run_of, slot_of
from .history import append

_RUNNING, _STOP, _LENGTH, _ERROR = map(int, (Finish.NONE, Finish.STOP, Finish.LENGTH, Finish.ERROR))
_REPETITION = int(Finish.REPETITION)


@native
def _slot_of_request(slots: Indices, row_starts: Indices, request: int, finish: Ints) -> int:
    """Its first row names it. NONE for padding and for a free slot."""
    start, num_rows = rows_of(row_starts, request, len(slots))
    slot = slot_of(slots, start, len(finish)) if num_rows else NONE
    return slot if slot != NONE and finish[slot] >= 0 else NONE


@native
def _room(length: int, max_length: int, capacity: int) -> int:
    return max(min(max_length, capacity) - length, 0) if length >= 0 else 0


@native
def _drafts_of(
    drafts: IndexMatrix, row_starts: Indices, parents: IndexMatrix, request: int, vocab_size: int
) -> Indices:
    """A request's drafts, up to the end of a chain."""
    if not drafts.given:
        return row_starts[:0]
    return drafts[request] if parents.given else run_of(drafts[request], vocab_size)


def _by_row(given: Arguments, *names: str) -> LaunchSpec:
    return LaunchSpec(results=dict.fromkeys(names, (torch.int64, given["slots"].shape)), scratch=PATH)


@kernel(lambda given: _by_row(given, "input_ids", "positions", "live"))
def gather_inputs(
    slots: Indices,
    history: IntMatrix,
    lengths: Ints,
    max_lengths: Ints,
    finish: Ints,
    vocab_size: int,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    input_ids: Longs,
    positions: Longs,
    live: Longs,
    scratch: Ints,
) -> None:
    for at in range(len(slots)):
        input_ids[at], positions[at], live[at] = 0, 0, NONE
    for request in range(len(drafts) if drafts.given else len(slots)):
        slot = _slot_of_request(slots, row_starts, request, finish)
        if slot == NONE or finish[slot] != _RUNNING:
            continue
        start, num_rows = rows_of(row_starts, request, len(slots))
        made, run = history[slot][: lengths[slot]], _drafts_of(drafts, row_starts, parents, request, vocab_size)
        room = _room(lengths[slot], max_lengths[slot], history.width)
        if room and not (len(made) and 0 <= made[len(made) - 1] < vocab_size):
            finish[slot] = _ERROR
            continue
        for step in range(min(num_rows, len(run) + 1)):
            before = path_to(run, parents[request], step, vocab_size, scratch) if parents.given else run[:step]
            if len(before) >= room or (step and not len(before)):
                continue
            at, token = start + step, run[step - 1] if step else made[len(made) - 1]
            if slots[at] == slot:
                input_ids[at], positions[at], live[at] = token, len(made) + len(before) - 1, slot


@native
def _ends_with_any(made: Ints, drafts: Indices, entries: Ints, floor: int) -> bool:
    """`entries` are sequences, with negative numbers between them."""
    start = 0
    for end in range(len(entries) + 1):
        if end == len(entries) or entries[end] < 0:
            if start < end and ends_with(made, drafts, entries[start:end], floor):
                return True
            start = end + 1
    return False


@native
def _advance_thinking(opened: int, made: Ints, drafts: Indices, start: Ints, end: Ints, close: Ints) -> int:
    """`thinking.advance`, for the text's last token."""
    if opened >= 0:
        return CLOSED if ends_with(made, drafts, end, opened) or _ends_with_any(made, drafts, close, opened) else opened
    return len(made) + len(drafts) if ends_with(made, drafts, start, 0) else opened


@native
def _forced_token(opened: int, budget: int, made: Ints, drafts: Indices, end: Ints) -> int:
    if opened < 0 or budget < 0 or len(made) + len(drafts) - opened < budget:
        return NONE
    begun = len(end) - 1
    while begun and not ends_with(made, drafts, end[:begun], opened):
        begun -= 1
    return int(end[begun])


@kernel(lambda given: _by_row(given, "live", "positions", "forced"))
def begin_step(
    slots: Indices,
    history: IntMatrix,
    lengths: Ints,
    max_lengths: Ints,
    finish: Ints,
    vocab_size: int,
    drafts: IndexMatrix,
    row_starts: Indices,
    parents: IndexMatrix,
    thinking_budgets: Ints,
    thinking_opened: Ints,
    think_start: Ints,
    think_end: Ints,
    think_close: Ints,
    live: Longs,
    positions: Longs,
    forced: Longs,
    scratch: Ints,
) -> None:
    for at in range(len(slots)):
        live[at], positions[at], forced[at] = NONE, 0, NONE
    for request in range(len(drafts) if drafts.given else len(slots)):
        slot = _slot_of_request(slots, row_starts, request, finish)
        if slot == NONE or finish[slot] != _RUNNING:
            continue
        start, num_rows = rows_of(row_starts, request, len(slots))
        made, run = history[slot][: lengths[slot]], _drafts_of(drafts, row_starts, parents, request, vocab_size)
        opened, budget = (thinking_opened[slot], thinking_budgets[slot]) if think_end.given else (CLOSED, NONE)
        room, at_root = _room(lengths[slot], max_lengths[slot], history.width), opened
        for step in range(min(num_rows, len(run) + 1)):
            before = path_to(run, parents[request], step, vocab_size, scratch) if parents.given else run[:step]
            if len(before) >= room or (step and not len(before)):
                continue
            if step and budget >= 0:
                # A chain goes on from the row before, and a tree begins again at its root.
                opened, known = (at_root, 0) if parents.given else (opened, step - 1)
                for depth in range(known, len(before)):
                    opened = _advance_thinking(opened, made, before[: depth + 1], think_start, think_end, think_close)
            if slots[start + step] == slot:
                live[start + step], positions[start + step] = slot, len(made) + len(before)
                forced[start + step] = _forced_token(opened, budget, made, before, think_end)


def _end_spec(given: Arguments) -> LaunchSpec:
    shape = given["tokens"].shape
    by_request = torch.int32, shape[:1]
    results = {"emitted": (torch.int64, shape), "num_emitted": by_request, "reasons": by_request}
    return LaunchSpec(results=results, scratch=given["finish"].shape[0])


@kernel(_end_spec)
def end_step(
    slots: Indices,
    tokens: IndexMatrix,
    history: IntMatrix,
    lengths: Ints,
    max_lengths: Ints,
    finish: Ints,
    vocab_size: int,
    row_starts: Indices,
    stop_ids: IntMatrix,
    num_stop_ids: Ints,
    stop_sequences: IntMatrix,
    num_stop_entries: Ints,
    prompt_lengths: Ints,
    min_lengths: Ints,
    seen: IntMatrix,
    counts: IntMatrix,
    thinking_opened: Ints,
    think_start: Ints,
    think_end: Ints,
    think_close: Ints,
    stops_while_thinking: Ints,
    pooled: bool,
    repeated_after: Ints,
    emitted: LongMatrix,
    num_emitted: Ints,
    reasons: Ints,
    scratch: Ints,
) -> None:
    first_request = scratch  # By slot. Only the entries of this step's slots are written and read.
    for request in range(len(tokens) - 1, -1, -1):
        slot = _slot_of_request(slots, row_starts, request, finish)
        if slot != NONE:
            first_request[slot] = request
    for request in range(len(tokens)):
        slot, count = _slot_of_request(slots, row_starts, request, finish), 0
        if slot != NONE and first_request[slot] != request:
            slot = NONE
        if slot != NONE and finish[slot] == _RUNNING:
            room, stopped = _room(lengths[slot], max_lengths[slot], history.width), False
            run = run_of(tokens[request], vocab_size)[:room]
            until_repeated = repeated_after[request] if repeated_after.given else 0
            if until_repeated > 0:
                run = run[:until_repeated]
            while count < len(run) and not stopped:
                token = run[count]
                emitted[request][count], count = token, count + 1
                append(slot, token, history, lengths, seen, counts)
                made = history[slot][: lengths[slot]]
                if thinking_opened.given:
                    opened = _advance_thinking(
                        thinking_opened[slot], made, run[:0], think_start, think_end, think_close
                    )
                    thinking_opened[slot] = opened
                    if stops_while_thinking.given and stops_while_thinking[slot] == 0 and 0 <= opened < len(made):
                        continue
                stopped = stop_ids.given and is_listed(stop_ids[slot][: num_stop_ids[slot]], token)
                if stop_sequences.given and len(made) > min_lengths[slot]:
                    entries = stop_sequences[slot][: num_stop_entries[slot]]
                    stopped |= _ends_with_any(made, run[:0], entries, prompt_lengths[slot])
            if max_lengths[slot] == POOLING:
                finish[slot] = _STOP if pooled else _ERROR
            elif stopped:
                finish[slot] = _STOP
            elif count == room:
                finish[slot] = _LENGTH
            elif count == 0:
                finish[slot] = _ERROR
            elif count == until_repeated:
                finish[slot] = _REPETITION
        num_emitted[request] = pad_run(emitted[request], count)
        reasons[request] = _RUNNING if slot == NONE else finish[slot]
