"""The ops around `sample` that make a whole decode step: the model's inputs, each row's position, and finishing."""

import enum
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated

import torch
from torch import Tensor

from . import tensors as t
from .catalog import Arguments, op
from .history import post_update
from .rows import listed, paths_of, request_rows, run_of
from .tensors import Layout
from .thinking import MAX_CLOSE_ENTRIES, MAX_MARKER_TOKENS, advance, ends_with, forced_token, is_inside

StopSequences = Annotated[Tensor, Layout("R sequence_entries", torch.int32)]
ThinkStart = Annotated[Tensor, Layout("start_tokens", torch.int32)]
ThinkEnd = Annotated[Tensor, Layout("end_tokens", torch.int32)]
ThinkClose = Annotated[Tensor, Layout("close_entries", torch.int32)]
Runs = Annotated[Tensor, Layout("B S+1", *t.INDEX_DTYPES)]

FREE = -1  # In `finish`: no request holds the slot.
POOLING = 0  # In `max_lengths`: the request makes no tokens.

_DRAFTS = ("drafts", "row_starts")
_THINKING = ("thinking_budgets", "thinking_opened", "think_start", "think_end")


class Finish(enum.IntEnum):
    """Why a request ended."""

    NONE = 0  #: It has not.
    STOP = 1  #: It made a stop token or sequence, or it is a pooling request and has its tensor.
    LENGTH = 2  #: It reached `max_tokens` or `max_len`.
    ERROR = 3  #: Its row had no token left, the model had no input for it, or a pooling request got no tensor.


def _rule(given: Arguments) -> None:
    if not 1 <= given["vocab_size"] <= t.MAX_VOCAB:
        raise ValueError(f"vocab_size must be from 1 to {t.MAX_VOCAB}, not {given['vocab_size']}")
    if given["history"].shape[1] == 0:
        raise ValueError("history needs room for at least one token")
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


def _example(vocab_size: int) -> Arguments:
    """For `examples.batch`: slot 2 closes a block by force and stops on a sequence; 0 fills up; 1 has finished."""

    def ids(*values: object) -> Tensor:
        return (torch.tensor(values) * 389 % vocab_size).int()

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    return {
        "vocab_size": vocab_size,
        "tokens": ids([3, 5, 9], [2, 1, 4], [1, 1, 1], [8, 6, 3], [4, 4, 4]).long(),
        "max_lengths": ints(5, 8, 8, 8),
        "finish": ints(0, Finish.STOP, 0, 0),
        "min_lengths": ints(4, 0, 5, 0),
        "stop_sequences": torch.cat([ids(*[[7, 7]] * 4), torch.full((4, 1), -1).int(), ids(*[[5, 9]] * 4)], dim=1),
        "num_stop_entries": ints(0, 0, 5, 2),
        "thinking_budgets": ints(3, -1, 2, 0),
        "thinking_opened": ints(-1, -1, 2, 5),
        "think_start": ids(2, 1),
        "think_end": ids(3, 5),
        "think_close": torch.cat([ids(7, 7), ints(-1), ids(4)]),
        "stops_while_thinking": ints(1, 1, 1, 0),
    }


def _end_example(vocab_size: int) -> Arguments:
    """The requests' slots are distinct with `row_starts` and without."""
    return _example(vocab_size) | {"slots": torch.tensor([2, -1, -1, 0, -1, -1, 3, 1])}


def _requests(slots: Tensor, row_starts: Tensor | None, finish: Tensor) -> Iterator[tuple[int, range, int]]:
    """(request, its rows, its slot) for each request that is not padding. Its first row names its slot."""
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
    """(row, slot, the history and drafts before it) for each row that can yield a token."""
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
    """What the model reads next. Returns input ids, their positions from 0, and slots, each int64 [N].

    A request's first row gets the last token of its history, and the following rows get its drafts. A row gets id 0,
    position 0 and slot -1 exactly if `begin_step` then makes it padding.

    A history that is empty, or ends in an id outside the vocabulary, has no token for the model to read. If such a
    request would run, its `finish` becomes `ERROR`, in place, so that nothing is drawn from a row that the model
    skipped. To draw its first token from the logits of a prefill, leave it out of this call.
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
    thinking_budgets: t.SlotInt | None = None,
    thinking_opened: t.SlotInt | None = None,
    think_start: ThinkStart | None = None,
    think_end: ThinkEnd | None = None,
    think_close: ThinkClose | None = None,
    parents: t.Parents | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The `slots`, `positions` and `forced` that `sample` takes, each int64 [N].

    A row becomes padding (slot -1, position 0, forced -1) if its token could not be emitted: its slot's `finish` is
    not `NONE`, it lies past its request's drafts or past `max_length`, its draft is dead, no request owns it, or its
    slot is not that of its request's first row. `row_starts` must not decrease.

    `thinking_opened` is the position of the first token inside the open block, or -1; a budget below 0 is off. A row
    whose block holds `budget` tokens or more, drafts before it included, is forced to `think_end`'s next token.
    `think_close` holds sequences separated by -1, which close a block too and are never forced.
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
    pooled: bool = False,
    think_close: ThinkClose | None = None,
    stops_while_thinking: t.SlotInt | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Cut each run at its first stop or at `max_length`, append it as `post_update` does, and set `finish`, in place.

    Returns the emitted tokens, int64 [B, S+1] padded with -1; their counts, int32 [B]; and a `Finish` each, int32 [B].
    `slots` is what `begin_step` was given, so without `row_starts` request b has row b. If several requests name one
    slot, the first counts and the others are padding. A slot whose `finish` is below 0 is free, and is padding too.
    A finished request emits nothing, changes nothing, and reports its reason again.

    A run ends at the first id outside the vocabulary, and an empty one is an `ERROR`. A stop is emitted, and wins over
    the length limit on the same token. The first `num_stop_entries` of `stop_sequences` are sequences separated by -1.
    One matches within the output only, and only if its last token's position is at least `min_length`.

    `think_close` is as in `begin_step`. Where `stops_while_thinking` is 0, a stop does not count if a block is open
    both before its last token and after it.

    A slot whose `max_length` is 0 is a pooling request: it ends with `STOP` if `pooled`, and else with `ERROR`.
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
        run, stopped = run_of(tokens[request], vocab_size)[:room], False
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
        else:
            reason = Finish.NONE if run else Finish.ERROR
        finish[slot] = reasons[request] = reason
        post_update(
            torch.tensor([slot]), emitted[request, None], torch.tensor([len(run)]), history, lengths, seen, counts
        )
    return emitted, (emitted >= 0).sum(dim=1, dtype=torch.int32), reasons
