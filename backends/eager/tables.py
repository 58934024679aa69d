"""Reading and writing through indices that may be anything. None becomes an address before it is clamped."""

import torch
from torch import Tensor

from portable_sampling.batched.devices import on_host
from portable_sampling.batched.integers import arange, sort_integers
from portable_sampling.batched.slots import rows_of, setting
from portable_sampling.ops.rows import BANNED, in_vocabulary


def pick(table: Tensor, columns: Tensor) -> Tensor:
    """`table[row, columns[row, i]]`, with arbitrary values for columns outside the table."""
    if table.shape[1] == 0:
        return table.new_zeros(columns.shape)
    return table.gather(1, columns.long().clamp(0, table.shape[1] - 1))


def listed_ids(ids: Tensor, count: Tensor, slots: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Each row's list of ids, and which of them are in use and in the vocabulary."""
    own = rows_of(ids, slots)
    return own, (arange(ids.shape[1], ids) < setting(count, slots, 0)) & in_vocabulary(own, vocab_size)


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
    values, by_value = sort_integers(values, 63, descending=True)
    index, by_index = sort_integers(index[by_value], 31)
    largest = values[by_index[torch.searchsorted(index, index)]]
    table.scatter_(0, index, torch.maximum(table[index], largest))
