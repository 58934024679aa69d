"""Picking the tile in at most two rounds, however much the cuts take away.

A cut only removes mass, so a tile's uncut score bounds its real one. The leading tile is opened first. If it falls
below any other tile's bound, all such tiles are weighed together.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.blocks import by_tile
from ..kernels.common.noise import uniform
from ..kernels.common.scalars import SMALLEST, TILE, weight
from ..kernels.sample.summary import load_summary, tiles_in
from .gumbel_argmax import Key, highest, over_noise
from .source import Source, list_tiles, open_listed


@triton.jit
def argmax_tile(
    source: Source, threshold: tensor, best: tensor, temperature: tensor, key: Key, has_cuts: tensor, CHUNK: constexpr
) -> tuple[tensor, tensor]:
    """The best uncut score, and the tile that has it. If `has_cuts`, every tile's score is left in the buffer."""
    tiles, lane = tiles_in(source.vocab), tl.arange(0, CHUNK // 2)
    leads, leaders = tl.zeros(lane.shape, tl.float32), lane
    for first in range(0, tiles, CHUNK // 2):
        tile = first + lane
        top, mass = load_summary(source.summary, tiles, tile, best, temperature)
        u = uniform(key.low, key.high, key.position, key.stream, first, CHUNK // 2, True, True)
        score = tl.where(top > threshold, over_noise(mass, u), -1.0)
        if has_cuts:
            tl.store(source.buffer + tile, score, mask=tile < tiles)
        leads, leaders = tl.maximum(leads, score), tl.where(score > leads, tile, leaders)
    lead, leader = highest(leads, leaders)
    return lead, leader


@triton.jit
def _best_other(bounds: tensor, tiles: tensor, excluded: tensor, ceiling: tensor, CHUNK: constexpr) -> tensor:
    """The best bound that is not above the ceiling, leaving out one tile's."""
    found = 0.0
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        bound = tl.load(bounds + tile, mask=tile < tiles, other=0.0)
        found = tl.maximum(found, tl.max(tl.where((bound <= ceiling) & (tile != excluded), bound, 0.0)))
    return found


@triton.jit
def refine_tile(
    source: Source,
    tile: tensor,
    x: tensor,
    bound: tensor,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> tuple[tensor, tensor]:
    """From the leading tile and its logits: the tile that wins above the threshold, and the share of its mass above the
    threshold that it must keep."""
    tiles, bounds = tiles_in(source.vocab), source.buffer
    weights = weight(x, best, temperature)
    kept, whole = tl.split(tl.sum(tl.join(tl.where(x > threshold, weights, 0.0), weights), axis=0))
    score = bound * (kept / whole)
    tl.debug_barrier()
    rival = _best_other(bounds, tiles, tile, bound, CHUNK)
    if rival > score:
        listed = list_tiles(source, bounds, score, CHUNK)
        rival, score = _best_other(bounds, tiles, -1, score, CHUNK), 0.0
        for block in range(tl.cdiv(listed, ROW_TILES)):
            entry = tl.arange(0, ROW_TILES) + block * ROW_TILES
            rivals = tl.load(source.tile_list + entry, mask=entry < listed, other=0)
            tiled = by_tile(open_listed(source, listed, block, ROW_TILES, TILE)[0])
            tile_weights = weight(tiled, best, temperature)
            above = tl.sum(tl.where(tiled > threshold, tile_weights, 0.0), axis=1)
            share = above / tl.maximum(tl.sum(tile_weights, axis=1), SMALLEST)
            scores = tl.where(entry < listed, share * tl.load(bounds + rivals), 0.0)
            lead, leader = highest(scores, rivals)
            second = tl.max(tl.where(rivals == leader, 0.0, scores))
            tile = tl.where(lead > score, leader, tile)
            rival, score = tl.maximum(tl.maximum(rival, second), tl.minimum(score, lead)), tl.maximum(score, lead)
    return tile, rival / score
