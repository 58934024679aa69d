"""A row's patches: the final logits of the few tokens that a bias, the penalty window or DRY changes.

The table has three parts. A bitset marks the patched tokens. The third part holds their logits, and a token's place
there is its rank. The second part has the first rank of each word of the bitset, whose tokens are ranked in order.
Without SIMT the words are ranked in order too, so that a block's patches are neighbours.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from portable_sampling.ops.tensors import words_for

from ..common.blocks import bit_values, is_set
from ..common.scalars import count_bits

_COLUMNS = constexpr(1024)


def index_width(vocab: int) -> int:
    """What `width_of` gives in a kernel."""
    return words_for(vocab) // 16 * 16 + 16


@triton.jit
def width_of(vocab: tensor) -> tensor:
    """The length of each of the first two parts. It allows vector loads, and has an empty word at the end."""
    return (vocab + 31) // 32 // 16 * 16 + 16


@triton.jit
def _sums_before(counts: tensor) -> tensor:
    """For each entry, the sum of those before it. Without a scan, it adds up rows of 32, and then column by column."""
    rows = tl.reshape(counts, (counts.numel // 32, 32))
    row, column = tl.arange(0, counts.numel // 32), tl.arange(0, 32)[None, :]
    above = tl.sum(tl.where(row[None, :] < row[:, None], tl.sum(rows, axis=1)[None, :], 0), axis=1)
    before = tl.zeros(rows.shape, tl.int32)
    for each in range(31):
        before += tl.where(column > each, tl.sum(tl.where(column == each, rows, 0), axis=1)[:, None], 0)
    return tl.reshape(before + above[:, None], counts.shape)


@triton.jit
def rank_marks(patches: tensor, width: tensor, WORDS: constexpr, SIMT: constexpr) -> tensor:
    """Fill in the second part from the first, WORDS words at a time, and return the number of marks."""
    total = 0
    for first in range(0, width, WORDS):
        if SIMT:  # A thread holds whole columns. Ranking column by column leaves one short scan between threads.
            word = first + tl.arange(0, WORDS // _COLUMNS)[:, None] * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
            marks = count_bits(tl.load(patches + word, mask=word < width, other=0))
            sums = tl.sum(marks, axis=0)
            before = (total + tl.cumsum(sums) - sums)[None, :] + (tl.cumsum(marks, axis=0) - marks)
        else:
            word = first + tl.arange(0, WORDS)
            sums = count_bits(tl.load(patches + word, mask=word < width, other=0))
            before = total + _sums_before(sums)
        tl.store(patches + width + word, before, mask=word < width)
        total += tl.sum(sums)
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
        start = tl.load(starts + word, mask=bits != 0, other=0) + count_bits(bits & ~(-1 << skipped))
        marked = (bits >> (skipped + tl.arange(0, GROUP)[None, :])) & 1
        rank = start + tl.cumsum(marked, axis=1) - marked
        x = tl.load(values.to(tl.pointer_type(tl.float32)) + rank, mask=marked != 0, other=x)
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
