"""Repetition, frequency and presence penalties."""

import torch
from torch import Tensor

from portable_sampling.batched.bits import unpack_bits
from portable_sampling.batched.drafts import earlier_drafts
from portable_sampling.batched.slots import is_live, rows_of
from portable_sampling.ops.rows import BANNED, clean, live_rows

from ..collect import implements
from .host_or_device import chunks, row_by_row
from .tables import tally

_BITS = 1 << torch.arange(32, dtype=torch.int32, device="cpu")


@implements
def apply_penalties(
    logits: Tensor,
    slots: Tensor,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
    seen: Tensor,
    counts: Tensor,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
) -> None:
    earlier = earlier_drafts(logits, drafts, row_starts, parents)
    for part in [slice(None)] if row_by_row(logits) else chunks(logits, logits.shape[1]):
        penalize(logits[part], slots[part], repetition, frequency, presence, seen, counts, earlier[part])


def penalize(
    logits: Tensor,
    slots: Tensor,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
    seen: Tensor,
    counts: Tensor,
    earlier: Tensor,
) -> None:
    if row_by_row(logits):
        for row, slot in live_rows(slots, seen):
            ids, count = _seen_tokens(seen[slot], counts[slot], earlier[row])
            before = logits[row].index_select(0, ids)
            logits[row].scatter_(0, ids, penalized(before, count, repetition[slot], frequency[slot], presence[slot]))
        return
    was_seen = unpack_bits(rows_of(seen, slots), logits.shape[1])
    count = rows_of(counts, slots) * was_seen
    if earlier.shape[1]:
        drafted = tally(earlier, earlier >= 0, logits.shape[1])
        was_seen, count = was_seen | (drafted > 0), count + drafted
    values = penalized(logits, count, *(rows_of(table, slots)[:, None] for table in (repetition, frequency, presence)))
    logits.copy_(torch.where(was_seen & is_live(slots, seen)[:, None], values, logits))


def penalized(logits: Tensor, count: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor) -> Tensor:
    before = clean(logits)
    after = before * torch.where(before > 0, repetition.reciprocal(), repetition)
    after = after - frequency * count.float()
    after = after - presence * (count > 0).float()
    return torch.where(before > BANNED, clean(after).to(logits.dtype), logits)


def _seen_tokens(seen: Tensor, counts: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
    """One row's seen and drafted ids, with their counts. An id that repeats has the same count each time."""
    words = seen.nonzero().view(-1)
    bits = (seen.index_select(0, words)[:, None] & _BITS).view(-1).nonzero().view(-1)
    ids = (bits & 31).add_(words.index_select(0, bits >> 5), alpha=32)
    if counts.shape[0] % 32:
        ids = ids[ids < counts.shape[0]]
    count = counts.index_select(0, ids)
    if earlier.shape[0] and (drafts := earlier[earlier >= 0]).shape[0]:
        ids = torch.cat((ids, drafts))
        count = torch.cat((count, counts[drafts] * (seen[drafts >> 5] >> (drafts & 31) & 1)))
        count += (ids[:, None] == drafts).sum(1)
    return ids, count
