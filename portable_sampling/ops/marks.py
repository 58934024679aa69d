"""The keyed noise of a watermark. Each engine's detector computes the same numbers, so they can never change.

A row's *mark* is eight int32 words: a scheme, the low and the high half of a key, four words that stand for the tokens
before the row, and a 0.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .stream import philox

#: The schemes. A row whose mark begins with any other word is not marked.
VLLM, SGLANG = 1, 2
MARK_WORDS = 8

#: vLLM mixes these into Philox's input, so that hashing a context and drawing a token give unrelated numbers.
CONTEXT_DOMAIN, TOKEN_DOMAIN = 0x574D4358, 0x574D544B
#: MurmurHash3's constants: the two that scramble a word, the one that is added to the state, and the two of its end.
SCRAMBLERS, STATE_STEP, FINISHERS = (0xCC9E2D51, 0x1B873593), 0xE6546B64, (0x85EBCA6B, 0xC2B2AE35)
#: In either scheme, the Gumbel noise of two tokens differs by less than this.
NOISE_RANGE = 27.0

WORD = 0xFFFFFFFF

Words = TypeVar("Words", int, Tensor)


def _rotated(word: Words, bits: int) -> Words:
    return (word << bits | word >> (32 - bits)) & WORD


def murmur(first_words: Sequence[int], last_word: Words) -> Words:
    """The 32-bit MurmurHash3 of some words, with the seed 0. The last word may be an int64 tensor of many."""
    state = last_word * 0
    words: list[Words] = [state + each for each in first_words] + [last_word]
    for word in words:
        scrambled = _rotated((word & WORD) * SCRAMBLERS[0] & WORD, 15) * SCRAMBLERS[1] & WORD
        state = (_rotated(state ^ scrambled, 13) * 5 + STATE_STEP) & WORD
    state = state ^ 4 * (len(first_words) + 1)
    state = (state ^ state >> 16) * FINISHERS[0] & WORD
    state = (state ^ state >> 13) * FINISHERS[1] & WORD
    return state ^ state >> 16


def halves(key: int) -> tuple[int, int]:
    return key & WORD, key >> 32 & WORD


def mark_of(scheme: int, key: int, context: Sequence[int]) -> list[int]:
    """The mark of a row that follows these tokens, as unsigned words."""
    low, high = halves(key)
    if scheme == SGLANG:
        return [scheme, low, high, murmur(context[:-1], context[-1]), 0, 0, 0, 0]
    state = [CONTEXT_DOMAIN, len(context), 0, 0]
    for first in range(0, len(context), 4):
        block = [context[first + at] if first + at < len(context) else WORD - at for at in range(4)]
        counter = tuple(torch.tensor((word ^ token) & WORD) for word, token in zip(state, block, strict=True))
        state = philox(counter, (low ^ first, high)).tolist()
    return [scheme, low, high, *state, 0]


def mark_in(marks: Tensor | None, row: int) -> Tensor | None:
    """The row's mark, or None if it is not marked."""
    return marks[row] if marks is not None and int(marks[row, 0]) in (VLLM, SGLANG) else None


def marked_uniform(mark: Tensor, tokens: Tensor) -> Tensor:
    """Return a float64 value strictly between 0 and 1 for each int64 token id."""
    scheme, low, high, *context, _ = (mark.long() & WORD).tolist()
    if scheme == SGLANG:
        return (murmur((low, high, context[0]), tokens).double() + 0.5) / 2**32
    counter = tokens // 4, *(torch.full_like(tokens, word) for word in context[:3])
    word = philox(counter, (low ^ context[3], high ^ TOKEN_DOMAIN)).gather(-1, (tokens % 4)[..., None])[..., 0]
    return ((word >> 8).double() + 1) / (2**24 + 1)
