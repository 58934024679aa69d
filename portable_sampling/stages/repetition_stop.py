"""The repetition stop: a request ends once its output ends with one pattern several times in a row.

It changes no logits, so it is not among the stages of `sample`. A step runs its op just before `end_step`.
"""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import values
from ..ops import tensors as t
from ..ops.catalog import Arguments, op
from ..ops.rows import example_ids, listed, request_rows, run_of
from ..ops.step import Runs, vocab_size_rule
from .base import BaseStage, Limits, setting

#: The most tokens that a pattern may have.
MAX_PATTERN = 512
#: The most tokens that all the copies of a pattern may have together.
MAX_SPAN = 16_384


def _pattern_range(name: str, given: Any) -> tuple[int, int, int] | None:
    entries = values.in_order(name, given, "three ints")
    if len(entries) != 3:
        raise ValueError(f"{name} must be (shortest pattern, longest pattern, count), not {reprlib.repr(given)}")
    longest = values.integer(f"the longest pattern of {name}", entries[1], 1, MAX_PATTERN)
    shortest = values.integer(f"the shortest pattern of {name}", entries[0], 1, longest)
    count = values.integer(f"the count of {name}", entries[2], 2, MAX_SPAN)
    if longest * count > MAX_SPAN:
        raise ValueError(f"{name} looks back over {longest} x {count} tokens; the limit is {MAX_SPAN}")
    return shortest, longest, count


@dataclass(frozen=True, kw_only=True)
class RepetitionStopParams:
    #: `(shortest, longest, count)`. The request ends with `Finish.REPETITION` once its output ends with `count` copies
    #: of a pattern of `shortest` to `longest` tokens. `longest` may be up to 512, and `longest * count` up to 16,384.
    repetition_stop: tuple[int, int, int] | None = setting(None, _pattern_range)


def _example(vocab_size: int) -> Arguments:
    """Slot 3 repeats a pair. The others would stop but for `longest`, the prompt and `reach`, in that order."""

    def ints(*entries: int) -> Tensor:
        return torch.tensor(entries, dtype=torch.int32)

    return {
        "vocab_size": vocab_size,
        "history": example_ids(vocab_size, [[1, 6, 2, 1, 6, 0], [6] * 6, [2] * 6, [1, 6, 2, 7, 0, 0]]),
        "prompt_lengths": ints(0, 2, 0, 2),
        "lengths": ints(5, 2, 6, 4),
        "tokens": example_ids(vocab_size, [[2, 2, 9], [2, 9, 9], [1, 1, 1], [2, 7, 2], [6, 6, 6]]).long(),
        "shortest_pattern": ints(3, 2, 1, 2),
        "longest_pattern": ints(3, 2, 1, 2),
        "pattern_count": ints(2, 2, 7, 2),
        "repetition_min_lengths": ints(0, 0, 0, 7),
        "reach": 6,
        "longest": 2,
    }


@op(rule=vocab_size_rule, example=_example, optional=True)
def find_repetitions(
    slots: t.RowIndex,
    tokens: Runs,
    history: t.History,
    prompt_lengths: t.SlotInt,
    lengths: t.SlotInt,
    vocab_size: int,
    shortest_pattern: t.SlotInt,
    longest_pattern: t.SlotInt,
    pattern_count: t.SlotInt,
    repetition_min_lengths: t.SlotInt,
    row_starts: t.RowStarts | None = None,
    reach: int | None = None,
    longest: int | None = None,
) -> Tensor:
    """Return after how many of its new tokens each request's output first ends in a repetition, or 0 if it does not.

    The result is int32 [B], and `end_step` takes it as `repeated_after`. `slots`, `tokens` and `row_starts` are as in
    `end_step`, and nothing is changed.

    A request's output is `history[prompt_length:length]`, followed by its new tokens. It ends in a repetition if it
    ends with `pattern_count` copies of one pattern, whose length is from `shortest_pattern` to `longest_pattern`. That
    counts only once the history and the new tokens together have at least `repetition_min_lengths` tokens.

    A `pattern_count` below 2 turns the rule off, and a pattern has at least 1 token. Patterns of more than 512 tokens
    are not found, and neither are copies that span more than 16,384. A positive `longest` and a positive `reach` lower
    those two limits, which bounds the work on an accelerator.
    """
    found = torch.zeros(len(tokens), dtype=torch.int32)
    starts = torch.arange(len(tokens) + 1) if row_starts is None else row_starts
    for request, rows in enumerate(request_rows(starts, len(slots))):
        if not rows or not 0 <= (slot := int(slots[rows[0]])) < len(lengths) or (count := int(pattern_count[slot])) < 2:
            continue
        made = listed(history, lengths, slot).tolist()
        most = min(int(longest_pattern[slot]), limit_of(longest, MAX_PATTERN))
        for step, token in enumerate(run_of(tokens[request], vocab_size), start=1):
            made.append(token)
            output = made[max(int(prompt_lengths[slot]), 0) :][-limit_of(reach, MAX_SPAN) :]
            sizes = range(max(int(shortest_pattern[slot]), 1), min(most, len(output) // count) + 1)
            is_repeated = any(output[-size * count :] == output[-size:] * count for size in sizes)
            if is_repeated and len(made) >= repetition_min_lengths[slot]:
                found[request] = step
                break
    return found


def limit_of(given: int | None, most: int) -> int:
    """The limit that `reach` or `longest` sets."""
    return min(given, most) if given is not None and given > 0 else most


class RepetitionStop(BaseStage[Any]):
    name = "repetition_stop"
    phase = "stop"
    reference = find_repetitions
    settings = RepetitionStopParams

    def __init__(self) -> None:
        super().__init__()
        self.own = {name: kind for name, kind in self.own.items() if name not in ("tokens", "vocab_size")}

    def entries(self, params: Any, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        shortest, longest, count = params.repetition_stop or (0, 0, 0)
        min_length = min(prompt_length + params.min_tokens, limits.max_len) if count else 0
        return {
            "shortest_pattern": shortest,
            "longest_pattern": longest,
            "pattern_count": count,
            "repetition_min_lengths": min_length,
        }

    def sizes(self, params: Any, max_length: int) -> Mapping[str, int]:
        _, longest, count = params.repetition_stop
        return {"reach": longest * count, "longest": longest}
