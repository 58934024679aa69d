"""Grammar masks."""

import torch
from torch import Tensor

from portable_sampling.batched.bits import unpack_bits
from portable_sampling.batched.integers import arange
from portable_sampling.batched.slots import is_live, rows_of
from portable_sampling.ops.rows import BANNED

from ..collect import implements
from .host_or_device import chunks, row_by_row

# For each dtype: the integers of its width, and -inf as one of them.
_BITS = {
    torch.float32: (torch.int32, -0x800000),
    torch.float16: (torch.int16, -0x400),
    torch.bfloat16: (torch.int16, -0x80),
}


def mask_of_each_row(logits: Tensor, mask: Tensor, rows: Tensor | None) -> Tensor:
    """For each row of logits, its row of the mask: -1 if it has none, and `len(mask)` if it has several."""
    if rows is None:
        return arange(logits.shape[0], logits)
    spare = logits.shape[0]
    targets = rows.long().masked_fill(~is_live(rows, logits), spare)
    index = targets.new_full((spare + 1,), -1).scatter_(0, targets, arange(mask.shape[0], mask))
    mentions = mask.new_zeros(spare + 1).scatter_add_(0, targets, mask.new_ones(mask.shape[0]))
    return index.masked_fill_(mentions > 1, mask.shape[0])[:-1]


def apply_mask(logits: Tensor, mask: Tensor, index: Tensor) -> None:
    if row_by_row(logits):
        for row, own in enumerate(index.tolist()):
            if own == mask.shape[0]:
                logits[row].fill_(BANNED)
            elif own >= 0:
                _mask_row(logits[row], mask[own])
    else:
        words = rows_of(mask, index).masked_fill((index == mask.shape[0])[:, None], 0)
        logits.masked_fill_(~unpack_bits(words, logits.shape[1]) & (index >= 0)[:, None], BANNED)


def _mask_row(row: Tensor, words: Tensor) -> None:
    """Selects with bit operations, since a CPU's `masked_fill_` branches on every token."""
    integers, banned = _BITS[row.dtype]
    width = min(row.shape[0], 32 * words.shape[0])
    shifts = torch.arange(31, -1, -1, dtype=torch.int32, device=row.device)
    allowed = (words[:, None] << shifts).bitwise_right_shift_(31).view(-1)[:width].to(integers)
    row[:width].view(integers).bitwise_xor_(banned).bitwise_and_(allowed).bitwise_xor_(banned)
    row[width:].fill_(BANNED)


@implements
def bitmask(logits: Tensor, mask: Tensor, rows: Tensor | None = None) -> None:
    index = mask_of_each_row(logits, mask, rows)
    for part in chunks(logits, logits.shape[1]):
        apply_mask(logits[part], mask, index[part])
