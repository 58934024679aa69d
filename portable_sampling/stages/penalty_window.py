"""The penalty window: the three penalties see only the last tokens of the history."""

from collections.abc import Mapping
from typing import Any

import torch

from ..ops import tensors as t
from ..ops.catalog import Arguments, op
from ..ops.penalties import apply_penalties
from ..ops.rows import earlier_drafts, in_vocabulary, listed, live_rows, pack_bits
from .base import BaseStage, Limits
from .history_window import reach_of, window_entry, window_of
from .penalties import PenaltiesParams, has_penalties


def _example(vocab_size: int) -> Arguments:
    return {
        "window_repetition": torch.tensor([1.5, 1.0, 1.1, 1.25], dtype=torch.float32),
        "window_frequency": torch.tensor([0.25, 0.0, 0.2, 0.5], dtype=torch.float32),
        "window_presence": torch.tensor([0.0, 0.0, 0.3, 0.5], dtype=torch.float32),
        "penalty_last_n": torch.tensor([2, 0, 3, -1], dtype=torch.int32),
        "reach": 4,
    }


@op(writes=("logits",), together=(("drafts", "row_starts"),), example=_example, optional=True)
def apply_penalty_window(
    logits: t.Logits,
    slots: t.RowIndex,
    window_repetition: t.SlotFloat,
    window_frequency: t.SlotFloat,
    window_presence: t.SlotFloat,
    penalty_last_n: t.SlotInt,
    history: t.History,
    prompt_lengths: t.SlotInt,
    lengths: t.SlotInt,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
    reach: int | None = None,
) -> None:
    """Apply the three penalties to the tokens in a window at the end of the history, in place.

    A row's text is `history[:length]`, followed by the drafts before the row. The window is the last `penalty_last_n`
    tokens of that text. A value of 0 turns the rule off, and a negative value means the whole text.

    The arithmetic is that of `apply_penalties`. The frequency and presence penalties count only output tokens and
    drafts. A positive `reach` limits the size of every window, which bounds the work on an accelerator.
    """
    earlier, vocab_size = earlier_drafts(logits, drafts, row_starts, parents), logits.shape[1]
    for row, slot in live_rows(slots, penalty_last_n):
        window = window_of(history, lengths, slot, earlier[row], int(penalty_last_n[slot]), reach)
        num_output = len(listed(history, lengths, slot)[max(int(prompt_lengths[slot]), 0) :]) + len(earlier[row])
        output = window[max(len(window) - num_output, 0) :]
        seen, counts = (ids[in_vocabulary(ids, vocab_size)].bincount(minlength=vocab_size) for ids in (window, output))
        penalties = window_repetition[slot, None], window_frequency[slot, None], window_presence[slot, None]
        apply_penalties(logits[row, None], slots.new_zeros(1), *penalties, pack_bits(seen > 0)[None], counts[None])


class PenaltyWindow(BaseStage[PenaltiesParams]):
    """This stage replaces the ordinary penalties for a request that sets `penalty_last_n`."""

    name = "penalty_window"
    reference = apply_penalty_window
    settings = PenaltiesParams

    def is_used(self, params: PenaltiesParams) -> bool:
        return has_penalties(params) and bool(params.penalty_last_n)

    def refusal(self, params: PenaltiesParams, needs: str) -> ValueError:
        return super().refusal(PenaltiesParams(penalty_last_n=params.penalty_last_n), needs)

    def entries(self, params: PenaltiesParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        if not self.is_used(params):
            params = PenaltiesParams(penalty_last_n=0)
        return {
            "window_repetition": params.repetition_penalty,
            "window_frequency": params.frequency_penalty,
            "window_presence": params.presence_penalty,
            "penalty_last_n": window_entry(params.penalty_last_n, limits),
        }

    def sizes(self, params: PenaltiesParams, max_length: int) -> Mapping[str, int]:
        return {"reach": reach_of(params.penalty_last_n, max_length)}
