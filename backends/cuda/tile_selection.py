"""Picking the tile in at most two rounds, however much the cuts take away.

A cut only removes mass, so a tile's uncut score bounds its real one. The leading tile is opened first. If it falls
below any other tile's bound, all such tiles are weighed together.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.blocks import by_tile
from ..kernels.common.noise import exponential, uniform
from ..kernels.common.scalars import SMALLEST, weight
from ..kernels.sample.summary import load_summary, tiles_in
from .source import GROUP, list_tiles, load_listed, open_edited


@triton.jit
def argmax_tile(
    source: tl.tuple,
    vocab: tensor,
    summary: tensor,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    key_low: tensor,
    key_high: tensor,
    position: tensor,
    stream: tensor,
    has_cuts: tensor,
    CHUNK: constexpr,
    UNSIGNED: constexpr,
) -> tuple[tensor, tensor]:
    """The tile with the best uncut score, and that score. If `has_cuts`, every tile's is left in the buffer."""
    tiles, winner, lead = tiles_in(vocab), 0, -1.0
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        top, mass = load_summary(summary, tiles, tile, best, temperature)
        noise = exponential(uniform(key_low, key_high, position, stream, first, CHUNK, UNSIGNED))
        score = tl.where(top > threshold, mass / noise, -1.0)
        if has_cuts:
            tl.store(source[2][1] + tile, score, mask=tile < tiles)
        highest, where = tl.max(score, axis=0, return_indices=True)
        winner, lead = tl.where(highest > lead, first + where, winner), tl.maximum(lead, highest)
    return winner, lead


@triton.jit
def _best_other(bounds: tensor, tiles: tensor, excluded: tensor, ceiling: tensor, CHUNK: constexpr) -> tensor:
    """The best bound that is not above the ceiling, leaving out one tile's."""
    found = 0.0
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        bound = tl.load(bounds + tile, mask=(tile < tiles) & (tile != excluded), other=0.0)
        found = tl.maximum(found, tl.max(tl.where(bound <= ceiling, bound, 0.0)))
    return found


@triton.jit
def refine_tile(
    source: tl.tuple,
    vocab: tensor,
    tile: tensor,
    x: tensor,
    bound: tensor,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """From the leading tile: the one that wins above the threshold, its logits, and a mass that it must keep."""
    tiles, bounds = tiles_in(vocab), source[2][1]
    kept = tl.sum(tl.where(x > threshold, weight(x, best, temperature), 0.0))
    score = bound * (kept / tl.sum(weight(x, best, temperature)))
    tl.debug_barrier()
    rival = _best_other(bounds, tiles, tile, bound, CHUNK)
    if rival > score:
        listed = list_tiles(source, vocab, bounds, score, CHUNK)
        rival, score = _best_other(bounds, tiles, -1, score, CHUNK), 0.0
        for block in range(tl.cdiv(listed, ROW_TILES)):
            entry = tl.arange(0, ROW_TILES) + block * ROW_TILES
            tiled = by_tile(load_listed(source, vocab, listed, block, threshold, ROW_TILES, GROUP)[0])
            weights = weight(tiled, best, temperature)
            share = tl.sum(tl.where(tiled > threshold, weights, 0.0), axis=1) / tl.maximum(
                tl.sum(weights, axis=1), SMALLEST
            )
            scores = share * tl.load(bounds + tl.load(source[2][0] + entry, mask=entry < listed, other=0))
            highest, where = tl.max(scores, axis=0, return_indices=True)
            second = tl.max(tl.where(tl.arange(0, ROW_TILES) == where, 0.0, scores))
            if highest > score:
                tile = tl.load(source[2][0] + block * ROW_TILES + where)
            rival, score = tl.maximum(tl.maximum(rival, second), tl.minimum(score, highest)), tl.maximum(score, highest)
        x = open_edited(source, vocab, tile)
        kept = tl.sum(tl.where(x > threshold, weight(x, best, temperature), 0.0))
    return tile, x, kept * (rival / score)
