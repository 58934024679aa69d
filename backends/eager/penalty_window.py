"""The penalties over a window of the history."""

import torch
from torch import Tensor

from portable_sampling.batched.drafts import earlier_drafts
from portable_sampling.batched.integers import arange, sort_integers
from portable_sampling.batched.slots import setting
from portable_sampling.ops.rows import in_vocabulary
from portable_sampling.ops.tensors import ID_BITS

from ..collect import implements
from .history_window import windows
from .penalties import penalized
from .tables import pick, put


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
        is_token = in_vocabulary(tokens, logits.shape[1])
        is_output = is_token & (arange(tokens.shape[1], tokens) < num_output[part])
        output, _ = sort_integers(tokens.masked_fill(~is_output, -1), ID_BITS)
        count = torch.searchsorted(output, tokens, right=True) - torch.searchsorted(output, tokens)
        values = penalized(pick(logits[part], tokens), count, *(penalty[part] for penalty in penalties))
        put(logits[part], tokens, values, is_token)
