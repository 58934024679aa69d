"""No-repeat n-gram."""

from torch import Tensor

from portable_sampling.batched.drafts import earlier_drafts
from portable_sampling.batched.slots import setting
from portable_sampling.ops.rows import in_vocabulary
from portable_sampling.stages.history_window import capped

from ..collect import implements
from .history_window import repeat_lengths, windows
from .tables import ban


@implements
def apply_no_repeat_ngram(
    logits: Tensor,
    slots: Tensor,
    ngram_size: Tensor,
    ngram_window: Tensor,
    history: Tensor,
    lengths: Tensor,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    reach: int | None = None,
    longest: int | None = None,
) -> None:
    earlier, size = earlier_drafts(logits, drafts, row_starts, parents), setting(ngram_size, slots, 0).long()
    sizes = setting(ngram_window, slots, 0).masked_fill(size <= 0, 0)
    for window in windows(slots, sizes, history, lengths, earlier, reach):
        part, tokens, _ = window
        repeats = repeat_lengths(window, capped(tokens.shape[1] - 1, longest))
        ban(logits[part], tokens, (repeats >= size[part] - 1) & in_vocabulary(tokens, logits.shape[1]))
