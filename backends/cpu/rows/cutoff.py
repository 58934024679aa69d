"""Min-p, top-k and top-p as one number, the cutoff: a token stays if its logit is at least that."""

import math

from portable_sampling.ops.cuts import OVER_ALL, OVER_TOP_K
from portable_sampling.ops.stream import TILE

from ..native.functions import Float32, native
from ..native.vectors import LANES, bits_of, keep_only, load, maximum, store, vector
from ..native.views import Floats, Ints
from .bitsets import TILE_WORDS, WORD
from .mass import WEIGHTLESS_SCORE, mass_from
from .row import Row, cutoff_at, open_tile, set_temperature
from .search import COUNT, MASS, candidates_of, collect, room_of, search, search_row, split, tiles_from
from .values import BANNED, LARGEST, LOWEST, ban_all

#: A logistic distribution's log-odds change by 1 over this many of its standard deviations.
DEVIATIONS_PER_LOG_ODDS = math.sqrt(3) / math.pi
_GROUPS_PER_TOKEN = 4
_SURPLUS = 1.15  # A first guess for a large top-k aims at this many times k tokens,
_MOST_TILES = 0.97  # but at no more than this share of the tiles.


@native
def min_p_cutoff(row: Row, min_p: float) -> Float32:
    return cutoff_at(row, math.log(min(min_p, 1.0))) if min_p > 0 else LOWEST


@native
def _group_maxima(row: Row, wanted: int) -> Floats:
    """The maxima of about this many groups of tiles. Neighbours, which are often alike, fall in different groups."""
    maxima, groups = row.maxima, row.tile_bounds[: (wanted + TILE - 1) // TILE * TILE]
    for first in range(0, len(groups), LANES):
        best = vector(BANNED)
        for at in range(first, len(maxima), len(groups)):
            best = maximum(load(maxima, at), best)
        store(groups, first, best)
    return groups


@native
def _top_k_cutoff(row: Row, cutoff: Float32, top_k: int) -> tuple[Float32, Floats]:
    """Returns what `search_row` does."""
    # The k-th best logit is at least the k-th best maximum of any groups of tokens. For a larger k, this takes the
    # number of tiles in which a few more than k tokens would lie, if they were spread at random.
    tiles = float(top_k)
    if _GROUPS_PER_TOKEN * top_k > row.tiles:
        tiles = row.tiles * min(1 - math.exp(-_SURPLUS * top_k / row.tiles), _MOST_TILES)
    guess = search(row, _group_maxima(row, _GROUPS_PER_TOKEN * top_k), cutoff, row.best, tiles, COUNT)
    count = collect(row, guess, row.best, COUNT)
    if count <= room_of(row) and (count >= top_k or guess == cutoff):
        candidates = candidates_of(row, count)
        return search(row, candidates, guess, row.best, top_k, COUNT), candidates
    spread = (row.best - guess) / math.log(count + 1.0)
    center = guess + spread * math.log(count / len(row.logits))
    return search_row(row, guess if count >= top_k else cutoff, top_k, len(row.logits), center, spread, COUNT)


@native
def _top_p_cutoff(row: Row, cutoff: Float32, floor: Float32, top_p: float) -> Float32:
    """Raise a cutoff to the top-p cut of the tokens from the floor up."""
    mass = mass_from(row, floor)
    center, spread = row.best + row.mean_power / row.scale, DEVIATIONS_PER_LOG_ODDS * row.power_deviation / row.scale
    cutoff = max(cutoff, cutoff_at(row, WEIGHTLESS_SCORE))
    return search_row(row, cutoff, top_p * mass, mass, center, spread, MASS)[0]


@native
def find_cutoff(row: Row, cutoff: Float32, top_k: int, top_p: float) -> Float32:
    """Raise a cutoff to the k-th best logit, and then to the top-p cut of what is left."""
    if 0 < top_k < len(row.logits):
        cutoff, candidates = _top_k_cutoff(row, cutoff, top_k)
        if top_p < 1 and len(candidates):
            mass, _, lowest, _ = split(row, candidates, cutoff, MASS)
            return search(row, candidates, lowest, row.best, top_p * mass, MASS)
    return _top_p_cutoff(row, cutoff, cutoff, top_p) if top_p < 1 else cutoff


@native
def cut(row: Row, min_p: float, top_k: int, top_p: float, top_p_over: int) -> None:
    """Raise the row's cutoff by the three cuts, at its present temperature.

    A top-p that is not a share of what top-k left is only noted in the row, because a draw can do without its cutoff.
    `finish_top_p` applies it.
    """
    by_min_p = max(row.cutoff, min_p_cutoff(row, min_p))
    floor = row.cutoff if top_p_over in (OVER_TOP_K, OVER_ALL) else by_min_p
    if 0 < top_k < len(row.logits) and top_p_over != OVER_ALL:
        row.cutoff = max(by_min_p, find_cutoff(row, floor, top_k, top_p))
    else:
        row.cutoff = find_cutoff(row, by_min_p, top_k, 1.0)
        row.top_p, row.top_p_floor, row.cut_temperature = top_p, floor, row.temperature


@native
def finish_top_p(row: Row) -> None:
    if row.top_p < 1:
        temperature = row.temperature
        set_temperature(row, row.cut_temperature)
        row.cutoff, row.top_p = _top_p_cutoff(row, row.cutoff, row.top_p_floor, row.top_p), 1.0
        set_temperature(row, temperature)


@native
def set_kept_bits(row: Row, words: Ints) -> None:
    """Set the bit of each token from the row's cutoff up, in words that are 0."""
    cutoff, tiles = row.cutoff, tiles_from(row, row.cutoff, COUNT)[0]
    for at in range(len(tiles)):
        tile = int(tiles[at])
        values, own = open_tile(row, tile, cutoff), words[tile * TILE_WORDS : (tile + 1) * TILE_WORDS]
        for word in range(len(own)):
            low, high = load(values, word * WORD), load(values, word * WORD + LANES)
            own[word] = bits_of(low >= cutoff) | bits_of(high >= cutoff) << LANES


@native
def keep_between(row: Row, low: Float32, high: Float32) -> None:
    """Ban the row's other logits, in place. +inf counts as the largest finite value."""
    high = high if high < LARGEST else -BANNED
    for tile in range(row.tiles):
        logits = row.logits[tile * TILE : (tile + 1) * TILE]
        if row.maxima[tile] < low:
            ban_all(logits)
        elif low == LOWEST and row.maxima[tile] <= high:
            continue
        elif len(logits) == TILE:
            for at in range(0, TILE, LANES):
                x = load(logits, at)
                keep_only(logits, at, (x >= low) & (x <= high))
        else:
            for at in range(len(logits)):
                if not low <= logits[at] <= high:
                    logits[at] = BANNED
