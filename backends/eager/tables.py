"""Reading and writing through indices that may be anything. None becomes an address before it is clamped."""

import torch
from torch import Tensor

from portable_sampling.ops.rows import BANNED, in_vocabulary

from .host_or_device import on_host


def arange(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def is_live(slots: Tensor, table: Tensor) -> Tensor:
    return (slots >= 0) & (slots < table.shape[0])


def rows_of(table: Tensor, slots: Tensor) -> Tensor:
    """A copy of each slot's row of the table, with arbitrary values for padding."""
    if table.shape[0] == 0:
        return table.new_zeros((*slots.shape, *table.shape[1:]))
    return table[slots.clamp(0, table.shape[0] - 1)]


def setting(table: Tensor, slots: Tensor, off: float) -> Tensor:
    """Each row's value as [N, 1], with `off` for padding."""
    return rows_of(table, slots).masked_fill(~is_live(slots, table), off)[:, None]


def pick(table: Tensor, columns: Tensor) -> Tensor:
    """`table[row, columns[row, i]]`, with arbitrary values for columns outside the table."""
    if table.shape[1] == 0:
        return table.new_zeros(columns.shape)
    return table.gather(1, columns.long().clamp(0, table.shape[1] - 1))


def listed_ids(ids: Tensor, count: Tensor, slots: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Each row's list of ids, and which of them are in use and in the vocabulary."""
    own = rows_of(ids, slots)
    return own, (arange(ids.shape[1], ids) < setting(count, slots, 0)) & in_vocabulary(own, vocab_size)


def leading(flags: Tensor) -> Tensor:
    """The flags before the first False of each row."""
    return (~flags).cumsum(1) == 0


def valid_or_first(valid: Tensor) -> Tensor:
    """Each valid entry's own index along the last dimension, and the first valid one's for the others.

    A write of fixed shape cannot skip entries, so those that should not happen repeat one that should.
    """
    return torch.where(valid, arange(valid.shape[-1], valid), valid.int().argmax(-1, keepdim=True))


def put(logits: Tensor, ids: Tensor, values: Tensor, valid: Tensor) -> None:
    """`logits[row, ids[row, i]] = values[row, i]` where valid. Repeated ids must have equal values."""
    if on_host(logits):
        row, entry = valid.nonzero(as_tuple=True)
        logits[row, ids[row, entry]] = values[row, entry].to(logits.dtype)
    elif ids.shape[1]:
        source, ids = valid_or_first(valid), ids.long().clamp(0, logits.shape[1] - 1)
        values = torch.where(valid, values.to(logits.dtype), logits.gather(1, ids))
        logits.scatter_(1, ids.gather(1, source), values.gather(1, source))


def ban(logits: Tensor, ids: Tensor, valid: Tensor) -> None:
    put(logits, ids, logits.new_full(ids.shape, BANNED), valid)


def tally(ids: Tensor, valid: Tensor, width: int) -> Tensor:
    """How often each row names each id, as int32 [N, width]."""
    counts = torch.zeros((ids.shape[0], width), dtype=torch.int32, device=ids.device)
    return counts.scatter_add_(1, ids.long().clamp(0, width - 1), valid.int())


def scatter_max(table: Tensor, index: Tensor, values: Tensor) -> None:
    """`table[index[i]] = max(table[index[i]], values[i])`, for vectors. Every index must be in the table."""
    if on_host(table):
        table.scatter_reduce_(0, index, values, "amax")
        return
    # Older torch_npu has no such reduction, nor older MPS for int64. Sorting puts each index's largest value first.
    values, by_value = values.sort(descending=True)
    index, by_index = index[by_value].sort(stable=True)
    largest = values[by_index[torch.searchsorted(index, index)]]
    table.scatter_(0, index, torch.maximum(table[index], largest))


def packed(bits: Tensor) -> Tensor:
    """[N, V] flags as mask words, with one int32 of scratch for each flag."""
    if spare := -bits.shape[1] % 32:
        bits = torch.nn.functional.pad(bits, (0, spare))
    words = torch.unflatten(bits, 1, (-1, 32)).int()
    words <<= arange(32, bits).int()  # Older torch_npu has the operator, but not `bitwise_left_shift_`.
    return words.sum(2, dtype=torch.int32)
