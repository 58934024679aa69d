"""A slot's history, seen bits and counts."""

import torch
from torch import Tensor

from portable_sampling.batched.bits import pack_bits, word_and_bit
from portable_sampling.batched.integers import arange, leading, sort_integers
from portable_sampling.batched.slots import is_live, setting
from portable_sampling.ops.rows import in_vocabulary, listed, live_rows
from portable_sampling.ops.tensors import ID_BITS, MAX_VOCAB

from ..collect import implements
from .host_or_device import chunks, row_by_row
from .tables import tally, valid_or_first


@implements
def bincount(
    slots: Tensor, history: Tensor, prompt_lengths: Tensor, lengths: Tensor, seen: Tensor, counts: Tensor
) -> None:
    if row_by_row(counts):
        for _, slot in live_rows(slots, history):
            _recount(listed(history, lengths, slot), max(int(prompt_lengths[slot]), 0), seen[slot], counts[slot])
        return
    if history.shape[0] == 0:
        return
    vocab_size, column = counts.shape[1], arange(history.shape[1], history)
    for part in chunks(slots, max(vocab_size, history.shape[1])):
        own = slots[part][valid_or_first(is_live(slots[part], history))]
        live, index = is_live(own, history)[:, None], own.long().clamp(0, history.shape[0] - 1)
        tokens = history[index]
        valid = (column < lengths[index, None]) & in_vocabulary(tokens, vocab_size)
        output = valid & (column >= prompt_lengths[index, None])
        seen.index_put_((index,), torch.where(live, pack_bits(tally(tokens, valid, vocab_size) > 0), seen[index]))
        counts.index_put_((index,), torch.where(live, tally(tokens, output, vocab_size), counts[index]))


def _recount(tokens: Tensor, prompt_length: int, seen: Tensor, counts: Tensor) -> None:
    """On a CPU: one slot, with no scratch of the vocabulary's size."""
    output = tokens[prompt_length:]
    if not (valid := in_vocabulary(tokens, counts.shape[0])).all():
        tokens, output = tokens[valid], output[valid[prompt_length:]]
    # Each token's bit must be added once. `counts` first serves to pick one place among its repeats.
    ids, places = tokens.long(), torch.arange(len(tokens), dtype=torch.int32, device=tokens.device)
    picked = counts.scatter_(0, ids, places).index_select(0, ids).eq_(places)
    seen.zero_().scatter_add_(0, ids >> 5, picked << (tokens & 31))
    counts.zero_().index_add_(0, output, torch.ones_like(output))


@implements
def post_update(
    slots: Tensor,
    tokens: Tensor,
    num_tokens: Tensor,
    history: Tensor,
    lengths: Tensor,
    seen: Tensor | None = None,
    counts: Tensor | None = None,
) -> None:
    """Every write adds an integer, so entries that must not happen add 0 and their order cannot matter."""
    if history.numel() == 0 or tokens.numel() == 0:
        return
    step, length = arange(tokens.shape[1], tokens), setting(lengths, slots, -1)
    valid = leading(in_vocabulary(tokens, MAX_VOCAB if counts is None else counts.shape[1]))
    valid = valid & (step < num_tokens[:, None]) & (length >= 0) & (length + step < history.shape[1])
    slot = slots.long().clamp(0, history.shape[0] - 1)[:, None]
    place = slot, (length + step).clamp(0, history.shape[1] - 1)
    history.index_put_(place, (tokens.int() - history[place]) * valid, accumulate=True)
    lengths.index_add_(0, slot[:, 0], valid.sum(1, dtype=torch.int32))
    if seen is not None and counts is not None:
        ordered = sort_integers(tokens.long().masked_fill(~valid, -1), ID_BITS)[0]
        token = ordered.clamp(min=0)
        counts.index_put_((slot, token), (ordered >= 0).int(), accumulate=True)
        first = ordered != torch.nn.functional.pad(ordered[:, :-1], (1, 0), value=-1)
        word, bit = word_and_bit(token)
        seen.index_put_((slot, word), bit * first & ~seen[slot, word], accumulate=True)
