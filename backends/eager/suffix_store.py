"""Appending to the store of earlier outputs, and probing its index."""

import torch
from torch import Tensor

from portable_sampling.batched.devices import on_host
from portable_sampling.batched.integers import arange, running_sums, shift_right
from portable_sampling.batched.slots import rows_of, setting
from portable_sampling.ops.rows import in_vocabulary
from portable_sampling.ops.suffix_store import CONTEXTS, GAP, HASH_FACTORS, HASH_MASK, MAX_TOTAL, SPAN_BITS, WAYS
from portable_sampling.ops.tensors import MAX_VOCAB

from ..collect import implements
from .host_or_device import chunks
from .tables import pick, scatter_max


@implements
def store_outputs(
    slots: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    store_tokens: Tensor,
    store_index: Tensor,
    store_total: Tensor,
) -> None:
    capacity, width = store_tokens.shape[0], history.shape[1]
    first = setting(prompt_lengths, slots, 0).clamp(0, width).long()
    count = setting(lengths, slots, 0).clamp(0, width) - first
    size = torch.where(count < 2, 0, count + 1)
    start = store_total.clamp_(0, MAX_TOTAL) + running_sums(size[:, 0], SPAN_BITS + 1)[:, None] - size
    store_total.add_(size.sum())
    for part in chunks(slots, width * CONTEXTS[-1]):
        offset = arange(int(size[part].max()) + 1 if on_host(slots) else width + 1, slots)
        output = read(rows_of(history, slots[part]), first[part] + offset, offset < count[part])
        position = start[part] + offset
        # Writes of fixed shape cannot skip entries, so these add a difference, which is 0 where nothing is to change.
        survives = (offset < size[part]) & (position >= store_total - capacity)
        place = position % capacity
        store_tokens.index_add_(0, place.flatten(), ((output - store_tokens[place]) * survives).flatten())

        before = torch.nn.functional.pad(output[:, :-1], (CONTEXTS[-1], 0), value=GAP).unfold(1, CONTEXTS[-1], 1)
        ways = _scramble((position[..., None] & HASH_MASK) * len(CONTEXTS) + arange(len(CONTEXTS), slots)) % WAYS
        cells = _scramble(_context_hashes(before.flip(-1)) + ways) % store_index.shape[0]
        offered = position.masked_fill((offset == 0) | (offset >= count[part]), torch.iinfo(torch.int64).min)
        scatter_max(store_index, cells.flatten(), offered[..., None].expand_as(cells).flatten())


def gapped(tokens: Tensor, present: Tensor) -> Tensor:
    return torch.where(present & in_vocabulary(tokens, MAX_VOCAB), tokens, GAP)


def read(rows: Tensor, columns: Tensor, present: Tensor) -> Tensor:
    """Each row's tokens at these columns, with gaps for those that are not present."""
    return gapped(pick(rows, columns), present)


def probe(newest_first: Tensor, store_index: Tensor) -> Tensor:
    """The entries of every cell of each row's contexts, as [B, probes]."""
    cells = _scramble(_context_hashes(newest_first)[..., None] + arange(WAYS, store_index)) % store_index.shape[0]
    return store_index[cells.flatten(1)]


def _context_hashes(newest_first: Tensor) -> Tensor:
    context = newest_first[..., : CONTEXTS[-1]].long()
    terms = _scramble((context + 2) * WAYS + arange(CONTEXTS[-1], context))
    return torch.stack([terms[..., :length].sum(-1) for length in CONTEXTS], -1)


def _scramble(values: Tensor) -> Tensor:
    for factor in HASH_FACTORS:
        values = (values & HASH_MASK) * factor & HASH_MASK
        values = values.bitwise_xor(shift_right(values, 15))
    return values
