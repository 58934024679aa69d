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
    """Apply the repetition, frequency and presence penalties, in place.

    `seen` has a bit set for each token of the prompt or the output. `counts` counts the output only, and is read only
    for tokens whose bit is set. The drafts before a row count as output for that row.

    For each seen token, a positive logit is divided by `repetition`, and a negative logit is multiplied by it. Then
    `frequency * count` is subtracted. Last, `presence` is subtracted if the count is above 0. A banned token stays
    banned.

    That last step subtracts `presence * 0` if the count is 0. So a `presence` or a `frequency` that is NaN or infinite
    bans a token that is only in the prompt, because its result is NaN.

    Every backend must round alike, so that ties fall the same way. Each operation rounds to float32, the division is a
    multiplication by the float32 reciprocal, and a multiplication is never fused with an addition.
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
