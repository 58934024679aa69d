"""The row that a thread is working on, and opening one of its tiles with every edit applied."""

import math

from portable_sampling.ops.rows import MAX_TEMPERATURE
from portable_sampling.ops.stream import TILE

from ..native.formats import FLOAT32_CODE
from ..native.functions import Float32, native
from ..native.structs import Struct, constructor
from ..native.vectors import LANES, exp2, largest, load, maximum, store, total, vector, where
from ..native.views import Floats, Ints, LogitRow, as_floats, as_logits, reuse_as_floats
from .bitsets import TILE_WORDS, WORD, ban_unset
from .penalties import Penalties, penalize_tile
from .values import BANNED, LARGEST, LOWEST, clean, clean_lanes

NO_BIAS = -1
_TOKENS_PER_CANDIDATE = 64


class Row(Struct):
    logits: LogitRow
    tiles: int

    # The edits, in their order.
    has_bans: bool
    #: A bit for each token that no ban removes.
    allowed: Ints
    has_bias: bool
    bias_ids: Ints
    bias_values: Floats
    #: Each tile's biases are a linked list of places in `bias_ids`.
    first_bias: Ints
    next_bias: Ints
    has_penalties: bool
    penalties: Penalties

    #: Each tile's best logit after the edits, and -inf up to a multiple of 128 tiles.
    maxima: Floats
    best: Float32
    temperature: float
    #: A token's weight is `2 ** ((logit - best) * scale)`.
    scale: Float32

    # Scratch.
    spare_bits: Ints
    candidates: Floats
    tile_noise: Ints
    tile_bounds: Floats
    opened: Floats
    weights: Floats
    token_noise: Ints


new_row = constructor(Row)


@native
def _whole_tiles(count: int) -> int:
    return -(-count // TILE) * TILE


def scratch_words(vocab_size: int) -> int:
    """What `set_up` takes: about 0.45 bytes a token."""
    tokens = _whole_tiles(vocab_size)
    by_tile = _whole_tiles(tokens // TILE)
    candidates = _whole_tiles(tokens // _TOKENS_PER_CANDIDATE)
    return 4 * by_tile + 2 * tokens // WORD + candidates + 3 * TILE


@native
def set_up(row: Row, scratch: Ints, vocab_size: int) -> Ints:
    """Give a new row its scratch. Returns what is left."""
    row.tiles = _whole_tiles(vocab_size) // TILE
    size = _whole_tiles(row.tiles)
    row.maxima, scratch = reuse_as_floats(scratch[:size]), scratch[size:]
    row.tile_bounds, scratch = reuse_as_floats(scratch[:size]), scratch[size:]
    row.tile_noise, scratch = scratch[:size], scratch[size:]
    row.first_bias, scratch = scratch[:size], scratch[size:]
    size = row.tiles * TILE_WORDS
    row.allowed, scratch = scratch[:size], scratch[size:]
    row.spare_bits, scratch = scratch[:size], scratch[size:]
    size = _whole_tiles(row.tiles * TILE // _TOKENS_PER_CANDIDATE)
    row.candidates, scratch = reuse_as_floats(scratch[:size]), scratch[size:]
    row.opened, scratch = reuse_as_floats(scratch[:TILE]), scratch[TILE:]
    row.weights, scratch = reuse_as_floats(scratch[:TILE]), scratch[TILE:]
    row.token_noise, scratch = scratch[:TILE], scratch[TILE:]
    for tile in range(row.tiles, len(row.maxima)):
        row.maxima[tile] = BANNED
    return scratch


@native
def set_temperature(row: Row, temperature: float) -> None:
    """The maxima and any cutoff are logits, so they still hold."""
    row.temperature = min(temperature, MAX_TEMPERATURE)
    row.scale = 1 / (math.log(2.0) * row.temperature)


@native
def begin(row: Row, logits: LogitRow, temperature: float) -> None:
    """Take other logits, with no edits so far."""
    row.logits, row.best = logits, LARGEST
    row.has_bans = row.has_bias = row.has_penalties = False
    set_temperature(row, temperature)


@native
def _copy_tile(row: Row, tile: int, floor: Float32) -> None:
    first, values = tile * TILE, row.opened
    logits = row.logits[first : first + TILE]
    if len(logits) == TILE:
        for at in range(0, TILE, LANES):
            store(values, at, clean_lanes(load(logits, at)))
    else:
        for at in range(TILE):
            values[at] = clean(logits[at]) if at < len(logits) else BANNED
    if row.has_bans:
        ban_unset(as_logits(values), row.allowed[tile * TILE_WORDS :])
    entry = row.first_bias[tile] if row.has_bias else NO_BIAS
    while entry != NO_BIAS:
        at = row.bias_ids[entry] % TILE
        values[at] = clean(values[at] + row.bias_values[entry])
        entry = row.next_bias[entry]
    if row.has_penalties:
        penalize_tile(row.penalties, values[: len(logits)], first, floor)


@native
def _needs_no_copy(row: Row, tile: int) -> bool:
    is_edited = row.has_bans or row.has_bias or row.has_penalties
    return bool((tile + 1) * TILE <= len(row.logits) and row.best < LARGEST and not is_edited)


@native
def open_tile(row: Row, tile: int, floor: Float32) -> Floats:
    """A tile's 128 edited logits, until the next is opened.

    No value is +inf. A banned logit may be NaN, and a logit below `floor` may be replaced by any value below `floor`.
    """
    if row.logits.code == FLOAT32_CODE and _needs_no_copy(row, tile):
        return as_floats(row.logits[tile * TILE : (tile + 1) * TILE])
    _copy_tile(row, tile, floor)
    return row.opened


@native
def open_unconverted(row: Row, tile: int) -> LogitRow:
    """The same in any format, for a pass over most of a row."""
    return (
        row.logits[tile * TILE : (tile + 1) * TILE]
        if _needs_no_copy(row, tile)
        else as_logits(open_tile(row, tile, LOWEST))
    )


@native
def maximum_of(values: Floats) -> Float32:
    best = vector(BANNED)
    for at in range(0, len(values), LANES):
        best = maximum(load(values, at), best)
    return largest(best)


@native
def weigh_tile(row: Row, tile: int, cutoff: Float32) -> float:
    """The mass of a tile's tokens from the cutoff up. Their weights are left in `row.weights`."""
    values, weights, best, scale, mass = open_tile(row, tile, cutoff), row.weights, row.best, row.scale, vector(0.0)
    for at in range(0, TILE, LANES):
        x = load(values, at)
        weight = where(x >= cutoff, exp2((x - best) * scale), 0.0)
        store(weights, at, weight)
        mass += weight
    return float(total(mass))


@native
def score_of(row: Row, logit: float) -> float:
    """The logarithm of a clean logit's weight, in float64."""
    return float((logit - row.best) / row.temperature if logit > BANNED else BANNED)
