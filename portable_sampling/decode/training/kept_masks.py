"""Turning padded lists of kept ids into the masks that the ops take. No shape here depends on a tensor's values."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...batched.bits import word_and_bit
from ...batched.integers import sort_integers
from ...ops.rows import in_vocabulary
from ...ops.tensors import words_for

_CHUNK_IDS = 2**19  # Each id needs about 60 bytes of temporary memory.


def mask_of(kept_ids: Tensor, vocab_size: int, places: Tensor | None = None) -> Tensor:
    """Return the int32 [..., W] mask of [..., M] ids. With `places`, token t gets the bit `places[t]`."""
    num_rows = kept_ids.shape[:-1].numel()
    mask, first = kept_ids.new_zeros((num_rows, words_for(vocab_size)), dtype=torch.int32), 0
    for part in _parts(kept_ids):
        is_id, ids = in_vocabulary(part, vocab_size), part.long().clamp(0, vocab_size - 1)
        ids = (ids if places is None else places[ids]).masked_fill(~is_id, vocab_size)
        ids, _ = sort_integers(ids, vocab_size.bit_length())
        # The bits are added up, so an id that is listed twice must count once.
        counts = (ids < vocab_size) & (ids != pad(ids[:, :-1], (1, 0), value=-1))
        words, bits = word_and_bit(ids.clamp(max=vocab_size - 1))
        mask[first : first + len(part)].scatter_add_(1, words, bits * counts)
        first += len(part)
    return mask.view(*kept_ids.shape[:-1], mask.shape[1])


def listed_tokens(kept_ids: Tensor, vocab_size: int) -> Tensor:
    """Return a flag for each token of the vocabulary, which says whether any row lists it."""
    flags = kept_ids.new_zeros(vocab_size + 1, dtype=torch.bool)
    for part in _parts(kept_ids):
        flags.index_fill_(0, part.long().masked_fill(~in_vocabulary(part, vocab_size), vocab_size).flatten(), True)
    return flags[:-1]


def _parts(kept_ids: Tensor) -> tuple[Tensor, ...]:
    if kept_ids.numel() == 0:
        return ()
    rows = kept_ids.reshape(-1, kept_ids.shape[-1])
    return (rows,) if torch.compiler.is_compiling() else rows.split(max(_CHUNK_IDS // rows.shape[1], 1))
