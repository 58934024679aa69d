"""The row that a thread is working on, and opening one of its tiles with every edit applied."""

import math

from portable_sampling.ops.rows import MAX_TEMPERATURE
from portable_sampling.ops.stream import TILE

from ..native.formats import FLOAT32_CODE
from ..native.functions import Float32, float32, inlined, native
from ..native.structs import Struct, constructor
from ..native.vectors import LANES, exp2, largest, load, maximum, prefetch_beyond_tile, store, total, vector, where
from ..native.views import Floats, Ints, LogitRow, as_floats, as_logits, reuse_as_floats
from .bitsets import TILE_WORDS, WORD, ban_unset, has_all_bits, has_bits
from .penalties import Penalties, penalize_tile, penalized
from .soft_cap import NO_CAP, cap_values
from .values import BANNED, LARGEST, LOWEST, clean, clean_lanes, just_above, lowered

#: The end of a tile's linked list.
NO_BIAS = -1
_TOKENS_PER_CANDIDATE = 32


class Row(Struct):
    logits: LogitRow
    tiles: int

    #: It comes before the edits, and does not count as one, because raw scores include it.
    soft_cap: Float32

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
    #: The tokens that DRY and the penalty window change. Each tile has a linked list of them, as it has of biases.
    has_adjustments: bool
    adjusted_ids: Ints
    #: The first `num_dry` entries are DRY's penalties. The others are the window's counts.
    adjustments: Floats
    num_dry: int
    first_adjustment: Ints
    next_adjustment: Ints
    window_repetition: Float32
    window_frequency: Float32
    window_presence: Float32
    #: Whether an adjustment can raise a logit.
    adjustments_raise: bool
    #: Typical-p and XTC ban the logits above this.
    ceiling: Float32

    #: Each tile's best logit after the edits, and -inf up to a multiple of 128 tiles.
    maxima: Floats
    best: Float32
    #: The tiles before this one are known to need no edit and no cleaning.
    plain_tiles: int
    temperature: float
    #: A token's weight is `2 ** ((logit - best) * scale)`.
    scale: Float32

    #: The cuts so far keep the logits from this one up.
    cutoff: Float32
    #: If this is below 1, top-p has yet to raise the cutoff. It is a share of the mass from `top_p_floor` up.
    top_p: float
    top_p_floor: Float32
    cut_temperature: float

    #: The row's mark, if the call has a watermark. Otherwise it is empty.
    mark: Ints

    # What `mass_from` last found. A token's power is the base-2 logarithm of its weight.
    mass: float
    mean_power: float
    power_deviation: float
    #: If these three are for the whole row, the temperature that they are for. Otherwise 0.
    mass_temperature: float

    # Scratch.
    spare_bits: Ints
    candidates: Floats
    tile_list: Floats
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
    """What `set_up` takes: about 0.58 bytes a token."""
    tokens = _whole_tiles(vocab_size)
    by_tile = _whole_tiles(tokens // TILE)
    candidates = _whole_tiles(tokens // _TOKENS_PER_CANDIDATE)
    return 6 * by_tile + 2 * tokens // WORD + candidates + 4 * TILE + LANES


@native
def set_up(row: Row, scratch: Ints, vocab_size: int) -> Ints:
    """Give a new row its scratch. Returns what is left."""
    row.tiles = _whole_tiles(vocab_size) // TILE
    size = _whole_tiles(row.tiles)
    row.maxima, scratch = reuse_as_floats(scratch[:size]), scratch[size:]
    row.tile_bounds, scratch = reuse_as_floats(scratch[:size]), scratch[size:]
    row.tile_noise, scratch = scratch[:size], scratch[size:]
    row.first_bias, scratch = scratch[:size], scratch[size:]
    row.first_adjustment, scratch = scratch[:size], scratch[size:]
    size += LANES  # This list and the candidates are written in whole vectors, which may pass their ends.
    row.tile_list, scratch = reuse_as_floats(scratch[:size]), scratch[size:]
    size = row.tiles * TILE_WORDS
    row.allowed, scratch = scratch[:size], scratch[size:]
    row.spare_bits, scratch = scratch[:size], scratch[size:]
    size = _whole_tiles(row.tiles * TILE // _TOKENS_PER_CANDIDATE) + TILE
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
    """Take other logits, with no soft cap, edits or cuts so far."""
    row.logits, row.best, row.plain_tiles, row.mass_temperature = logits, LARGEST, 0, 0.0
    row.has_bans = row.has_bias = row.has_penalties = row.has_adjustments = False
    row.soft_cap, row.cutoff, row.ceiling, row.top_p = NO_CAP, LOWEST, LARGEST, 1.0
    set_temperature(row, temperature)


@native
def _adjust(row: Row, tile: int) -> None:
    values, entry = row.opened, row.first_adjustment[tile]
    while entry != NO_BIAS:
        at, amount = row.adjusted_ids[entry] % TILE, row.adjustments[entry]
        if entry < row.num_dry:
            values[at] = lowered(values[at], amount)
        else:
            values[at] = penalized(values[at], row.window_repetition, row.window_frequency, row.window_presence, amount)
        entry = row.next_adjustment[entry]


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
    if row.soft_cap != NO_CAP:
        cap_values(values, row.soft_cap)
    if row.has_bans:
        ban_unset(as_logits(values), row.allowed[tile * TILE_WORDS :])
    entry = row.first_bias[tile] if row.has_bias else NO_BIAS
    while entry != NO_BIAS:
        at = row.bias_ids[entry] % TILE
        values[at] = clean(values[at] + row.bias_values[entry])
        entry = row.next_bias[entry]
    if row.has_penalties:
        floor = LOWEST if row.has_adjustments and row.adjustments_raise else floor
        penalize_tile(row.penalties, values[: len(logits)], first, floor)
    if row.has_adjustments:
        _adjust(row, tile)
    if row.ceiling < LARGEST:
        for at in range(0, TILE, LANES):
            x = load(values, at)
            store(values, at, where(x > row.ceiling, BANNED, x))


@native
def is_edited(row: Row) -> bool:
    return bool(row.has_bans | row.has_bias | row.has_penalties | row.has_adjustments | (row.ceiling < LARGEST))


@native
def is_plain(row: Row, tile: int) -> bool:
    """Whether a tile is whole, and neither a soft cap nor an edit changes it."""
    if (tile + 1) * TILE > len(row.logits) or row.ceiling < LARGEST or row.soft_cap != NO_CAP:
        return False
    if row.has_bans and not has_all_bits(row.allowed, tile):
        return False
    if row.has_bias and row.first_bias[tile] != NO_BIAS:
        return False
    if row.has_penalties and (has_bits(row.penalties.seen, tile) or len(row.penalties.drafts) > 0):
        return False
    return not (row.has_adjustments and row.first_adjustment[tile] != NO_BIAS)


@inlined
def _needs_no_copy(row: Row, tile: int) -> bool:
    return tile < row.plain_tiles or (row.best < LARGEST and is_plain(row, tile))


@native
def open_tile(row: Row, tile: int, floor: Float32) -> Floats:
    """A tile's 128 edited logits, until the next is opened.

    No value is +inf. A banned logit may be NaN, and a logit below `floor` may be replaced by any value below `floor`.
    """
    if row.logits.code == FLOAT32_CODE and _needs_no_copy(row, tile):
        return as_floats(row.logits[tile * TILE : (tile + 1) * TILE])
    _copy_tile(row, tile, floor)
    return row.opened


@inlined
def open_unconverted(row: Row, tile: int, floor: Float32) -> LogitRow:
    """The same in any format, for a pass over most of a row."""
    if _needs_no_copy(row, tile):
        return row.logits[tile * TILE : (tile + 1) * TILE]
    _copy_tile(row, tile, floor)
    return as_logits(row.opened)


@inlined
def stream_tile(row: Row, tile: int, unedited: int) -> LogitRow:
    """The same for the first pass over a row, in which a value may be +inf. `unedited` is from `unedited_tiles`."""
    if tile < unedited or is_plain(row, tile):
        prefetch_beyond_tile(row.logits, tile * TILE)
        return row.logits[tile * TILE : (tile + 1) * TILE]
    _copy_tile(row, tile, LOWEST)
    return as_logits(row.opened)


@native
def unedited_tiles(row: Row) -> int:
    """The number of whole tiles, or 0 if the row has a soft cap or any edit."""
    return 0 if is_edited(row) or row.soft_cap != NO_CAP else len(row.logits) // TILE


@native
def logit_of(row: Row, token: int) -> Float32:
    """A token's clean logit after the edits, or -inf if it is below the cutoff or outside the vocabulary."""
    if not 0 <= token < len(row.logits):
        return BANNED
    logit = open_unconverted(row, token // TILE, LOWEST)[token % TILE]
    return logit if logit >= row.cutoff else BANNED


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
def cutoff_at(row: Row, score: float) -> Float32:
    """The lowest logit whose `(logit - best) / temperature` reaches a score."""
    exact = max(row.best + row.temperature * score, LOWEST)
    cutoff = float32(exact)
    return just_above(cutoff) if cutoff < exact else cutoff


@native
def score_of(row: Row, logit: float) -> float:
    """The logarithm of a clean logit's weight, in float64."""
    return float((logit - row.best) / row.temperature if logit > BANNED else BANNED)
