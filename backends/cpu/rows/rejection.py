"""Rejection sampling, for one draft and for a block of them. The target's row counts from its cutoff up."""

import math

from portable_sampling.ops.stream import ACCEPT_STREAM, RESIDUAL_STREAM, TILE

from ..native.functions import Float32, native
from ..native.separate import Separate
from ..native.structs import Struct, constructor
from ..native.vectors import LANES, LOWEST_POWER, exp2, load, store, total, vector, where
from ..native.views import Ints
from .draw import bound_tiles, draw_bounded, pick_token
from .marked_draw import is_marked, race_in_tile
from .mass import mass_from, summarize_and_weigh
from .noise import exponential, random_words, uniform
from .requests import NONE
from .row import Row, logit_of, score_of, weigh_tile
from .values import BANNED, LOWEST, clean

_LEAST_WEIGHT = 2.0**LOWEST_POWER  # `exp2` gives no less, so this stands for 0 too.


class Block(Struct):
    """The verification of one request's drafts. Under token verification its size stays 0."""

    is_on: bool
    columns: Ints
    #: How many drafts are judged together, and how many of those are accepted.
    size: int
    accepted: int
    #: The weight of the accepted drafts.
    weight: float
    #: The logarithm of the weight of all its drafts, and the random number that tests the last of them.
    log_weight: float
    last_uniform: float


new_block = constructor(Block)


@native
def begin_block(block: Block) -> None:
    block.size, block.accepted, block.weight, block.log_weight, block.last_uniform = 0, 0, 1.0, 0.0, 1.0


@native
def _accepting_uniform(row: Row, seed: int, position: int, index: int) -> float:
    random_words(row.token_noise, 0, seed, position, ACCEPT_STREAM, index // 4 * 4)
    return uniform(row.token_noise[index % 4])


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


@Separate
def draw_marked_residual(target: Row, drafter: Row, columns: Ints, ratio: Float32) -> int:
    """NONE if the residual is empty."""
    winner, lead = NONE, 0.0
    for tile in range(target.tiles):
        if target.maxima[tile] >= target.cutoff and _weigh_residual(target, drafter, columns, ratio, tile) > 0:
            winner, lead = race_in_tile(target, tile, winner, lead)
    return winner


@native
def _draw_residual(target: Row, drafter: Row, columns: Ints, ratio: Float32, seed: int, position: int) -> int:
    winner, lead = draw_marked_residual(target, drafter, columns, ratio) if is_marked(target.mark) else NONE, 0.0
    if winner != NONE:
        return winner
    bound_tiles(target, target.cutoff, seed, position, RESIDUAL_STREAM)
    for tile in range(target.tiles):
        if target.tile_bounds[tile] > lead:
            score = _weigh_residual(target, drafter, columns, ratio, tile) / exponential(target.tile_noise[tile])
            if score > lead:
                winner, lead = tile, score
    if winner == NONE:
        return draw_bounded(target, target.cutoff, seed, position, RESIDUAL_STREAM)
    _weigh_residual(target, drafter, columns, ratio, winner)
    return pick_token(target, winner, seed, position, RESIDUAL_STREAM)


@native
def _draft_mass(drafter: Row) -> float:
    return mass_from(drafter, LOWEST) if drafter.best > BANNED else 1.0


@native
def _column_of(block: Block, token: int) -> int:
    return int(block.columns[token] if block.columns.given else token)


@Separate
def verify(block: Block, step: int, target: Row, drafter: Row, draft: int, seed: int, position: int) -> int:
    """Returns the draft if it is accepted, and else `~token` for the token that replaces it.

    Both rows have been summarized, and the target's has a token. A draft in the block has been judged already.
    """
    if step < block.accepted:
        return draft
    target_mass, draft_mass = mass_from(target, target.cutoff), _draft_mass(drafter)
    if step < block.size:
        draft_mass *= block.weight
    else:
        needed = _probability(drafter, draft_mass, _column_of(block, draft))
        needed *= _accepting_uniform(target, seed, position, step if block.is_on else 0)
        if needed < _probability(target, target_mass, draft):
            return draft
    return ~_draw_residual(target, drafter, block.columns, target_mass / draft_mass, seed, position)


@native
def _residual_mass(target: Row, drafter: Row, columns: Ints, ratio: Float32) -> float:
    mass = 0.0
    for tile in range(target.tiles):
        if target.maxima[tile] >= target.cutoff:
            mass += _weigh_residual(target, drafter, columns, ratio, tile)
    return mass


@native
def add_draft(block: Block, target: Row, only: int, drafter: Row, draft: int, seed: int, position: int) -> None:
    """Test the block so far against the row after it, and then add that row's draft. `drafter` has been begun.

    The target's row has been summarized, unless it keeps just the token `only`. Otherwise `only` is negative.
    """
    summarize_and_weigh(drafter, drafter.temperature)
    weight, draft_mass = math.exp(block.log_weight), _draft_mass(drafter)
    target_mass = mass_from(target, target.cutoff) if only < 0 else 1.0
    if block.last_uniform < weight:  # The chance that the block passes is at most its weight.
        if only < 0:
            ratio = target_mass / (draft_mass * weight)
            residual = _residual_mass(target, drafter, block.columns, ratio) * weight / target_mass
        else:
            residual = max(weight - _probability(drafter, draft_mass, _column_of(block, only)), 0.0)
        if block.last_uniform * (residual + 1 - weight) < residual:
            block.accepted, block.weight = block.size, weight
    p = _probability(target, target_mass, draft) if only < 0 else 1.0 if draft == only else 0.0
    q = _probability(drafter, draft_mass, _column_of(block, draft))
    block.log_weight = BANNED if p == 0 else 0.0 if q == 0 else min(block.log_weight + math.log(p) - math.log(q), 0.0)
    block.last_uniform = _accepting_uniform(drafter, seed, position, block.size)
    block.size += 1


@native
def end_block(block: Block) -> None:
    if block.last_uniform < math.exp(block.log_weight):
        block.accepted = block.size
