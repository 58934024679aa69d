"""Reopening tiles of a row, with its edits applied again in registers.

A source is the tuple (logits of the row, edits, scratch). The edits are `(row, slot, *Edits)`, or empty for none. The
scratch is (tile list, candidate buffer, its capacity), and belongs to this row alone.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.blocks import groups_from, load_block
from ..kernels.common.scalars import BANNED, MAX_VOCAB, TILE, clean
from ..kernels.sample.edits import edited
from ..kernels.sample.summary import tiles_in

GROUP = constexpr(8)


@triton.jit
def _load(source: tl.tuple, vocab: tensor, first: tensor, last: tensor, group: tensor) -> tensor:
    x = load_block(source[0], vocab, first, group, True, BANNED, GROUP)
    if len(source[1]) > 0:  # noqa: SIM108  Triton compiles both sides of a conditional expression.
        x = edited(x, first, last, group, vocab, *source[1], GROUP)
    else:
        x = clean(x)
    return x


@triton.jit
def open_edited(source: tl.tuple, vocab: tensor, tile: tensor) -> tensor:
    first = tile * TILE
    return tl.reshape(_load(source, vocab, first, first + (TILE - 1), groups_from(first, 1, GROUP)), (TILE,))


@triton.jit
def list_tiles(source: tl.tuple, vocab: tensor, summary: tensor, threshold: tensor, CHUNK: constexpr) -> tensor:
    """List the tiles that reach above the threshold, and return how many there are."""
    tiles, listed = tiles_in(vocab), 0
    tl.debug_barrier()  # Other threads may still be reading the last list.
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        above = (tl.load(summary + tile, mask=tile < tiles, other=BANNED) > threshold).to(tl.int32)
        tl.store(source[2][0] + listed + tl.cumsum(above) - 1, tile, mask=above != 0)
        listed += tl.sum(above)
    tl.debug_barrier()
    return listed


@triton.jit
def load_listed(
    source: tl.tuple,
    vocab: tensor,
    listed: tensor,
    block: tensor,
    threshold: tensor,
    ROW_TILES: constexpr,
    _GROUP: constexpr,
) -> tuple[tensor, bool]:
    """One block of the listed tiles. It is a LOAD for `cutoff.measure`, with the list's length as the summary."""
    lane = tl.arange(0, ROW_TILES * TILE // GROUP)[:, None]
    entry = block * ROW_TILES + lane // (TILE // GROUP)
    tile = tl.load(source[2][0] + entry, mask=entry < listed, other=MAX_VOCAB // TILE)
    return _load(source, vocab, 0, vocab - 1, tile * (TILE // GROUP) + lane % (TILE // GROUP)), True
