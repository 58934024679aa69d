"""The penalties over a window of the history."""

import torch
from torch import Tensor

from portable_sampling.ops.rows import in_vocabulary

from ..collect import implements
from .drafts import earlier_drafts
from .history_window import windows
from .penalties import penalized
from .tables import arange, pick, put, setting


@implements
def apply_penalty_window(
    logits: Tensor,
    slots: Tensor,
    window_repetition: Tensor,
    window_frequency: Tensor,
    window_presence: Tensor,
    penalty_last_n: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    reach: int | None = None,
) -> None:
    earlier = earlier_drafts(logits, drafts, row_starts, parents)
    length, prompt_length = (setting(table, slots, 0).clamp(0, history.shape[1]) for table in (lengths, prompt_lengths))
    num_output = (length - prompt_length).clamp(min=0) + (earlier >= 0).sum(1, keepdim=True)
    penalties = [setting(table, slots, 0.0) for table in (window_repetition, window_frequency, window_presence)]
    for part, tokens, _ in windows(slots, setting(penalty_last_n, slots, 0), history, lengths, earlier, reach):
        output = tokens.masked_fill(arange(tokens.shape[1], tokens) >= num_output[part], -1).sort(1).values
        count = torch.searchsorted(output, tokens, right=True) - torch.searchsorted(output, tokens)
        values = penalized(pick(logits[part], tokens), count, *(penalty[part] for penalty in penalties))
        put(logits[part], tokens, values, in_vocabulary(tokens, logits.shape[1]))
