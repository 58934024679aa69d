"""A row's moments: the summary of its unedited logits that log-probabilities, ranks and entropy come from.

They are four planes with one value for each tile. The first two are a summary at temperature 1. The third is the sum of
weight times depth below the tile's maximum. The fourth is how many logits reach a given token's.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..common.blocks import by_tile
from ..common.scalars import LARGEST, LOG2E, TILE

PLANES = constexpr(4)
#: exp is 0 this deep, and stopping here avoids 0 * inf.
DEEPEST = constexpr(-200.0)


@triton.jit
def tile_weights(x: tensor) -> tuple[tensor, tensor, tensor]:
    """For [tiles, TILE] logits: each tile's maximum, and each token's depth below it and weight relative to it."""
    top = tl.max(x, axis=1)
    depth = x - tl.maximum(top, -LARGEST)[:, None]
    return top, tl.maximum(depth, DEEPEST), tl.exp2(depth * LOG2E)


@triton.jit
def store_moments(moments: tensor, tiles: tensor, first: tensor, x: tensor, logit: tensor) -> None:
    """Store a block's moments. With a `logit` to rank the third plane is left out, and with None the fourth."""
    x = by_tile(x)
    tile = first // TILE + tl.arange(0, x.shape[0])
    top, depth, weights = tile_weights(x)
    tl.store(moments + tile, top, mask=tile < tiles)
    tl.store(moments + tiles + tile, tl.sum(weights, axis=1), mask=tile < tiles)
    if logit is None:
        tl.store(moments + 2 * tiles + tile, tl.sum(weights * depth, axis=1), mask=tile < tiles)
    else:
        tl.store(moments + 3 * tiles + tile, tl.sum((x >= logit).to(tl.float32), axis=1), mask=tile < tiles)
