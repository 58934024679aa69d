"""A watermark's marks, and the draw with its noise. Each 32-bit word is held in the low half of an int64."""

import torch
from torch import Tensor

from portable_sampling.batched.devices import on_host
from portable_sampling.batched.drafts import earlier_drafts
from portable_sampling.batched.integers import arange, high_word, shift_right
from portable_sampling.batched.noise import philox
from portable_sampling.batched.slots import rows_of, setting
from portable_sampling.ops.marks import (
    CONTEXT_DOMAIN,
    FINISHERS,
    MARK_WORDS,
    SCRAMBLERS,
    SGLANG,
    STATE_STEP,
    TOKEN_DOMAIN,
    VLLM,
    WORD,
)
from portable_sampling.ops.rows import BANNED
from portable_sampling.stages.watermark import IN_OUTPUT, KEY_STREAM, NOWHERE, first_key_limit

from ..collect import implements
from .history_window import windows
from .host_or_device import idle
from .tables import pick


def _rotated(word: Tensor, bits: int) -> Tensor:
    return (word * (1 << bits) & WORD) + shift_right(word, 32 - bits)


def _mixed(state: Tensor, word: Tensor) -> Tensor:
    """MurmurHash3's state after one more word."""
    scrambled = _rotated(word * SCRAMBLERS[0] & WORD, 15) * SCRAMBLERS[1] & WORD
    return (_rotated(state.bitwise_xor(scrambled), 13) * 5 + STATE_STEP) & WORD


def _finished(state: Tensor, num_words: Tensor | int) -> Tensor:
    state = state.bitwise_xor(4 * num_words)
    for bits, multiplier in zip((16, 13), FINISHERS, strict=True):
        state = state.bitwise_xor(shift_right(state, bits)) * multiplier & WORD
    return state.bitwise_xor(shift_right(state, 16))


def _murmur(*words: Tensor) -> Tensor:
    state = torch.zeros_like(words[0])
    for word in words:
        state = _mixed(state, word)
    return _finished(state, len(words))


def is_marked(marks: Tensor) -> Tensor:
    return (marks[:, 0] == VLLM) | (marks[:, 0] == SGLANG)


def _exponentials(marks: Tensor, tokens: Tensor) -> Tensor:
    """`-ln(u)` for each row's tokens, which are [N, n]. Near 1, only the complement of u keeps its digits."""
    scheme, low, high, c0, c1, c2, c3, _ = marks.long().unbind(1)
    uniform = complement = torch.ones_like(tokens, dtype=torch.float32)
    if not idle(scheme == VLLM):
        key = low.bitwise_xor(c3), high.bitwise_xor(TOKEN_DOMAIN)
        words = philox(shift_right(tokens, 2), c0, c1 & WORD, c2, *key).unflatten(1, (-1, 4))
        top = shift_right(words.gather(2, (tokens & 3)[..., None])[..., 0] & WORD, 8)
        uniform, complement = (top + 1).float() * 2.0**-24, (2**24 - top).float() * 2.0**-24
    if not idle(scheme == SGLANG):
        word, is_own = _murmur(low[:, None], high[:, None], c0[:, None], tokens), scheme[:, None] == SGLANG
        uniform = torch.where(is_own, (word.float() + 0.5) * 2.0**-32, uniform)
        complement = torch.where(is_own, ((WORD - word).float() + 0.5) * 2.0**-32, complement)
    return -torch.where(uniform < 0.5, uniform.log(), (-complement).log1p())


def with_marked_draws(tokens: Tensor, scores: Tensor, marks: Tensor | None) -> Tensor:
    """Replace the token of each marked row with the watermark's draw from its scores, whose best is 0."""
    if marks is None or idle(is_marked(marks)):
        return tokens
    ids = arange(scores.shape[1], scores)
    if on_host(scores):  # After a cut, few tokens need noise.
        ids = (scores.amax(0) > BANNED).index_fill(0, ids[:1], True).nonzero()[:, 0]
        scores = scores[:, ids]
    winners = (scores - _exponentials(marks, ids.expand_as(scores)).log()).argmax(1)
    return torch.where(is_marked(marks), ids[winners], tokens)


def _vllm_context(context: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
    width, zero = context.shape[1], torch.zeros_like(low)
    state = [zero + CONTEXT_DOMAIN, zero + width, zero, zero]
    for first in range(0, width, 4):
        block = (context[:, first + at] if first + at < width else zero + (WORD - at) for at in range(4))
        c0, c1, c2, c3 = (word.bitwise_xor(token) & WORD for word, token in zip(state, block, strict=True))
        state = list(philox(c0[:, None], c1, c2, c3, low.bitwise_xor(first), high).long().unbind(1))
    return state


def _sglang_context(context: Tensor, length: Tensor) -> Tensor:
    """The hash of the last `length` tokens of each row."""
    state = torch.zeros_like(length)
    for at in range(context.shape[1]):
        state = torch.where(context.shape[1] - at <= length, _mixed(state, context[:, at]), state)
    return _finished(state, length)


@implements
def mark_rows(
    slots: Tensor,
    marked: Tensor,
    seeds: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    keys: Tensor,
    vocab_size: int,
    scheme: int = VLLM,
    context_width: int = 4,
    deduplicate: int = IN_OUTPUT,
    max_history: int = 0,
    first_key_share: float = 1.0,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
) -> Tensor:
    earlier = earlier_drafts(slots.new_empty(()).expand(slots.shape[0], vocab_size), drafts, row_starts, parents)
    end = setting(lengths, slots, 0).long().clamp(0, history.shape[1]) + (earlier >= 0).sum(1, keepdim=True)
    first_in_output = setting(prompt_lengths, slots, 0).long().clamp(min=0) + context_width * (scheme == VLLM)
    is_on = (setting(marked, slots, 0) != 0) & (end >= (first_in_output if scheme == VLLM else 1))

    # The window holds the contexts of the row and of the `searched` positions before it, newest token first.
    searched = end - (first_in_output * (deduplicate == IN_OUTPUT)).clamp(min=context_width)
    most = 0 if deduplicate == NOWHERE else max_history or 2**30
    searched = searched.clamp(0, most)
    context = end.new_zeros((slots.shape[0], context_width))
    sizes = (searched + context_width) * is_on
    for part, tokens, _ in windows(slots, sizes, history, lengths, earlier, most + context_width):
        context[part] = pick(tokens, arange(context_width, tokens).flip(0).expand(tokens.shape[0], -1))
        repeats = arange(max(tokens.shape[1] - context_width, 0), tokens) < searched[part]
        for back in range(min(context_width, tokens.shape[1])):
            repeats = repeats & (tokens[:, back + 1 : back + 1 + repeats.shape[1]] == tokens[:, back : back + 1])
        is_on[part] &= ~repeats.any(1, keepdim=True)

    end, zero, lows, highs = end[:, 0], torch.zeros_like(end[:, 0]), keys, high_word(keys)
    if scheme == VLLM:
        seed = rows_of(seeds, slots)
        coin = philox(zero[:, None], end, zero + KEY_STREAM, zero, seed, high_word(seed))[:, 0] & WORD
    else:
        hashed = _sglang_context(context, end.clamp(max=context_width))
        coin = _murmur(zero + lows[0], zero + highs[0], zero + lows[1], zero + highs[1], hashed)
    takes_first = coin < first_key_limit(first_key_share)
    low, high = torch.where(takes_first, lows[0], lows[1]), torch.where(takes_first, highs[0], highs[1])
    words = [zero + scheme, low, high, *(_vllm_context(context, low, high) if scheme == VLLM else [hashed])]
    signed = ((torch.stack(words + [zero] * (MARK_WORDS - len(words)), dim=1) + 2**31) & WORD) - 2**31
    return (signed * is_on).int()
