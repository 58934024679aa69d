"""The one pass over a row's logits, which keeps each tile's maximum."""

from portable_sampling.ops.stream import TILE

from ..native.formats import BFLOAT16, FLOAT16, FLOAT32
from ..native.functions import Float32, inlined, native
from ..native.vectors import LANES, bits_of, flags_of, largest, load, load_unordered, lowest_bit, maximum, vector, where
from ..native.views import Floats, Ints, LogitRow, with_code
from .bitsets import TILE_WORDS, WORD, has_bits
from .penalties import only_lower
from .row import NO_BIAS, Row, maximum_of, open_tile
from .values import BANNED, LARGEST

_FLOAT32, _BFLOAT16, _FLOAT16 = FLOAT32.code, BFLOAT16.code, FLOAT16.code


@inlined
def _maximum(logits: LogitRow, tile: int) -> Float32:
    even = odd = vector(BANNED)
    for word in range(TILE_WORDS):
        x, y = load_unordered(logits, tile * TILE + word * WORD)
        even, odd = maximum(x, even), maximum(y, odd)
    return largest(maximum(even, odd))


@inlined
def _maximum_among(logits: LogitRow, words: Ints, tile: int) -> Float32:
    low = high = vector(BANNED)
    for word in range(TILE_WORDS):
        bits, first = words[tile * TILE_WORDS + word], tile * TILE + word * WORD
        low = maximum(where(flags_of(bits, 0), load(logits, first), BANNED), low)
        high = maximum(where(flags_of(bits, LANES), load(logits, first + LANES), BANNED), high)
    return largest(maximum(low, high))


@native
def _reopen(row: Row, tile: int) -> None:
    row.maxima[tile] = maximum_of(open_tile(row, tile))


@inlined
def _scan(row: Row, logits: LogitRow) -> None:
    maxima, allowed, whole = row.maxima, row.allowed, len(logits) // TILE
    if row.has_bans:
        for tile in range(whole):
            maxima[tile] = min(_maximum_among(logits, allowed, tile), LARGEST) if has_bits(allowed, tile) else BANNED
    else:
        for tile in range(whole):
            maxima[tile] = min(_maximum(logits, tile), LARGEST)
    if row.has_penalties:
        seen, lowers = row.penalties.seen, only_lower(row.penalties)
        for tile in range(whole):
            if not has_bits(seen, tile) or maxima[tile] == BANNED:
                continue
            # Lowering a token changes its tile's maximum only if it held that, so most counts are never read.
            if not lowers or _maximum_among(logits, seen, tile) >= maxima[tile]:
                _reopen(row, tile)


@native
def summarize(row: Row) -> bool:
    """Fill in `maxima` and `best`. Returns whether any token is left."""
    logits = row.logits
    if logits.code == _FLOAT32:
        _scan(row, with_code(logits, _FLOAT32))
    elif logits.code == _BFLOAT16:
        _scan(row, with_code(logits, _BFLOAT16))
    else:
        _scan(row, with_code(logits, _FLOAT16))
    if len(logits) % TILE:
        _reopen(row, row.tiles - 1)
    if row.has_bias:
        for tile in range(row.tiles):
            if row.first_bias[tile] != NO_BIAS:
                _reopen(row, tile)
    if row.has_penalties:
        drafts = row.penalties.drafts
        for at in range(len(drafts)):
            token = drafts[at]
            if 0 <= token < len(logits):
                _reopen(row, token // TILE)
    row.best = maximum_of(row.maxima)
    return bool(row.best > BANNED)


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
    return tile * TILE + _first_from(open_tile(row, tile), row.best)
