"""Replacing a row's upper bounds with true logits, until the bounds that are left cannot change its token.

To *settle* a token is to compute its true logit. The row is read through its edits, which never reverse an order, so
an edited upper bound is an upper bound of the edited logit. "What gets computed" in docs/output-layer.md proves that
each of the rules here stops late enough.
"""

from portable_sampling.ops.cuts import OVER_ALL, OVER_TOP_K
from portable_sampling.ops.stream import DRAW_STREAM, TILE

from ..native.functions import Float32, native
from ..native.structs import Struct, constructor
from ..native.vectors import LANES, bits_of, load, lowest_bit, store
from ..native.views import FloatMatrix, Floats, Ints
from ..rows.bitsets import WORD, fill, set_bit
from ..rows.cutoff import find_cutoff, min_p_cutoff
from ..rows.draw import best_rival, bound_tiles, draw_bounded
from ..rows.mass import mass_from
from ..rows.noise import exponential
from ..rows.row import Row, maximum_of, open_tile, set_temperature, weigh_tile
from ..rows.search import COUNT, MASS, search, split
from ..rows.values import BANNED, LOWEST, clean, is_greedy
from .float_products import Product, fill_in
from .ranges import Ranges, is_in_range

#: A decision must hold with this much to spare, which is far more than any backend's `sample` rounds by.
_SPARE = 2e-4
# Top-p's level falls by this many nats in each round. After so many rounds the steps double, so that they end.
_NUCLEUS_STEP, _EVEN_STEPS = 1.5, 16


class Cuts(Struct):
    """A row's settings. A cut that is off has 0, or 1 for top-p."""

    temperature: Float32
    cut_temperature: Float32
    seed: int
    position: int
    min_p: float
    top_k: int
    top_p: float
    top_p_over: int
    #: Whether every token that the cuts keep must be settled, and not just those that decide the draw.
    needs_kept: bool


class Candidates(Struct):
    """The row that a thread is settling."""

    row: Row
    product: Product
    ranges: Ranges
    logits: FloatMatrix
    #: The number of the row, as a list of one.
    rows: Ints
    stale: Ints

    #: A bit for each settled token.
    settled: Ints
    #: The edited logits of the `count` settled tokens.
    values: Floats
    count: int
    #: If a row needs more tokens than `budget`, it is cheaper to give up and compute the whole product.
    budget: int
    has_given_up: bool
    # Scratch.
    pending: Ints
    bounds: Floats


new_cuts, new_candidates = constructor(Cuts), constructor(Candidates)


@native
def _compute_and_check(candidates: Candidates, tokens: Ints) -> None:
    """Write these tokens' true logits. One that lies outside its range shows that the copy is stale."""
    at_row, bounds, product = candidates.rows[0], candidates.bounds, candidates.product
    logits = candidates.logits[at_row]
    for at in range(len(tokens)):
        bounds[at] = logits[tokens[at]]
    fill_in(product, tokens, candidates.rows, candidates.logits)
    for at in range(len(tokens)):
        if not is_in_range(candidates.ranges, at_row, tokens[at], product.scale, bounds[at], logits[tokens[at]]):
            candidates.stale[0], candidates.has_given_up = 1, True


@native
def _list_unsettled(candidates: Candidates, level: Float32, first_tile: int, end_tile: int) -> Ints:
    """The tokens of these tiles that reach the level and are not settled. It is empty if they exceed the budget."""
    row, pending, settled, size = candidates.row, candidates.pending, candidates.settled, 0
    for group in range(first_tile // LANES * LANES, 0 if candidates.has_given_up else end_tile, LANES):
        tiles = bits_of(load(row.maxima, group) >= level)
        while tiles:
            tile, tiles = group + lowest_bit(tiles), tiles & tiles - 1
            if not first_tile <= tile < end_tile:
                continue
            values = open_tile(row, tile, level)
            for at in range(0, TILE, WORD):
                bits = bits_of(load(values, at) >= level) | bits_of(load(values, at + LANES) >= level) << LANES
                bits &= ~settled[(tile * TILE + at) // WORD]
                while bits:
                    pending[size], size, bits = tile * TILE + at + lowest_bit(bits), size + 1, bits & bits - 1
            if candidates.count + size > candidates.budget:
                candidates.has_given_up = True
                return pending[:0]
    return pending[:size]


@native
def _settle_tiles(candidates: Candidates, level: Float32, first_tile: int, end_tile: int) -> bool:
    """Settle the tokens of these tiles from a level up. Returns whether there were any left to settle."""
    row, tokens = candidates.row, _list_unsettled(candidates, level, first_tile, end_tile)
    if len(tokens) == 0:
        return False
    _compute_and_check(candidates, tokens)
    at, values = 0, candidates.values[candidates.count :]
    while at < len(tokens):
        tile = tokens[at] // TILE
        edited = open_tile(row, tile, LOWEST)
        row.maxima[tile] = maximum_of(edited)
        while at < len(tokens) and tokens[at] // TILE == tile:
            set_bit(candidates.settled, tokens[at])
            values[at], at = clean(edited[tokens[at] % TILE]), at + 1
    candidates.count += len(tokens)
    row.best, row.mass_temperature = maximum_of(row.maxima), 0.0  # The mass that the row remembers is now too high.
    return True


@native
def _settle(candidates: Candidates, level: Float32) -> Floats:
    """Settle every token from a level up. Returns the values of all the settled tokens, padded to whole tiles."""
    _settle_tiles(candidates, level, 0, candidates.row.tiles)
    for at in range(0, TILE, LANES):
        store(candidates.values, candidates.count + at, BANNED)
    return candidates.values[: -(-candidates.count // TILE) * TILE]


@native
def _level_of_best(candidates: Candidates, count: int, floor: Float32) -> Float32:
    """Settle the tokens with the `count` best bounds. Returns a level that `count` true logits reach, or the floor."""
    row = candidates.row
    values = _settle(candidates, row.best if count == 1 else find_cutoff(row, floor, count, 1.0))
    return search(row, values, floor, row.best, count, COUNT)


@native
def _is_draw_certain(candidates: Candidates, cuts: Cuts, lowest: Float32, highest: Float32) -> bool:
    """Whether every cutoff from `lowest` to `highest` gives the same token, whatever the unsettled logits are."""
    row = candidates.row
    set_temperature(row, cuts.temperature)
    while not candidates.has_given_up:
        bound_tiles(row, lowest, cuts.seed, cuts.position, DRAW_STREAM)
        token = draw_bounded(row, lowest, cuts.seed, cuts.position, DRAW_STREAM)
        tile = token // TILE
        if _settle_tiles(candidates, lowest, tile, tile + 1):
            continue
        if not open_tile(row, tile, LOWEST)[token % TILE] >= highest:
            return False
        lead = weigh_tile(row, tile, highest) / exponential(row.tile_noise[tile])
        rival = best_rival(row, lowest, tile, lead * (1 - _SPARE))[0]
        if rival == tile:
            return True
        if not _settle_tiles(candidates, lowest, rival, rival + 1):
            return bool(lowest == highest)  # Then two settled tiles nearly tie, as they would in the whole product.
    return False


@native
def _settle_nucleus(candidates: Candidates, cuts: Cuts, floor: Float32) -> None:
    """For a top-p that is a share of the whole row. `floor` is the cutoff of the other cuts.

    The row's mass is at least that of the settled tokens, and at most that of all its present values. Each of the two
    gives one end of a range for top-p's cutoff. Ever lower tokens are settled until that range no longer matters.
    """
    row, level, rounds = candidates.row, float(candidates.row.best), 0
    step = _NUCLEUS_STEP * row.temperature
    while not candidates.has_given_up:
        step *= 2 if rounds >= _EVEN_STEPS else 1
        level, before, rounds = max(level - step, LOWEST), candidates.count, rounds + 1
        set_temperature(row, cuts.cut_temperature)
        values = _settle(candidates, level)
        if level == LOWEST:
            return
        if candidates.count == before and 1 < rounds < _EVEN_STEPS:  # There is a gap below the best tokens.
            continue
        least = split(row, values, LOWEST, MASS)[0]
        highest = max(search(row, values, LOWEST, row.best, cuts.top_p * least * (1 - _SPARE), MASS), level, floor)
        if not cuts.needs_kept and _is_draw_certain(candidates, cuts, floor, highest):
            return  # Most rows end here, without a pass for their mass.
        set_temperature(row, cuts.cut_temperature)
        values = _settle(candidates, level)
        goal = cuts.top_p * mass_from(row, LOWEST) * (1 + _SPARE)
        lowest = search(row, values, floor, row.best, goal, MASS)
        if lowest >= highest:
            return
        if not cuts.needs_kept and lowest > floor and _is_draw_certain(candidates, cuts, lowest, highest):
            return


@native
def settle_row(candidates: Candidates, cuts: Cuts) -> None:
    """For a row that has been summarized at the temperature of its cuts, and has a token left."""
    row = candidates.row
    fill(candidates.settled, 0)
    candidates.count = 0
    top_k = 1 if is_greedy(cuts.temperature) else cuts.top_k
    has_top_p, has_min_p = cuts.top_p < 1 and top_k != 1, cuts.min_p > 0 and top_k != 1
    if not (top_k or has_min_p or has_top_p):
        _is_draw_certain(candidates, cuts, LOWEST, LOWEST)
        return
    level = LOWEST
    ignores_min_p = has_top_p and cuts.top_p_over == OVER_TOP_K  # Top-p then weighs the tokens that min-p cuts.
    if has_min_p or not top_k:  # These cuts depend on the true best logit.
        _settle(candidates, _level_of_best(candidates, 1, LOWEST))
        if has_min_p and not (ignores_min_p and top_k):
            level = min_p_cutoff(row, min(cuts.min_p, 1.0) * (1 - _SPARE))
    if top_k:
        level = _level_of_best(candidates, top_k, level)
    if not (has_top_p and (cuts.top_p_over == OVER_ALL or (not top_k and (ignores_min_p or not has_min_p)))):
        _compute_and_check(candidates, _list_unsettled(candidates, level, 0, row.tiles))
        return
    if top_k or has_min_p:
        _settle(candidates, level)
    _settle_nucleus(candidates, cuts, find_cutoff(row, min_p_cutoff(row, cuts.min_p), top_k, 1.0))
