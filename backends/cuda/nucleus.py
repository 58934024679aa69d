"""Top-p with no top-k, without finding its cutoff.

Draw under a threshold that is known to be too low, and find the lowest logit that the result depends on. If that logit
is inside the nucleus, the true cut would have given the same token. The summary often shows this, or else a few of
the tiles do. If not, one pass decides it, and also narrows the cutoff's range five-fold, so the number of draws is
bounded however close the race.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.scalars import BANNED, SMALLEST, TILE, weight
from ..kernels.sample.summary import mass_of_tiles, tiles_in
from .search import measure, narrowed
from .source import Source, list_tiles, load_listed, open_listed
from .summary import GROUP, SIMT


@triton.jit
def _soon_inside(
    source: Source,
    listed: tensor,
    needed: tensor,
    excess: tensor,
    best: tensor,
    temperature: tensor,
    ROW_TILES: constexpr,
) -> tensor:
    """Whether the listed tiles hold more than `excess` of mass at or below the needed logit.

    It stops once they do, and gives up once the tiles so far make that unlikely, since a full pass follows anyway.
    """
    blocks, block, below, hopeful = tl.cdiv(listed, ROW_TILES), 0, 0.0, True
    while hopeful:
        x, _ = open_listed(source, listed, block, ROW_TILES, TILE)
        below += tl.sum(tl.where(x > needed, 0.0, weight(x, best, temperature)))
        block += 1
        hopeful = (below <= excess) & (block < blocks) & (below * blocks > excess * (block - 1))
    return below > excess


@triton.jit
def check_nucleus(
    source: Source,
    needed: tensor,
    threshold: tensor,
    high: tensor,
    target: tensor,
    best: tensor,
    temperature: tensor,
    p: tensor,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """Whether the needed logit is inside the nucleus; and if not, a narrower range (threshold, high] for the cutoff.

    `target`, the mass that the nucleus must reach, is -1 until a call has returned it.
    """
    inside = needed >= high
    if inside == 0:
        summary, tiles = source.summary, tiles_in(source.vocab)
        if (target < 0) & (threshold == BANNED):
            target = tl.maximum(p * mass_of_tiles(summary, tiles, BANNED, best, temperature, CHUNK), SMALLEST)
        reaching = mass_of_tiles(summary, tiles, needed, best, temperature, CHUNK)
        inside = reaching < target
        if inside == 0:
            # After min-p the summary does not give the whole mass, so the first pass starts from that threshold.
            low = tl.where(target < 0, threshold, needed)
            listed = list_tiles(source, summary, low, CHUNK)
            if (target >= 0) & (listed > ROW_TILES):
                inside = _soon_inside(source, listed, needed, reaching - target, best, temperature, ROW_TILES)
            if inside == 0:
                pivots, masses, least, most = measure(
                    load_listed, source, source.vocab, listed, tl.cdiv(listed, ROW_TILES),
                    low, high, best, temperature, False, ROW_TILES, GROUP, SIMT,
                )  # fmt: skip
                above = tl.max(masses)
                target = tl.where(target < 0, tl.maximum(p * above, SMALLEST), target)
                threshold, high = narrowed(low, pivots, masses, least, most, target)
                inside = (above < target) | (needed >= high)
    return inside, threshold, high, target
