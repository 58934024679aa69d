"""A row's moments: the summary that its log-probabilities, ranks and entropy come from.

They are four planes with one value for each tile. The first two are a summary. The third is the sum of weight times
depth below the tile's maximum. The fourth is how many logits reach a given token's. Raw scores come from the capped but
unedited logits at temperature 1, and the other modes' from the edited logits at the row's temperature.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.stages import sample_and_score

from ..common.blocks import by_tile
from ..common.scalars import LARGEST, LOG2E, TILE

PLANES = constexpr(4)
#: exp is 0 this deep, and stopping here avoids 0 * inf.
DEEPEST = constexpr(-200.0)
RAW = constexpr(sample_and_score.RAW)
_TEMPERED = constexpr(sample_and_score.TEMPERED)
_PROCESSED = constexpr(sample_and_score.PROCESSED)


class Modes(NamedTuple):
    """Each slot's mode of log-probabilities, and whether the call has any cut, as kernel arguments."""

    modes: Tensor
    has_cuts: int

    @classmethod
    def none(cls, words: Tensor) -> "Modes":
        """`words` is any int32 tensor, and is never read."""
        return cls(words, 0)


@triton.jit
def read_mode(modes: tensor, slot: tensor) -> tensor:
    mode = tl.load(modes + slot)
    return tl.where((mode == _TEMPERED) | (mode == _PROCESSED), mode, RAW)


@triton.jit
def is_scored_after_cuts(mode: tensor, greedy: tensor, is_forced: tensor, has_cuts: tensor) -> tensor:
    """Whether a row's moments must wait for its interval or its forced token. The first pass takes the others."""
    return ((mode != RAW) & is_forced) | ((mode == _PROCESSED) & (greedy == 0) & (has_cuts != 0))


@triton.jit
def tile_weights(x: tensor, temperature: tensor) -> tuple[tensor, tensor, tensor]:
    """For [tiles, TILE] logits: each tile's maximum, and each token's depth below it and weight relative to it."""
    top = tl.max(x, axis=1)
    depth = x - tl.maximum(top, -LARGEST)[:, None]
    if temperature is not None:
        depth *= 1.0 / temperature
    return top, tl.maximum(depth, DEEPEST), tl.exp2(depth * LOG2E)


@triton.jit
def store_moments(
    moments: tensor, tiles: tensor, first: tensor, x: tensor, logit: tensor, temperature: tensor = None
) -> None:
    """Store a block's moments. With a `logit` to rank the third plane is left out, and with None the fourth."""
    x = by_tile(x)
    tile = first // TILE + tl.arange(0, x.shape[0])
    top, depth, weights = tile_weights(x, temperature)
    tl.store(moments + tile, top, mask=tile < tiles)
    tl.store(moments + tiles + tile, tl.sum(weights, axis=1), mask=tile < tiles)
    if logit is None:
        tl.store(moments + 2 * tiles + tile, tl.sum(weights * depth, axis=1), mask=tile < tiles)
    else:
        tl.store(moments + 3 * tiles + tile, tl.sum((x >= logit).to(tl.float32), axis=1), mask=tile < tiles)


@triton.jit
def store_moments_by_mode(
    moments: tensor,
    tiles: tensor,
    first: tensor,
    raw: tensor,
    edited: tensor,
    mode: tensor,
    temperature: tensor,
    greedy: tensor,
    has_cuts: tensor,
) -> None:
    """The first pass's moments of a block, in a call with `Modes`."""
    if is_scored_after_cuts(mode, greedy, False, has_cuts) == 0:
        x = tl.where(mode == RAW, raw, edited)
        store_moments(moments, tiles, first, x, None, tl.where(mode == RAW, 1.0, temperature))
