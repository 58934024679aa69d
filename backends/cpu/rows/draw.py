"""The seeded draw: the tile with the most mass over its noise, and then likewise a token in it.

A tile's mass is at most 128 times its best token's, so only the few tiles whose bound beats the leader are opened.
"""

from portable_sampling.ops.stream import TILE

from ..native.functions import Float32, float32, native
from ..native.vectors import LANES, bits_of, exp2, load, lowest_bit, maximum, store, vector, where
from .noise import UNIT, WORDS_AT_ONCE, exponential, random_words
from .row import Row, weigh_tile
from .summary import argmax


@native
def bound_tiles(row: Row, cutoff: Float32, seed: int, position: int, stream: int) -> None:
    """Fill in `tile_noise` and `tile_bounds`. A tile with no token from the cutoff up has the bound 0."""
    maxima, noise, bounds, best, scale = row.maxima, row.tile_noise, row.tile_bounds, row.best, row.scale
    for first in range(0, len(maxima), WORDS_AT_ONCE):
        if bits_of(maximum(load(maxima, first), load(maxima, first + LANES)) >= cutoff):
            random_words(noise, first, seed, position, stream, first)
            for at in range(first, first + WORDS_AT_ONCE, LANES):
                x = load(maxima, at)
                bound = exp2((x - best) * scale) * (TILE / UNIT) / (load(noise, at) + 0.5)
                store(bounds, at, where(x >= cutoff, bound, 0.0))
        else:
            store(bounds, first, vector(0.0))
            store(bounds, first + LANES, vector(0.0))


@native
def _score(row: Row, tile: int, cutoff: Float32) -> float:
    """It becomes the tile's bound, which holds for any higher cutoff too."""
    score = weigh_tile(row, tile, cutoff) / exponential(row.tile_noise[tile])
    row.tile_bounds[tile] = score
    return score


@native
def best_rival(row: Row, cutoff: Float32, leader: int, lead: float) -> tuple[int, float]:
    """The best of the other tiles and its score, if that beats `lead`; or else the two given."""
    winner, bounds = leader, row.tile_bounds
    for first in range(0, row.tiles, LANES):
        rivals = bits_of(load(bounds, first) > float32(lead))
        while rivals:
            tile, rivals = first + lowest_bit(rivals), rivals & rivals - 1
            if tile != leader and bounds[tile] > lead:
                score = _score(row, tile, cutoff)
                if score > lead:
                    winner, lead = tile, score
    return winner, lead


@native
def pick_tile(row: Row, cutoff: Float32) -> int:
    leader = argmax(row.tile_bounds)
    return best_rival(row, cutoff, leader, _score(row, leader, cutoff))[0]


@native
def pick_token(row: Row, tile: int, seed: int, position: int, stream: int) -> int:
    """From `row.weights`, which are this tile's. `stream` is the one that picked the tile."""
    weights, noise, first = row.weights, row.token_noise, tile * TILE
    for at in range(0, TILE, WORDS_AT_ONCE):
        random_words(noise, at, seed, position, stream + 1, first + at)
    winner = argmax(weights)
    lead = weights[winner] / exponential(noise[winner])
    for start in range(0, TILE, LANES):
        rivals = bits_of(load(weights, start) > load(noise, start) * (lead * UNIT))
        while rivals:
            at, rivals = start + lowest_bit(rivals), rivals & rivals - 1
            score = weights[at] / exponential(noise[at])
            if score > lead:
                winner, lead = at, score
    return first + winner


@native
def draw_bounded(row: Row, cutoff: Float32, seed: int, position: int, stream: int) -> int:
    """A token from the cutoff up, after `bound_tiles` for this cutoff or a lower one."""
    tile = pick_tile(row, cutoff)
    weigh_tile(row, tile, cutoff)
    return pick_token(row, tile, seed, position, stream)
