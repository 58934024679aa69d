"""A row's patches: the final logits of the few tokens that a bias, the penalty window or DRY changes.

The table has three parts. A bitset marks the patched tokens. Then comes, for each word of that bitset, the number of
marks before it. Last come the logits, in the order of their tokens. A token's place among them is called its rank.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from portable_sampling.ops.tensors import words_for

from ..common.blocks import bit_values, is_set
from ..common.scalars import count_bits

_WORDS = constexpr(2048)


def index_width(vocab: int) -> int:
    """What `width_of` gives in a kernel."""
    return words_for(vocab) // 16 * 16 + 16


@triton.jit
def width_of(vocab: tensor) -> tensor:
    """The length of each of the first two parts. It allows vector loads, and has an empty word at the end."""
    return (vocab + 31) // 32 // 16 * 16 + 16


@triton.jit
def _sums_before(counts: tensor, SIMT: constexpr) -> tensor:
    """For each entry, the sum of those before it."""
    if SIMT:
        sums = tl.cumsum(counts) - counts
    else:  # A vector unit has no scan, so it adds up whole rows of 32, and then the columns one by one.
        rows = tl.reshape(counts, (counts.numel // 32, 32))
        row, column = tl.arange(0, counts.numel // 32), tl.arange(0, 32)[None, :]
        above = tl.sum(tl.where(row[None, :] < row[:, None], tl.sum(rows, axis=1)[None, :], 0), axis=1)
        before = tl.zeros(rows.shape, tl.int32)
        for each in range(31):
            before += tl.where(column > each, tl.sum(tl.where(column == each, rows, 0), axis=1)[:, None], 0)
        sums = tl.reshape(before + above[:, None], counts.shape)
    return sums


@triton.jit
def rank_marks(patches: tensor, width: tensor, SIMT: constexpr) -> tensor:
    """Fill in the second part from the first, and return the number of marks."""
    total = 0
    for first in range(0, width, _WORDS):
        word = first + tl.arange(0, _WORDS)
        marks = count_bits(tl.load(patches + word, mask=word < width, other=0))
        tl.store(patches + width + word, total + _sums_before(marks, SIMT), mask=word < width)
        total += tl.sum(marks)
    return total


@triton.jit
def rank_of(patches: tensor, width: tensor, token: tensor) -> tensor:
    """The ranks of marked tokens. Any other token of the vocabulary gets a rank that is at most the number of marks."""
    word = token >> 5
    return tl.load(patches + width + word) + count_bits(tl.load(patches + word) & ~(-1 << (token & 31)))


@triton.jit
def with_patches(
    x: tensor,
    vocab: tensor,
    first: tensor,
    group: tensor,
    patches: tensor,
    width: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tensor:
    """A block in which each patched token has its logit from the table."""
    words, starts, values = (vocab + 31) // 32, patches + width, patches + 2 * width
    if SIMT:
        word, skipped = group >> 2, (group & 3) * 8
        bits = tl.load(patches + word, mask=word < words, other=0)
        own = (bits >> skipped) & 0xFF
        start = tl.load(starts + word, mask=own != 0, other=0) + count_bits(bits & ~(-1 << skipped))
        rank = start + count_bits(own & (bit_values(GROUP, False) - 1))
        x = tl.load(values.to(tl.pointer_type(tl.float32)) + rank, mask=is_set(own, GROUP, False), other=x)
    else:  # A vector unit cannot gather, so it takes a step for each patch in the block.
        begin = tl.load(starts + tl.minimum(first // 32, words))
        end = tl.load(starts + tl.minimum(first // 32 + group.shape[0], words))
        if begin < end:
            word = first // 32 + tl.arange(0, group.shape[0])
            bits = tl.load(patches + word, mask=word < words, other=0)[:, None]
            rank = tl.load(starts + word, mask=word < words, other=0)[:, None]
            rank = tl.where(is_set(bits, GROUP, False), rank + count_bits(bits & (bit_values(GROUP, False) - 1)), -1)
            for each in range(begin, end):
                x = tl.where(rank == each, tl.load(values + each).to(tl.float32, bitcast=True), x)
    return x
