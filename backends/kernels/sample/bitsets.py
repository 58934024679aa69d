"""Setting and clearing the bits of listed tokens in a row's bitset, in either of two ways.

With SCATTER, one job changes the whole bitset in memory with atomics, and barriers separate its steps. Without it, no
kernel may read what it wrote. Each job then holds WORDS words in registers, compares many ids with that range at once,
and takes a step for each distinct id inside it. The functions pass those words on as `bits`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..common.scalars import MAX_INT

#: How many entries of a list are read at once.
LANES = constexpr(256)
WORDS = constexpr(1024)


@triton.jit
def listed(ids: tensor, first: tensor, count: tensor) -> tensor:
    """LANES entries of a list, with -1 past its end."""
    entry = first + tl.arange(0, LANES)
    return tl.load(ids + entry, mask=entry < count, other=-1)


@triton.jit
def is_token(ids: tensor, vocab: tensor) -> tensor:
    return (ids >= 0) & (ids < vocab)


@triton.jit
def bits_of(ids: tensor, vocab: tensor, first_word: tensor, COUNT: constexpr) -> tensor:
    """COUNT words of the bitset of these ids. Ids outside the vocabulary are left out."""
    word, bits = first_word + tl.arange(0, COUNT), tl.zeros((COUNT,), tl.int32)
    waiting = tl.where((ids >= first_word * 32) & (ids < tl.minimum((first_word + COUNT) * 32, vocab)), ids, MAX_INT)
    token = tl.min(waiting)
    while token < MAX_INT:
        bits |= tl.where(word == token >> 5, 1 << (token & 31), 0)
        token = tl.min(tl.where(waiting > token, waiting, MAX_INT))
    return bits


@triton.jit
def bits_of_list(ids: tensor, count: tensor, vocab: tensor, first_word: tensor, COUNT: constexpr) -> tensor:
    bits = tl.zeros((COUNT,), tl.int32)
    for first in range(0, count, LANES):
        bits |= bits_of(listed(ids, first, count), vocab, first_word, COUNT)
    return bits


@triton.jit
def with_ids(
    bits: tensor, bitset: tensor, first_word: tensor, ids: tensor, vocab: tensor, SCATTER: constexpr
) -> tensor:
    if SCATTER:
        tl.atomic_or(bitset + (ids >> 5), 1 << (ids & 31), mask=is_token(ids, vocab), sem="relaxed")
    else:
        bits |= bits_of(ids, vocab, first_word, WORDS)
    return bits


@triton.jit
def clear_ids(bitset: tensor, ids: tensor, vocab: tensor) -> None:
    tl.atomic_and(bitset + (ids >> 5), ~(1 << (ids & 31)), mask=is_token(ids, vocab), sem="relaxed")


@triton.jit
def with_bans(
    bans: tensor, bitset: tensor, first_word: tensor, ids: tensor, vocab: tensor, SCATTER: constexpr
) -> tensor:
    """Clear the ids' bits. Without SCATTER they are only collected in `bans`, for the caller to clear at the end."""
    if SCATTER:
        clear_ids(bitset, ids, vocab)
    else:
        bans |= bits_of(ids, vocab, first_word, WORDS)
    return bans


@triton.jit
def clear(words: tensor, count: tensor) -> None:
    for first in range(0, count, 2 * WORDS):
        at = first + tl.arange(0, 2 * WORDS)
        tl.store(words + at, 0, mask=at < count)
