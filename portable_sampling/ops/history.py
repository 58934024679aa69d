"""Ops that update a slot's history, and the tables that the penalties read."""

import torch

from . import tensors as t
from .catalog import op
from .rows import in_vocabulary, listed, live_rows, pack_bits, run_of, unpack_bits


@op(writes=("seen", "counts"))
def bincount(
    slots: t.RequestIndex,
    history: t.History,
    prompt_lengths: t.SlotInt,
    lengths: t.SlotInt,
    seen: t.Seen,
    counts: t.Counts,
) -> None:
    """Rebuild `seen` and `counts` for the given slots from their histories, in place.

    Every token of `history[:length]` sets its bit in `seen`. The tokens from `prompt_length` on are also counted in
    `counts`. Ids outside the vocabulary are ignored. A slot must not be named twice, although padding may repeat.
    """
    vocab_size = counts.shape[1]
    for _, slot in live_rows(slots, history):
        tokens = listed(history, lengths, slot)
        output = tokens[max(int(prompt_lengths[slot]), 0) :]
        seen[slot] = pack_bits(torch.isin(torch.arange(vocab_size), tokens))
        counts[slot] = output[in_vocabulary(output, vocab_size)].bincount(minlength=vocab_size)


@op(writes=("history", "lengths", "seen", "counts"), together=(("seen", "counts"),))
def post_update(
    slots: t.RequestIndex,
    tokens: t.RequestTokens,
    num_tokens: t.RequestIndex,
    history: t.History,
    lengths: t.SlotInt,
    seen: t.Seen | None = None,
    counts: t.Counts | None = None,
) -> None:
    """Append each request's first `num_tokens` tokens to its history, in place.

    Here `slots` has one entry for each request, not for each row. A slot must not be named twice, although padding may
    repeat. `lengths`, `seen` and `counts` are updated to match.

    Appending stops early at an id outside the vocabulary, or when the history is full. Tokens that are not appended are
    not counted. If `counts` is not given, the vocabulary is taken to have 2^20 tokens.
    """
    vocab_size = t.MAX_VOCAB if counts is None else counts.shape[1]
    for request, slot in live_rows(slots, history):
        for token in run_of(listed(tokens, num_tokens, request), vocab_size):
            if not 0 <= lengths[slot] < history.shape[1]:
                break
            history[slot, lengths[slot]] = token
            lengths[slot] += 1
            if seen is not None and counts is not None:
                bits = unpack_bits(seen[slot, token // 32, None], 32)
                bits[token % 32] = True
                seen[slot, token // 32] = pack_bits(bits)[0]
                counts[slot, token] += 1
