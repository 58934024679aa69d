"""Rejection sampling for one draft. The target's row counts from its cutoff up."""

import math

from portable_sampling.ops.stream import ACCEPT_STREAM, RESIDUAL_STREAM, TILE

from ..native.functions import Float32, native
from ..native.separate import Separate
from ..native.vectors import LANES, LOWEST_POWER, exp2, load, store, total, vector, where
from ..native.views import Ints
from .draw import bound_tiles, draw_bounded, pick_token
from .mass import mass_from
from .noise import exponential, first_uniform
from .requests import NONE
from .row import Row, logit_of, score_of, weigh_tile
from .values import BANNED, LOWEST, clean

_LEAST_WEIGHT = 2.0**LOWEST_POWER  # `exp2` gives no less, so this stands for 0 too.


@native
def _probability(row: Row, mass: float, token: int) -> float:
    return math.exp(score_of(row, logit_of(row, token))) / mass


@native
def _weigh_columns(drafter: Row, columns: Ints) -> None:
    """As `weigh_tile`, for the columns that stand for one tile of the target."""
    logits, weights = drafter.logits, drafter.weights
    for at in range(TILE):
        column = columns[at] if at < len(columns) else NONE
        weights[at] = clean(logits[column]) if 0 <= column < len(logits) else BANNED
    for at in range(0, TILE, LANES):
        x = load(weights, at)
        store(weights, at, where(x >= LOWEST, exp2((x - drafter.best) * drafter.scale), 0.0))


@native
def _weigh_residual(target: Row, drafter: Row, columns: Ints, ratio: Float32, tile: int) -> float:
    """As `weigh_tile`, for what is left of the target's weights after `ratio` times the drafter's."""
    weigh_tile(target, tile, target.cutoff)
    is_drafted = columns.given or (tile * TILE < len(drafter.logits) and drafter.maxima[tile] > BANNED)
    if columns.given:
        _weigh_columns(drafter, columns[tile * TILE :])
    elif is_drafted:
        weigh_tile(drafter, tile, LOWEST)
    left = vector(0.0)
    for at in range(0, TILE, LANES):
        weight = load(target.weights, at) - (load(drafter.weights, at) * ratio if is_drafted else vector(0.0))
        weight = where(weight > _LEAST_WEIGHT, weight, 0.0)
        store(target.weights, at, weight)
        left += weight
    return float(total(left))


@native
def _draw_residual(target: Row, drafter: Row, columns: Ints, ratio: Float32, seed: int, position: int) -> int:
    bound_tiles(target, target.cutoff, seed, position, RESIDUAL_STREAM)
    winner, lead = NONE, 0.0
    for tile in range(target.tiles):
        if target.tile_bounds[tile] > lead:
            score = _weigh_residual(target, drafter, columns, ratio, tile) / exponential(target.tile_noise[tile])
            if score > lead:
                winner, lead = tile, score
    if winner == NONE:
        return draw_bounded(target, target.cutoff, seed, position, RESIDUAL_STREAM)
    _weigh_residual(target, drafter, columns, ratio, winner)
    return pick_token(target, winner, seed, position, RESIDUAL_STREAM)


@Separate
def verify(target: Row, drafter: Row, columns: Ints, draft: int, seed: int, position: int) -> int:
    """Returns the draft if it is accepted, and else `~token` for the token that replaces it.

    Both rows have been summarized, and the target's has a token.
    """
    target_mass = mass_from(target, target.cutoff)
    draft_mass = mass_from(drafter, LOWEST) if drafter.best > BANNED else 1.0
    needed = _probability(drafter, draft_mass, columns[draft] if columns.given else draft)
    needed *= first_uniform(target.token_noise, seed, position, ACCEPT_STREAM)
    if needed < _probability(target, target_mass, draft):
        return draft
    return ~_draw_residual(target, drafter, columns, target_mass / draft_mass, seed, position)
