"""The one pass over a row's logits, which keeps each tile's maximum."""

from portable_sampling.ops.stream import TILE

from ..native.formats import BFLOAT16_CODE, FLOAT16_CODE, FLOAT32_CODE
from ..native.functions import Float32, float32, inlined, native
from ..native.vectors import LANES, bits_of, load, lowest_bit, store, where
from ..native.views import Floats, LogitRow, with_code
from .bitsets import has_all_bits, has_bits
from .penalties import only_lower
from .row import Row, maximum_of, open_tile, unedited_tiles
from .soft_cap import NO_CAP, cap_values
from .tile_maximum import maximum_among, tile_maximum
from .values import BANNED, LARGEST, LOWEST

_UNKNOWN = float32("inf")  # The tile must be opened to find its maximum.


@native
def _forget(row: Row, token: int) -> None:
    if 0 <= token < len(row.logits):
        row.maxima[token // TILE] = _UNKNOWN


@inlined
def _scan(row: Row, logits: LogitRow) -> None:
    """Find the maximum of each full tile, after the bans. Mark it as unknown if a penalty may change it."""
    maxima, allowed, whole = row.maxima, row.allowed, len(logits) // TILE
    if not (row.has_bans or row.has_penalties):
        for tile in range(whole):
            maxima[tile] = tile_maximum(logits, tile)
        return
    has_bans, has_penalties = row.has_bans, row.has_penalties
    seen, lowers = (row.penalties.seen, only_lower(row.penalties)) if has_penalties else (allowed, False)
    for tile in range(whole):
        if has_bans and not has_all_bits(allowed, tile):
            best = maximum_among(logits, tile, allowed) if has_bits(allowed, tile) else BANNED
        else:
            best = tile_maximum(logits, tile)
        # Lowering a token changes its tile's maximum only if it held that, so most counts are never read.
        is_penalized = has_penalties and has_bits(seen, tile) and best > BANNED
        maxima[tile] = _UNKNOWN if is_penalized and not (lowers and maximum_among(logits, tile, seen) < best) else best


@native
def find_best(row: Row) -> None:
    """End a pass that has filled in `maxima`."""
    row.best, row.mass_temperature = maximum_of(row.maxima), 0.0
    row.plain_tiles = unedited_tiles(row) if row.best < LARGEST else 0


@native
def _find_unknown_maxima(row: Row) -> None:
    maxima, row.best, row.plain_tiles = row.maxima, LARGEST, 0
    for first in range(0, row.tiles, LANES):
        unknown = bits_of(load(maxima, first) <= LARGEST) ^ (1 << LANES) - 1  # A NaN is unknown too.
        while unknown:
            tile, unknown = first + lowest_bit(unknown), unknown & unknown - 1
            maxima[tile] = maximum_of(open_tile(row, tile, LOWEST))
    find_best(row)


@native
def summarize(row: Row) -> bool:
    """Fill in `maxima` and `best`. Returns whether any token is left."""
    logits = row.logits
    if logits.code == FLOAT32_CODE:
        _scan(row, with_code(logits, FLOAT32_CODE))
    elif logits.code == BFLOAT16_CODE:
        _scan(row, with_code(logits, BFLOAT16_CODE))
    else:
        _scan(row, with_code(logits, FLOAT16_CODE))
    maxima = row.maxima
    if len(logits) % TILE:
        maxima[row.tiles - 1] = _UNKNOWN
    for entry in range(len(row.bias_ids) if row.has_bias else 0):
        _forget(row, row.bias_ids[entry])
    for step in range(len(row.penalties.drafts) if row.has_penalties else 0):
        _forget(row, row.penalties.drafts[step])
    for entry in range(len(row.adjusted_ids) if row.has_adjustments else 0):
        token = row.adjusted_ids[entry]
        if row.adjustments_raise or not logits[token] < maxima[token // TILE]:
            maxima[token // TILE] = _UNKNOWN
    if row.soft_cap != NO_CAP:  # Up to here, the maxima are those of the model's own logits.
        cap_values(maxima, row.soft_cap)
    _find_unknown_maxima(row)
    return bool(row.best > BANNED)


@native
def ban_above(row: Row, ceiling: Float32) -> None:
    """Take the best tokens out of a summarized row. `maxima` and `best` then describe the others."""
    if ceiling < row.best:
        maxima, row.ceiling = row.maxima, ceiling
        for first in range(0, row.tiles, LANES):
            x = load(maxima, first)
            store(maxima, first, where(x > ceiling, _UNKNOWN, x))
        _find_unknown_maxima(row)


@native
def _first_from(values: Floats, cutoff: Float32) -> int:
    for at in range(0, len(values), LANES):
        found = bits_of(load(values, at) >= cutoff)
        if found:
            return int(at + lowest_bit(found))
    return 0


@native
def argmax(values: Floats) -> int:
    return _first_from(values, maximum_of(values))


@native
def first_best(row: Row) -> int:
    """The lowest id among the best tokens of a row that has any."""
    tile = _first_from(row.maxima, row.best)
    return tile * TILE + _first_from(open_tile(row, tile, LOWEST), row.best)
