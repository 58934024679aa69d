"""Finding the highest pivot from which a row's tokens reach a given count or mass. Nothing is sorted.

Passes over the row's own tiles narrow the range of pivots, until the tokens in that range fit the candidates' buffer.
Bisection on the buffer does the rest.

A token's *power* is the base-2 logarithm of its weight. Its *key* is what a search compares with the pivot.
"""

import math

from portable_sampling.ops.stream import TILE

from ..native.functions import Float32, float32, inlined, native
from ..native.vectors import (
    LANES,
    Vector,
    exp2,
    lane_numbers,
    largest,
    load,
    load_tile,
    maximum,
    minimum,
    smallest,
    store,
    store_packed,
    total,
    vector,
    where,
)
from ..native.views import Floats, as_logits
from .row import Row, open_unconverted
from .values import BANNED, LARGEST, LOWEST, sort_key, value_of

#: The kinds of search. The first two use the logit as the key, and add up tokens or weights. The third adds up weights,
#: and its key is `-|power - row.mean_power|`, for the tokens from the row's cutoff up.
COUNT, MASS, TYPICAL = range(3)
_ROUNDS_BY_VALUE = 16
_ROUNDS_BY_GUESS = 8
_TINY = 1e-30


@inlined
def _rising_keys(row: Row, logits: Vector, kind: int) -> Vector:
    """These grow with the logits, and are never below the keys. A tile can thus be judged by its maximum."""
    if kind == TYPICAL:
        return where(logits >= row.cutoff, (logits - row.best) * row.scale - row.mean_power, BANNED)
    return logits


@inlined
def _keys(row: Row, logits: Vector, kind: int) -> Vector:
    rising = _rising_keys(row, logits, kind)
    return minimum(vector(0.0) - rising, rising) if kind == TYPICAL else rising


@native
def tiles_from(row: Row, pivot: Float32, kind: int) -> tuple[Floats, Float32]:
    """The numbers of the tiles that may hold a key from the pivot up, and the highest key in the other tiles.

    The list lasts until the next call.
    """
    maxima, tiles, size, below = row.maxima, row.tile_list, 0, vector(BANNED)
    for first in range(0, row.tiles, LANES):
        keys = _rising_keys(row, load(maxima, first), kind)
        size += store_packed(tiles, size, keys >= pivot, lane_numbers() + float32(first))
        below = maximum(where(keys >= pivot, BANNED, keys), below)
    return tiles[:size], largest(below)


@inlined
def _split_as(
    row: Row, values: Floats, tiles: Floats, pivot: Float32, kind: int
) -> tuple[float, Float32, Float32, Float32]:
    best, scale, mass, counts, above, below = row.best, row.scale, 0.0, vector(0.0), vector(LARGEST), vector(BANNED)
    for at in range(len(tiles) + len(values) // TILE):
        tile = open_unconverted(row, int(tiles[at]), LOWEST) if len(tiles) else as_logits(values[at * TILE :])
        part = vector(0.0)
        for x in load_tile(tile, 0):
            keys = _keys(row, x, kind)
            counts += where(keys >= pivot, 1.0, 0.0)
            above = minimum(where(keys >= pivot, keys, LARGEST), above)
            below = maximum(where(keys >= pivot, BANNED, keys), below)
            part += where(keys >= pivot, exp2((x - best) * scale), 0.0)
        mass += total(part)
    count = total(counts)
    return count if kind == COUNT else mass, count, smallest(above), largest(below)


@native
def _split(
    row: Row, values: Floats, tiles: Floats, pivot: Float32, kind: int
) -> tuple[float, Float32, Float32, Float32]:
    """Split either some values or the row's listed tiles. Each kind gets a loop of its own."""
    if kind == COUNT:
        return _split_as(row, values, tiles, pivot, COUNT)
    if kind == MASS:
        return _split_as(row, values, tiles, pivot, MASS)
    return _split_as(row, values, tiles, pivot, TYPICAL)


@native
def split(row: Row, values: Floats, pivot: Float32, kind: int) -> tuple[float, Float32, Float32, Float32]:
    """The amount and the count from the pivot up, the lowest of those keys, and the highest of the others."""
    return _split(row, values, values[:0], pivot, kind)


@native
def split_row(row: Row, pivot: Float32, kind: int) -> tuple[float, Float32, Float32, Float32]:
    """As `split`, for the whole row."""
    tiles, unopened = tiles_from(row, pivot, kind)
    amount, count, above, below = _split(row, tiles[:0], tiles, pivot, kind)
    return amount, count, above, max(below, unopened)


@native
def _pivot_between(low: Float32, high: Float32, rounds: int) -> Float32:
    """Above `low`, and at most `high`. Halving the floats between them is slower at first, but ends in 32 rounds."""
    middle = float32(0.5 * low + 0.5 * high)
    if rounds < _ROUNDS_BY_VALUE and low < middle:
        return middle
    return value_of(sort_key(low) + sort_key(high) + 1 >> 1)


@native
def _raised(pivot: Float32, value: Float32) -> Float32:
    """The larger. By bits, so that a search still advances where `torch.set_flush_denormal` makes floats tie."""
    return value_of(max(sort_key(pivot), sort_key(value)))


@native
def search(row: Row, values: Floats, low: Float32, high: Float32, goal: float, kind: int) -> Float32:
    """The highest pivot from `low` to `high` that keeps `goal` of the values, or else `low`."""
    rounds = 0
    while low < high:
        pivot = _pivot_between(low, high, rounds)
        amount, _, above, below = split(row, values, pivot, kind)
        if amount >= goal:
            low = _raised(pivot, min(above, high))
        else:
            high = below
        rounds += 1
    return low


@native
def room_of(row: Row) -> int:
    """The most candidates that a row can hold."""
    return len(row.candidates) - TILE


@inlined
def _collect_as(row: Row, tiles: Floats, low: Float32, high: Float32, kind: int) -> int:
    candidates, room, count = row.candidates, room_of(row), 0
    for at in range(len(tiles)):
        free, size = candidates[min(count, room) :], 0
        for x in load_tile(open_unconverted(row, int(tiles[at]), LOWEST if kind == TYPICAL else low), 0):
            keys = _keys(row, x, kind)
            size += store_packed(free, size, (keys >= low) & (keys <= high), x)
        count += size
    return count


@native
def collect(row: Row, low: Float32, high: Float32, kind: int) -> int:
    """Count the logits with keys from `low` to `high`, and copy them to the candidates if they fit."""
    tiles = tiles_from(row, low, kind)[0]
    return _collect_as(row, tiles, low, high, TYPICAL) if kind == TYPICAL else _collect_as(row, tiles, low, high, COUNT)


@native
def candidates_of(row: Row, count: int) -> Floats:
    """What `collect` copied, padded to whole tiles."""
    for at in range(0, TILE, LANES):
        store(row.candidates, min(count, room_of(row)) + at, BANNED)
    return row.candidates[: -(-count // TILE) * TILE]


@native
def _log_odds(amount: float, whole: float, kind: int) -> float:
    """For the usual distributions of logits, this is nearly a linear function of the pivot that keeps the amount."""
    return math.log(max(whole + amount if kind == TYPICAL else amount, _TINY) / max(whole - amount, _TINY))


@native
def _aim(row: Row, pivot: Float32, goal: float, whole: float, tokens: float, kind: int) -> float:
    """The log-odds of an amount that misses the goal by about this many tokens like the pivot's."""
    power = 0.0 if kind == COUNT else (pivot - row.best) * row.scale if kind == MASS else row.mean_power + pivot
    amount = goal + tokens * math.exp(math.log(2.0) * min(power, 0.0))
    return _log_odds(min(max(amount, 0.5 * goal), 0.5 * (goal + whole)), whole, kind)


@native
def search_row(
    row: Row, low: Float32, goal: float, whole: float, center: float, spread: float, kind: int
) -> tuple[Float32, Floats]:
    """As `search`, for a row whose tokens add up to `whole`.

    The first guess is that the pivot which keeps an amount is `center - spread * log-odds`, and each pass corrects that
    line. A guess aims a little past the goal, so that two passes soon enclose it. A bad guess only costs time.

    Also returns the candidates if they hold every token from the result up, and otherwise none.
    """
    top = float32(0) if kind == TYPICAL else row.best
    room, high, beyond = room_of(row), top, 0.0
    count_from_low, count_beyond = float32(len(row.logits)), float32(0)
    pivot, odds, is_enough, rounds = float32(center), 0.0, False, 0
    while low < high and count_from_low - count_beyond > room:
        near = pivot if rounds else float32(center - spread * _log_odds(goal, whole, kind))
        aim = _aim(row, near, goal, whole, -0.25 * room if is_enough else 0.25 * room, kind)
        previous, pivot = pivot, float32(pivot - spread * (aim - odds))
        if pivot <= low and count_from_low == len(row.logits) and rounds < _ROUNDS_BY_GUESS:
            pivot = low  # The tokens from `low` up have not been counted, and may well fall short of the goal.
        elif rounds >= _ROUNDS_BY_GUESS or not low < pivot <= high:
            pivot = _pivot_between(low, high, rounds)
        amount, count, above, below = split_row(row, pivot, kind)
        is_enough, change = amount >= goal, _log_odds(amount, whole, kind) - odds
        if is_enough:
            low, count_from_low = _raised(pivot, min(above, high)), count
        else:
            high, beyond, count_beyond = below, amount, count
        if rounds and change != 0:
            spread = min((previous - pivot) / change, 4 * spread)
        odds, rounds = odds + change, rounds + 1
    if not low < high:
        return low, row.candidates[:0]
    is_whole = count_from_low <= room
    candidates = candidates_of(row, collect(row, low, top if is_whole else high, kind))
    found = search(row, candidates, low, high, goal if is_whole else goal - beyond, kind)
    return found, candidates if is_whole else candidates[:0]
