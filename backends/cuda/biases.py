"""A row's biases as a table, so that adding them costs the same however many there are.

A quad is four neighbouring tokens, and a tile has 32. The table's index holds a word for each tile, with a bit for each
quad that has a bias, and then for each tile the number of such quads before it. Its values are those quads' biases.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.scalars import TILE, count_bits
from ..kernels.sample.summary import tiles_in

QUAD = constexpr(4)


@triton.jit
def most_values(count: tensor, vocab: tensor) -> tensor:
    """How many values the table of `count` biases can need."""
    return tl.minimum(count * QUAD, tiles_in(vocab) * TILE)


@triton.jit
def _find(index: tensor, tiles: tensor, tile: tensor, quad: tensor) -> tuple[tensor, tensor]:
    """Whether a tile's quad has a bias, and where its values are."""
    bits = tl.load(index + tile, mask=tile < tiles, other=0)
    before = tl.load(index + tiles + tile, mask=tile < tiles, other=0)
    return (bits & (1 << quad)) != 0, (before + count_bits(bits & ~(-1 << quad))) * QUAD


@triton.jit
def build_table(
    ids: tensor, biases: tensor, count: tensor, vocab: tensor, index: tensor, values: tensor, LANES: constexpr
) -> None:
    tiles, lane, wide = tiles_in(vocab), tl.arange(0, LANES), tl.arange(0, 4 * LANES)
    for first in range(0, tiles, 4 * LANES):
        tl.store(index + first + wide, 0, mask=first + wide < tiles)
    for first in range(0, most_values(count, vocab), 4 * LANES):
        tl.store(values + first + wide, 0.0, mask=first + wide < most_values(count, vocab))
    tl.debug_barrier()
    for first in range(0, count, LANES):
        token = tl.load(ids + first + lane, mask=first + lane < count, other=-1)
        known = (token >= 0) & (token < vocab)
        tl.atomic_or(index + (token >> 7), 1 << ((token >> 2) & 31), mask=known, sem="relaxed")
    tl.debug_barrier()
    before = 0
    for first in range(0, tiles, 8 * LANES):
        tile = first + tl.arange(0, 8 * LANES)
        quads = count_bits(tl.load(index + tile, mask=tile < tiles, other=0))
        tl.store(index + tiles + tile, before + tl.cumsum(quads) - quads, mask=tile < tiles)
        before += tl.sum(quads)
    tl.debug_barrier()
    for first in range(0, count, LANES):
        token = tl.load(ids + first + lane, mask=first + lane < count, other=-1)
        known = (token >= 0) & (token < vocab)
        _, place = _find(index, tiles, tl.where(known, token >> 7, tiles), (token >> 2) & 31)
        tl.store(values + place + (token & 3), tl.load(biases + first + lane, mask=known), mask=known)


@triton.jit
def load_biases(index: tensor, values: tensor, vocab: tensor, group: tensor, GROUP: constexpr) -> tensor:
    """The biases of a block's tokens, with 0 for a token that has none. The row must have a table."""
    column = tl.arange(0, GROUP)[None, :]
    quad = (group & (TILE // GROUP - 1)) * (GROUP // QUAD) + column // QUAD
    biased, place = _find(index, tiles_in(vocab), group // (TILE // GROUP), quad)
    return tl.load(values + place + column % QUAD, mask=biased, other=0.0)
