"""No-repeat n-gram: no sequence of n tokens may occur twice."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import values
from ..ops import tensors as t
from ..ops.catalog import Arguments, op
from ..ops.rows import BANNED, earlier_drafts, in_vocabulary, live_rows
from .base import BaseStage, Limits, setting
from .history_window import example_histories, last_n, reach_of, repeat_lengths, window_entry, window_of


@dataclass(frozen=True, kw_only=True)
class NoRepeatNgramParams:
    #: Bans a token that would complete an n-gram of this size which is already in the prompt or the output. 0 is off.
    no_repeat_ngram_size: int = setting(0, values.count)
    #: Only n-grams within this many of the last tokens count. None and -1 are the whole history, and 0 is off.
    no_repeat_ngram_window: int | None = setting(None, last_n)


def _example(vocab_size: int) -> Arguments:
    return example_histories(vocab_size) | {
        "ngram_size": torch.tensor([2, 0, 2, 4], dtype=torch.int32),
        "ngram_window": torch.tensor([-1, -1, 4, 5], dtype=torch.int32),
        "reach": 6,
        "longest": 2,
    }


@op(writes=("logits",), together=(("drafts", "row_starts"),), example=_example, optional=True)
def apply_no_repeat_ngram(
    logits: t.Logits,
    slots: t.RowIndex,
    ngram_size: t.SlotInt,
    ngram_window: t.SlotInt,
    history: t.History,
    lengths: t.SlotInt,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
    reach: int | None = None,
    longest: int | None = None,
) -> None:
    """Ban each token that would complete an n-gram which already occurs in the window, in place.

    A row's text is `history[:length]`, followed by the drafts before the row. The window is the last `ngram_window`
    tokens of that text, or the whole text if `ngram_window` is negative. `ngram_size <= 0` turns the rule off.

    Two arguments bound the work on an accelerator. A positive `reach` limits the size of every window. A positive
    `longest` turns the rule off for any `ngram_size` above `longest + 1`.
    """
    earlier = earlier_drafts(logits, drafts, row_starts, parents)
    for row, slot in live_rows(slots, ngram_size):
        if (size := int(ngram_size[slot])) > 0:
            window = window_of(history, lengths, slot, earlier[row], int(ngram_window[slot]), reach)
            ids = window[repeat_lengths(window, longest) >= size - 1]
            logits[row, ids[in_vocabulary(ids, logits.shape[1])]] = BANNED


class NoRepeatNgram(BaseStage[NoRepeatNgramParams]):
    name = "no_repeat_ngram"
    reference = apply_no_repeat_ngram
    settings = NoRepeatNgramParams

    def is_used(self, params: NoRepeatNgramParams) -> bool:
        return params.no_repeat_ngram_size > 0 and params.no_repeat_ngram_window != 0

    def entries(self, params: NoRepeatNgramParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        return {
            "ngram_size": min(params.no_repeat_ngram_size, limits.max_len),
            "ngram_window": window_entry(params.no_repeat_ngram_window, limits),
        }

    def sizes(self, params: NoRepeatNgramParams, max_length: int) -> Mapping[str, int]:
        reach = reach_of(params.no_repeat_ngram_window, max_length)
        return {"reach": reach, "longest": min(params.no_repeat_ngram_size - 1, reach)}
