"""The cuts as one number, the cutoff: a token stays if its logit is at least that. Nothing is sorted.

A search bisects a range of values. It narrows on the row's own tiles until what is left fits the candidates' buffer.
"""

import math

from portable_sampling.ops.stream import TILE

from ..native.functions import Float32, float32, native
from ..native.vectors import (
    LANES,
    bits_of,
    exp2,
    keep_only,
    largest,
    load,
    lowest_bit,
    maximum,
    minimum,
    smallest,
    store,
    total,
    vector,
    where,
)
from ..native.views import Floats
from .row import Row, open_tile, weigh_tile
from .values import BANNED, LARGEST, LOWEST, ban_all, just_above, sort_key, value_of

#: What a search adds up.
COUNT, MASS = False, True
_WEIGHTLESS_SCORE = -40.0  # A whole vocabulary of such tokens has 4e-12 of the best one's mass.
_ROUNDS_BY_VALUE = 16
_GROUPS_PER_TOKEN = 4
_OVERFLOW = -1


@native
def cutoff_at(row: Row, score: float) -> Float32:
    """The lowest logit whose `(logit - best) / temperature` reaches a score."""
    exact = max(row.best + row.temperature * score, LOWEST)
    cutoff = float32(exact)
    return just_above(cutoff) if cutoff < exact else cutoff


@native
def min_p_cutoff(row: Row, min_p: float) -> Float32:
    return cutoff_at(row, math.log(min(min_p, 1.0))) if min_p > 0 else LOWEST


@native
def mass_from(row: Row, cutoff: Float32) -> float:
    cutoff, mass = max(cutoff, cutoff_at(row, _WEIGHTLESS_SCORE)), 0.0
    for tile in range(row.tiles):
        if row.maxima[tile] >= cutoff:
            mass += weigh_tile(row, tile, cutoff)
    return mass


@native
def _split(row: Row, values: Floats, pivot: Float32, by_mass: bool) -> tuple[float, Float32, Float32]:
    """The count or mass from the pivot up, the lowest of those values, and the highest of the others."""
    amount, best, scale, above, below = 0.0, row.best, row.scale, vector(LARGEST), vector(BANNED)
    for first in range(0, len(values), TILE):
        part = vector(0.0)
        for at in range(first, first + TILE, LANES):
            x = load(values, at)
            part += where(x >= pivot, exp2((x - best) * scale) if by_mass else vector(1.0), 0.0)
            above = minimum(where(x >= pivot, x, LARGEST), above)
            below = maximum(where(x >= pivot, BANNED, x), below)
        amount += total(part)
    return amount, smallest(above), largest(below)


@native
def split_row(row: Row, pivot: Float32, by_mass: bool) -> tuple[float, Float32, Float32]:
    amount, above, below = 0.0, LARGEST, BANNED
    for tile in range(row.tiles):
        if row.maxima[tile] >= pivot:
            part, lowest, highest = _split(row, open_tile(row, tile, LOWEST), pivot, by_mass)
            amount, above, below = amount + part, min(above, lowest), max(below, highest)
        else:
            below = max(below, row.maxima[tile])
    return amount, above, below


@native
def pivot_between(low: Float32, high: Float32, rounds: int) -> Float32:
    """Above `low`, and at most `high`. Halving the floats between them is slower at first, but ends in 32 rounds."""
    middle = float32(0.5 * low + 0.5 * high)
    if rounds < _ROUNDS_BY_VALUE and low < middle:
        return middle
    return value_of(sort_key(low) + sort_key(high) + 1 >> 1)


@native
def raised(pivot: Float32, value: Float32) -> Float32:
    """The larger. By keys, so that a search still advances where `torch.set_flush_denormal` makes floats tie."""
    return value_of(max(sort_key(pivot), sort_key(value)))


@native
def search(row: Row, values: Floats, low: Float32, high: Float32, goal: float, by_mass: bool) -> Float32:
    """The highest cutoff from `low` to `high` that keeps `goal` of the values, or else `low`."""
    rounds = 0
    while low < high:
        pivot = pivot_between(low, high, rounds)
        amount, above, below = _split(row, values, pivot, by_mass)
        if amount >= goal:
            low = raised(pivot, min(above, high))
        else:
            high = below
        rounds += 1
    return low


@native
def _collect(row: Row, low: Float32, high: Float32) -> int:
    """Copy the logits from `low` to `high` to the candidates, padded to whole tiles. Returns that size."""
    maxima, candidates, size = row.maxima, row.candidates, 0
    for first in range(0, row.tiles, LANES):
        tiles = bits_of(load(maxima, first) >= low)
        while tiles:
            values, tiles = open_tile(row, first + lowest_bit(tiles), low), tiles & tiles - 1
            for half in range(0, TILE, 64):
                found = 0
                for lane in range(0, 64, LANES):
                    x = load(values, half + lane)
                    found |= bits_of((x >= low) & (x <= high)) << lane
                while found:
                    if size == len(candidates):
                        return _OVERFLOW
                    candidates[size] = values[half + lowest_bit(found)]
                    size, found = size + 1, found & found - 1
    while size % TILE:
        candidates[size] = BANNED
        size += 1
    return size


@native
def _search_row(row: Row, low: Float32, goal: float, by_mass: bool) -> Float32:
    high, beyond, rounds = row.best, 0.0, 0
    while low < high:
        size = _collect(row, low, high)
        if size != _OVERFLOW:
            return search(row, row.candidates[:size], low, high, goal - beyond, by_mass)
        pivot = pivot_between(low, high, rounds)
        amount, above, below = split_row(row, pivot, by_mass)
        if amount >= goal:
            low = raised(pivot, min(above, high))
        else:
            high, beyond = below, amount
        rounds += 1
    return low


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
def find_cutoff(row: Row, cutoff: Float32, top_k: int, top_p: float) -> Float32:
    """Raise a cutoff to the k-th best logit, and then to the top-p cut of what is left."""
    if 0 < top_k < len(row.logits):
        if top_k <= row.tiles:  # The k-th best logit is at least the k-th best maximum of any groups of tokens.
            cutoff = search(row, _group_maxima(row, _GROUPS_PER_TOKEN * top_k), cutoff, row.best, top_k, COUNT)
        size = _collect(row, cutoff, row.best)
        if size != _OVERFLOW:
            candidates = row.candidates[:size]
            cutoff = search(row, candidates, cutoff, row.best, top_k, COUNT)
            if top_p < 1:
                mass, lowest, _ = _split(row, candidates, cutoff, MASS)
                cutoff = search(row, candidates, lowest, row.best, top_p * mass, MASS)
            return cutoff
        cutoff = _search_row(row, cutoff, top_k, COUNT)
    if top_p < 1:
        cutoff = max(cutoff, cutoff_at(row, _WEIGHTLESS_SCORE))
        cutoff = _search_row(row, cutoff, top_p * mass_from(row, cutoff), MASS)
    return cutoff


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
