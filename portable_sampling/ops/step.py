"""The ops that surround `sample` in a decode step.

`gather_inputs` gives the model its inputs, `begin_step` finds each row's position, and `end_step` records the new
tokens.
"""

import enum
import functools
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated

import torch
from torch import Tensor

from . import tensors as t
from .catalog import Arguments, op
from .history import post_update
from .rows import example_ids, listed, paths_of, request_rows, run_of
from .tensors import Layout
from .thinking import MAX_CLOSE_ENTRIES, MAX_MARKER_TOKENS, advance, ends_with, forced_token, is_inside

StopSequences = Annotated[Tensor, Layout("R sequence_entries", torch.int32)]
ThinkStart = Annotated[Tensor, Layout("start_tokens", torch.int32)]
ThinkEnd = Annotated[Tensor, Layout("end_tokens", torch.int32)]
ThinkClose = Annotated[Tensor, Layout("close_entries", torch.int32)]
ByRequest = Annotated[Tensor, Layout("B", torch.int32)]
Runs = Annotated[Tensor, Layout("B S+1", *t.INDEX_DTYPES)]

FREE = -1  # In `finish`: no request holds the slot.
POOLING = 0  # In `max_lengths`: the request makes no tokens.

_DRAFTS = ("drafts", "row_starts")
_THINKING = ("thinking_budgets", "thinking_opened", "think_start", "think_end")


class Finish(enum.IntEnum):
    """Why a request ended."""

    NONE = 0  #: It has not ended.
    STOP = 1  #: It produced a stop token or sequence, `Sampler.finish` ended it, or it got its pooling result.
    LENGTH = 2  #: It reached `max_tokens`, `max_length` or `max_len`.
    ERROR = 3  #: Every token was banned, the model had no input to read, or a pooling request got no result.
    REPETITION = 4  #: Its output ended in the repetition that `repetition_stop` describes.


def vocab_size_rule(given: Arguments) -> None:
    if not 1 <= given["vocab_size"] <= t.MAX_VOCAB:
        raise ValueError(f"vocab_size must be from 1 to {t.MAX_VOCAB}, not {given['vocab_size']}")
    if given["history"].shape[1] == 0:
        raise ValueError("history needs room for at least one token")


def _rule(given: Arguments) -> None:
    vocab_size_rule(given)
    for name in ("think_start", "think_end"):
        if (marker := given.get(name)) is not None and not 1 <= marker.shape[0] <= MAX_MARKER_TOKENS:
            raise ValueError(f"{name} has {marker.shape[0]} tokens; the limit is 1 to {MAX_MARKER_TOKENS}")
    for name in ("think_close", "stops_while_thinking"):
        if given.get(name) is not None and given.get("think_end") is None:
            raise ValueError(f"{name} also needs think_start and think_end")
    if (close := given.get("think_close")) is not None and close.shape[0] > MAX_CLOSE_ENTRIES:
        raise ValueError(f"think_close has {close.shape[0]} entries; the limit is {MAX_CLOSE_ENTRIES}")


def _end_rule(given: Arguments) -> None:
    _rule(given)
    if (counts := given.get("counts")) is not None and counts.shape[1] != given["vocab_size"]:
        raise ValueError(f"counts has {counts.shape[1]} tokens, but vocab_size is {given['vocab_size']}")


def _ints(*values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _example(vocab_size: int) -> Arguments:
    """Extend `examples.batch`. Slot 2 is forced out of a thinking block, a draft opens one in 0, and 1 has finished."""
    ids = functools.partial(example_ids, vocab_size)
    return {
        "vocab_size": vocab_size,
        "drafts": torch.cat([ids([[3, 4], [2, 2]]), _ints(*[[-1, -1]] * 3)]).long(),
        "max_lengths": _ints(5, 8, 8, 8),
        "finish": _ints(0, Finish.STOP, 0, 0),
        "thinking_budgets": _ints(0, -1, 2, 1),
        "thinking_opened": _ints(-1, -1, 2, 5),
        "think_start": ids([2, 2]),
        "think_end": ids([3, 5]),
        "think_close": torch.cat([ids([7, 7]), _ints(-1), ids([4])]),
    }


def _end_example(vocab_size: int) -> Arguments:
    """Eight requests, with a slot each.

    The first stops after its thinking block, and the second on a sequence. That sequence begins in the third one's
    prompt, and comes too early for the fourth. The fifth stops inside a new block, and the sixth closes a block and
    fills up. The seventh is a pooling request, and the last has finished.
    """
    ids = functools.partial(example_ids, vocab_size)
    return _example(vocab_size) | {
        "slots": torch.tensor([*range(7), 6, 7]),
        "row_starts": torch.tensor([*range(7), 8, 9]),
        "tokens": ids([[3, 5, 9], *[[6, 1, 1]] * 3, [8, 9, 1], *[[4, 1, 1]] * 3]).long(),
        "history": ids([[1, 6, 2, 0, 0, 0, 0, 0]] * 8),
        "lengths": _ints(*[3] * 8),
        "prompt_lengths": _ints(2, 2, 3, 2, 2, 2, 3, 2),
        "min_lengths": _ints(0, 3, 0, 4, 0, 0, 0, 0),
        "max_lengths": _ints(8, 8, 8, 8, 8, 5, POOLING, 8),
        "finish": _ints(*[0] * 7, Finish.STOP),
        "stop_ids": ids([[3, 9, 1]] * 8),
        "num_stop_ids": _ints(*[2] * 8),
        "stop_sequences": torch.cat([ids([7, 7]), _ints(-1), ids([2, 6])]).repeat(8, 1),
        "num_stop_entries": _ints(*[5] * 8),
        "seen": torch.zeros((8, t.words_for(vocab_size)), dtype=torch.int32),
        "counts": torch.zeros((8, vocab_size), dtype=torch.int32),
        "thinking_opened": _ints(2, -1, -1, -1, -1, 2, -1, -1),
        "think_start": ids([8]),
        "stops_while_thinking": _ints(0, *[1] * 7),
        "pooled": True,
        "repeated_after": _ints(0, 1, 2, 0, 3, 3, 0, 1),
    }


def _requests(slots: Tensor, row_starts: Tensor | None, finish: Tensor) -> Iterator[tuple[int, range, int]]:
    """Yield (request, its rows, its slot) for each request that is not padding. Its first row names its slot."""
    starts = torch.arange(len(slots) + 1) if row_starts is None else row_starts
    for request, rows in enumerate(request_rows(starts, len(slots))):
        if rows and 0 <= (slot := int(slots[rows[0]])) < len(finish) and finish[slot] >= 0:
            yield request, rows, slot


def _room(slot: int, history: Tensor, lengths: Tensor, max_lengths: Tensor) -> int:
    """How many more tokens the slot may take."""
    length = int(lengths[slot])
    return max(min(int(max_lengths[slot]), history.shape[1]) - length, 0) if length >= 0 else 0


def _rows_in_use(
    slots: Tensor,
    history: Tensor,
    lengths: Tensor,
    max_lengths: Tensor,
    finish: Tensor,
    vocab_size: int,
    drafts: Tensor | None,
    row_starts: Tensor | None,
    parents: Tensor | None,
) -> Iterator[tuple[int, int, list[int]]]:
    """Yield (row, its slot, the history and drafts before it) for each row that can give a token."""
    for request, rows, slot in _requests(slots, row_starts, finish):
        own = slots[:0] if drafts is None else drafts[request]
        paths = paths_of(own, None if parents is None else parents[request], vocab_size)
        room = _room(slot, history, lengths, max_lengths) if finish[slot] == Finish.NONE else 0
        for step, row in enumerate(rows):
            if step in paths and len(paths[step]) < room and slots[row] == slot:
                yield row, slot, listed(history, lengths, slot).tolist() + paths[step]


@op(writes=("finish",), together=(_DRAFTS,), rule=_rule, example=_example)
def gather_inputs(
    slots: t.RowIndex,
    history: t.History,
    lengths: t.SlotInt,
    max_lengths: t.SlotInt,
    finish: t.SlotInt,
    vocab_size: int,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the model's inputs for the next step.

    The three results are each row's input id, that input's position counted from 0, and the row's slot. Each is int64
    [N]. A request's first row gets the last token of its history, and its other rows get its drafts. The rows that
    `begin_step` will turn into padding get id 0, position 0 and slot -1, and the model need not run them.

    A history that is empty, or that ends in an id outside the vocabulary, has no token for the model to read. If such a
    request would otherwise run, this op sets its `finish` to `ERROR`, in place. So no token is ever drawn from a row
    that the model skipped. To draw such a request's first token from the logits of its prefill, leave it out of this
    call.
    """
    for _, _, slot in _requests(slots, row_starts, finish):
        would_run = finish[slot] == Finish.NONE and _room(slot, history, lengths, max_lengths) > 0
        if would_run and not run_of(listed(history, lengths, slot)[-1:], vocab_size):
            finish[slot] = Finish.ERROR
    input_ids, positions, live = (torch.full((len(slots),), value) for value in (0, 0, -1))
    in_use = _rows_in_use(slots, history, lengths, max_lengths, finish, vocab_size, drafts, row_starts, parents)
    for row, slot, before in in_use:
        input_ids[row], positions[row], live[row] = before[-1], len(before) - 1, slot
    return input_ids, positions, live


@op(together=(_DRAFTS, _THINKING), rule=_rule, example=_example)
def begin_step(
    slots: t.RowIndex,
    history: t.History,
    lengths: t.SlotInt,
    max_lengths: t.SlotInt,
    finish: t.SlotInt,
    vocab_size: int,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
    thinking_budgets: t.SlotInt | None = None,
    thinking_opened: t.SlotInt | None = None,
    think_start: ThinkStart | None = None,
    think_end: ThinkEnd | None = None,
    think_close: ThinkClose | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's slot, position and forced token, which `sample` takes as `slots`, `positions` and `forced`.

    Each result is int64 [N]. `row_starts` must not decrease. A row whose token could not be emitted becomes padding,
    with slot -1, position 0 and forced -1. That happens in any of these cases:

    - Its slot's `finish` is not `NONE`.
    - It comes after its request's last draft, or its draft is dead.
    - Its token would not fit within `max_lengths` or the history.
    - No request owns it, or its slot differs from that of its request's first row.

    `thinking_opened` is the position of the first token inside a slot's open thinking block, or -1 if no block is open.
    Once the block holds at least `thinking_budgets` tokens, the row is forced to the next token of `think_end`. The
    drafts before the row count towards the budget, and a budget below 0 is no limit.

    A block opens when the tokens end with `think_start`, unless one is open already. It closes when they end with a
    whole `think_end` that began inside the block. Any negative `thinking_opened` means that no block is open. If the
    block's last tokens are a beginning of `think_end`, the forced token continues the longest such beginning.

    `think_close` holds other sequences that close a block, separated by negative entries. They are never forced.
    `think_start` and `think_end` have 1 to 32 tokens, and `think_close` has up to 264 entries.
    """
    live, positions, forced = (torch.full((len(slots),), value) for value in (-1, 0, -1))
    in_use = _rows_in_use(slots, history, lengths, max_lengths, finish, vocab_size, drafts, row_starts, parents)
    for row, slot, before in in_use:
        live[row], positions[row] = slot, len(before)
        if thinking_budgets is None or thinking_opened is None or think_start is None or think_end is None:
            continue
        opened = int(thinking_opened[slot])
        for length in range(int(lengths[slot]), len(before)):
            opened = advance(opened, before[: length + 1], think_start.tolist(), _closers(think_end, think_close))
        forced[row] = forced_token(opened, int(thinking_budgets[slot]), before, think_end.tolist())
    return live, positions, forced


def _split(entries: Tensor) -> list[list[int]]:
    return [list(ids) for is_id, ids in groupby(entries.tolist(), key=lambda entry: entry >= 0) if is_id]


def _closers(think_end: Tensor, think_close: Tensor | None) -> list[list[int]]:
    return [think_end.tolist(), *([] if think_close is None else _split(think_close))]


@op(
    writes=("history", "lengths", "finish", "seen", "counts", "thinking_opened"),
    together=(
        ("stop_ids", "num_stop_ids"),
        ("stop_sequences", "num_stop_entries", "prompt_lengths", "min_lengths"),
        ("seen", "counts"),
        _THINKING[1:],
    ),
    rule=_end_rule,
    example=_end_example,
)
def end_step(
    slots: t.RowIndex,
    tokens: Runs,
    history: t.History,
    lengths: t.SlotInt,
    max_lengths: t.SlotInt,
    finish: t.SlotInt,
    vocab_size: int,
    row_starts: t.RowStarts | None = None,
    stop_ids: t.StopIds | None = None,
    num_stop_ids: t.SlotInt | None = None,
    stop_sequences: StopSequences | None = None,
    num_stop_entries: t.SlotInt | None = None,
    prompt_lengths: t.SlotInt | None = None,
    min_lengths: t.SlotInt | None = None,
    seen: t.Seen | None = None,
    counts: t.Counts | None = None,
    thinking_opened: t.SlotInt | None = None,
    think_start: ThinkStart | None = None,
    think_end: ThinkEnd | None = None,
    think_close: ThinkClose | None = None,
    stops_while_thinking: t.SlotInt | None = None,
    pooled: bool = False,
    repeated_after: ByRequest | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Record each request's new tokens, up to its first stop or its length limit, and set `finish`, in place.

    The three results are the emitted tokens, as int64 [B, S+1] padded with -1, how many each request emitted, as int32
    [B], and each request's `Finish`, as int32 [B]. The emitted tokens are appended to the history as `post_update` does
    it.

    Pass the `slots` that `begin_step` was given. Without `row_starts`, request b has row b. If several requests name
    the same slot, the first one counts and the others are padding. A slot whose `finish` is below 0 is free, and is
    padding too. A request that had already finished emits nothing, changes nothing, and reports its reason again.

    A request's row of `tokens` ends at the first id outside the vocabulary. A request that is below its length limit
    but gets no token ends with `ERROR`. A token that stops a request is emitted. If that token also reaches the length
    limit, the reason is `STOP`.

    The first `num_stop_entries` entries of a slot's `stop_sequences` hold its sequences, separated by negative
    entries. A sequence matches only within the output, and only if the position of its last token is at least
    `min_lengths`. A stop id has no such condition.

    The thinking arguments are those of `begin_step`. If a slot's `stops_while_thinking` is 0, a stop is ignored when a
    thinking block is open both before and after the stop's last token.

    `repeated_after` is the result of `find_repetitions`. A positive entry cuts the run after that many tokens. If the
    run reaches that token, the request ends with `REPETITION`, unless it ends with `STOP` or `LENGTH` there.

    A slot whose `max_lengths` is 0 holds a pooling request. It ends with `STOP` if `pooled` is true, and otherwise with
    `ERROR`.
    """
    emitted = torch.full(tokens.shape, -1)
    reasons = torch.zeros(len(tokens), dtype=torch.int32)
    first_request: dict[int, int] = {}
    for request, _, slot in _requests(slots[: len(tokens)] if row_starts is None else slots, row_starts, finish):
        if first_request.setdefault(slot, request) != request:
            continue
        reasons[request] = finish[slot]
        if finish[slot] != Finish.NONE:
            continue
        made, room = listed(history, lengths, slot).tolist(), _room(slot, history, lengths, max_lengths)
        until_repeated = 0 if repeated_after is None else max(int(repeated_after[request]), 0)
        run, stopped = run_of(tokens[request], vocab_size)[:room][: until_repeated or None], False
        for step, token in enumerate(run):
            made.append(token)
            emitted[request, step] = token
            if thinking_opened is not None and think_start is not None and think_end is not None:
                markers = think_start.tolist(), _closers(think_end, think_close)
                thinking_opened[slot] = advance(int(thinking_opened[slot]), made, *markers)
                may_stop = stops_while_thinking is None or stops_while_thinking[slot] != 0
                if not may_stop and is_inside(int(thinking_opened[slot]), len(made)):
                    continue
            if stop_ids is not None and num_stop_ids is not None:
                stopped = token in listed(stop_ids, num_stop_ids, slot)
            if stop_sequences is not None and num_stop_entries is not None:
                assert prompt_lengths is not None and min_lengths is not None
                for sequence in _split(listed(stop_sequences, num_stop_entries, slot)):
                    stopped |= len(made) > int(min_lengths[slot]) and ends_with(
                        made, sequence, int(prompt_lengths[slot])
                    )
            if stopped:
                break
        if max_lengths[slot] == POOLING:
            reason = Finish.STOP if pooled else Finish.ERROR
        elif stopped:
            reason = Finish.STOP
        elif len(run) == room:
            reason = Finish.LENGTH
        elif run and len(run) == until_repeated:
            reason = Finish.REPETITION
        else:
            reason = Finish.NONE if run else Finish.ERROR
        finish[slot] = reasons[request] = reason
        post_update(
            torch.tensor([slot]), emitted[request, None], torch.tensor([len(run)]), history, lengths, seen, counts
        )
    return emitted, (emitted >= 0).sum(dim=1, dtype=torch.int32), reasons
