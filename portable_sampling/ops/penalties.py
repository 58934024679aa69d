"""Repetition, frequency and presence penalties."""

import torch

from . import tensors as t
from .catalog import op
from .rows import BANNED, clean, earlier_drafts, live_rows, unpack_bits


@op(writes=("logits",), together=(("drafts", "row_starts"),))
def apply_penalties(
    logits: t.Logits,
    slots: t.RowIndex,
    repetition: t.SlotFloat,
    frequency: t.SlotFloat,
    presence: t.SlotFloat,
    seen: t.Seen,
    counts: t.Counts,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
) -> None:
    """Penalize the tokens that a request has seen, in place.

    `seen` has a bit for each token in the prompt or the output; `counts` covers the output only, and is read only where
    the bit is set. Repetition divides a positive logit and multiplies a negative one. Then `frequency * count` is
    subtracted, and `presence` where the count is above 0. A draft row also counts the drafts before it.

    So that ties fall the same way everywhere, every operation rounds to float32: the division is a multiplication by
    the float32 reciprocal, and no multiply and add are fused. A banned token stays banned.
    """
    earlier = earlier_drafts(logits, drafts, row_starts, parents)
    for row, slot in live_rows(slots, repetition):
        was_seen = unpack_bits(seen[slot], logits.shape[1])
        count = counts[slot] * was_seen
        for draft in earlier[row]:
            was_seen[draft] = True
            count[draft] += 1
        before = clean(logits[row])
        after = before * torch.where(before > 0, 1 / repetition[slot], repetition[slot])
        after = after - frequency[slot] * count.float()
        after = after - presence[slot] * (count > 0).float()
        changed = was_seen & (before > BANNED)
        logits[row, changed] = clean(after)[changed].to(logits.dtype)
