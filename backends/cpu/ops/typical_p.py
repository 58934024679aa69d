"""Typical-p, in place. Nothing is sorted: the search is top-p's, by closeness to the mean score.

A token's *power* is the base-2 logarithm of its weight, and its *closeness* is `-|power - mean power|`.
"""

from portable_sampling.ops.stream import TILE

from ..native.entry import Jobs
from ..native.functions import Float32, float32, inlined, native
from ..native.kernels import kernel
from ..native.vectors import (
    LANES,
    Vector,
    bits_of,
    exp2,
    keep_only,
    largest,
    load,
    lowest_bit,
    maximum,
    minimum,
    smallest,
    total,
    vector,
    where,
)
from ..native.views import Floats, Indices, Ints, Logits
from ..rows.cutoff import pivot_between, raised
from ..rows.requests import NONE, slot_of
from ..rows.row import Row, begin, new_row, open_tile, set_up
from ..rows.summary import summarize
from ..rows.values import BANNED, LOWEST, ban_all, is_greedy
from .launch_specs import by_row

_WEIGHTLESS = float32(-60)  # A whole vocabulary at this power has 1e-12 of the best token's mass.
_LEAST_GOAL = 1e-30  # Any token reaches it, and the empty set does not.
_OVERFLOW = -1


@inlined
def _closeness(row: Row, logits: Vector, mean: Float32) -> Vector:
    power = (logits - row.best) * row.scale
    return minimum(power - mean, mean - power)


@inlined
def _ceiling(row: Row, tile: int, mean: Float32) -> Float32:
    """No token of the tile is closer. If it is negative, it is the closeness of the tile's best."""
    return min((row.maxima[tile] - row.best) * row.scale - mean, float32(0))


@native
def _mass_and_mean(row: Row) -> tuple[float, Float32]:
    mass, moment = 0.0, 0.0
    for tile in range(row.tiles):
        if _ceiling(row, tile, 0.0) >= _WEIGHTLESS:
            values, weights, moments = open_tile(row, tile, LOWEST), vector(0.0), vector(0.0)
            for at in range(0, TILE, LANES):
                power = maximum((load(values, at) - row.best) * row.scale, _WEIGHTLESS)
                weight = where(power > _WEIGHTLESS, exp2(power), 0.0)
                weights += weight
                moments += weight * power
            mass, moment = mass + total(weights), moment + total(moments)
    return mass, float32(moment / mass)


@native
def _split(row: Row, values: Floats, mean: Float32, pivot: Float32) -> tuple[float, Float32, Float32]:
    """The mass that is at least as close as the pivot, the lowest closeness in it, and the highest outside it."""
    mass, inside, outside = 0.0, vector(0.0), vector(BANNED)
    for first in range(0, len(values), TILE):
        part = vector(0.0)
        for at in range(first, first + TILE, LANES):
            x = load(values, at)
            closeness = _closeness(row, x, mean)
            part += where(closeness >= pivot, exp2((x - row.best) * row.scale), 0.0)
            inside = minimum(where(closeness >= pivot, closeness, 0.0), inside)
            outside = maximum(where(closeness >= pivot, BANNED, closeness), outside)
        mass += total(part)
    return mass, smallest(inside), largest(outside)


@native
def _split_row(row: Row, mean: Float32, pivot: Float32) -> tuple[float, Float32, Float32]:
    mass, inside, outside = 0.0, float32(0), BANNED
    for tile in range(row.tiles):
        if _ceiling(row, tile, mean) >= pivot:
            part, lowest, highest = _split(row, open_tile(row, tile, LOWEST), mean, pivot)
            mass, inside, outside = mass + part, min(inside, lowest), max(outside, highest)
        else:
            outside = max(outside, _ceiling(row, tile, mean))
    return mass, inside, outside


@native
def _collect(row: Row, mean: Float32, low: Float32, high: Float32) -> int:
    """Copy the logits whose closeness is from `low` to `high` to the candidates, padded to whole tiles."""
    candidates, size = row.candidates, 0
    for tile in range(row.tiles):
        if _ceiling(row, tile, mean) >= low:
            values = open_tile(row, tile, LOWEST)
            for at in range(0, TILE, LANES):
                closeness = _closeness(row, load(values, at), mean)
                found = bits_of((closeness >= low) & (closeness <= high))
                while found:
                    if size == len(candidates):
                        return _OVERFLOW
                    candidates[size] = values[at + lowest_bit(found)]
                    size, found = size + 1, found & found - 1
    while size % TILE:
        candidates[size] = BANNED
        size += 1
    return size


@native
def _find_cutoff(row: Row, mean: Float32, goal: float) -> Float32:
    """The highest closeness that keeps the goal. It bisects on the row until what is left fits the candidates."""
    low, high, size, beyond, rounds = _WEIGHTLESS, float32(0), _OVERFLOW, 0.0, 0
    while low < high:
        # The answer is nearly always a few powers from the mean, where most tiles need not be opened.
        pivot = max(pivot_between(low, high, rounds), float32(2 * high - 2))
        if size == _OVERFLOW and low > _WEIGHTLESS:
            size = _collect(row, mean, low, high)
        if size == _OVERFLOW:
            mass, inside, outside = _split_row(row, mean, pivot)
        else:
            mass, inside, outside = _split(row, row.candidates[:size], mean, pivot)
            mass += beyond
        if mass >= goal:
            low = raised(pivot, min(inside, high))
        else:
            high, beyond = outside, mass if size == _OVERFLOW else beyond
        rounds += 1
    return low


@native
def _keep_closest(row: Row, mean: Float32, cutoff: Float32) -> None:
    for tile in range(row.tiles):
        logits = row.logits[tile * TILE : (tile + 1) * TILE]
        if _ceiling(row, tile, mean) < cutoff:
            ban_all(logits)
            continue
        values = open_tile(row, tile, LOWEST)
        for first in range(0, len(logits), LANES):
            keep = _closeness(row, load(values, first), mean) >= cutoff
            if first + LANES <= len(logits):
                keep_only(logits, first, keep)
            else:
                for at in range(first, len(logits)):
                    if not bits_of(keep) >> (at - first) & 1:
                        logits[at] = BANNED


@kernel(by_row)
def apply_typical_p(
    jobs: Jobs, logits: Logits, slots: Indices, temperature: Floats, typical_p: Floats, scratch: Ints
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        slot = slot_of(slots, at, len(temperature))
        if slot != NONE and not is_greedy(temperature[slot]) and typical_p[slot] < 1:
            begin(row, logits[at], temperature[slot])
            if summarize(row):
                mass, mean = _mass_and_mean(row)
                _keep_closest(row, mean, _find_cutoff(row, mean, max(typical_p[slot] * mass, _LEAST_GOAL)))
