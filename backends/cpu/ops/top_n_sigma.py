"""Top-n-sigma. Its sums are taken in the pass that summarizes the row."""

import math

from portable_sampling.ops.stream import TILE
from portable_sampling.stages.top_n_sigma import BFLOAT16_MASK, FLOAT16_MASK

from ..native.entry import Jobs
from ..native.functions import Float32, float32, native
from ..native.kernels import kernel
from ..native.separate import Separate
from ..native.vectors import largest, load_tile, maximum, multiply_add, total, vector, where
from ..native.views import Floats, Indices, Ints, Logits
from ..rows.cutoff import keep_between
from ..rows.requests import NONE, slot_of
from ..rows.row import Row, begin, cutoff_at, new_row, open_tile, set_up, stream_tile, unedited_tiles
from ..rows.summary import find_best
from ..rows.values import BANNED, LARGEST, LOWEST, is_greedy
from .launch_specs import by_row

_BFLOAT16_MASK, _FLOAT16_MASK = float32(BFLOAT16_MASK), float32(FLOAT16_MASK)
_TILES_PER_SUM = 4  # A float32 lane adds up this many tiles, before its sum is added to a float64.
_PILOT_STRIDE = 16
_SMALLEST_SQUARE = 1e-30  # If the mean square is below this, float32 may have lost some.
_MOST_CANCELLATION = 4


@native
def _scan(row: Row, center: Float32, stride: int) -> tuple[float, float, float]:
    """Returns the number of tokens, and the sums of `logit - center` and of its square. It also fills in `maxima`.

    Banned tokens and a model's own masks do not count. With a stride above 1, it reads only a sample of the tiles.
    """
    unedited, maxima, counts, gaps, squares = unedited_tiles(row), row.maxima, vector(0.0), 0.0, 0.0
    for first in range(0, row.tiles, _TILES_PER_SUM * stride):
        own_gaps = own_squares = vector(0.0)
        for tile in range(first, min(first + _TILES_PER_SUM, row.tiles)):
            best, tile_gaps, tile_squares = vector(BANNED), vector(0.0), vector(0.0)
            for x in load_tile(stream_tile(row, tile, unedited), 0):
                is_counted = (x > _BFLOAT16_MASK) & (x != _FLOAT16_MASK)
                gap = where(is_counted, x - center, 0.0)
                best, counts = maximum(x, best), counts + where(is_counted, 1.0, 0.0)
                tile_gaps, tile_squares = tile_gaps + gap, multiply_add(gap, gap, tile_squares)
            maxima[tile] = min(largest(best), LARGEST)
            own_gaps, own_squares = own_gaps + tile_gaps, own_squares + tile_squares
        gaps, squares = gaps + total(own_gaps), squares + total(own_squares)
    return float(total(counts)), gaps, squares


@native
def _exact_sums(row: Row) -> tuple[float, float]:
    """The sums of `logit - best` and of its square, in float64."""
    best, gaps, squares = row.best + 0.0, 0.0, 0.0
    for tile in range(row.tiles):
        values = open_tile(row, tile, LOWEST)
        for at in range(TILE):
            gap = values[at] - best if values[at] > _BFLOAT16_MASK and values[at] != _FLOAT16_MASK else 0.0
            gaps, squares = gaps + gap, squares + gap * gap
    return gaps, squares


@native
def _are_accurate(count: float, gaps: float, squares: float) -> bool:
    in_range = _SMALLEST_SQUARE * count <= squares <= LARGEST
    return bool(in_range and squares <= _MOST_CANCELLATION * (squares - gaps * gaps / count))


@Separate
def summarize_within_sigmas(row: Row, n: Float32) -> None:
    """Do the work of `summarize`, and set the row's cutoff.

    Float32 sums are accurate if they are taken about a center near the mean. A sample of the tiles nearly always gives
    one. If it does not, the pass is repeated about the mean that it found.
    """
    center, count, gaps, squares = float32(0), 0.0, 0.0, 0.0
    for attempt in range(3):
        count, gaps, squares = _scan(row, center, 1 if attempt else _PILOT_STRIDE)
        if attempt and (count == 0 or _are_accurate(count, gaps, squares)):
            break
        if abs(gaps) < LARGEST and count > 0:
            center = float32(center + gaps / count)
    find_best(row)
    row.cutoff = max(row.best, LOWEST)
    if count > 0:
        if not _are_accurate(count, gaps, squares):
            gaps, squares = _exact_sums(row)
        deviation = math.sqrt(max(squares - gaps * gaps / count, 0.0) / count)
        row.cutoff = cutoff_at(row, -min(n, LARGEST) * deviation / row.temperature)


@kernel(lambda given: by_row(given, needs=(summarize_within_sigmas,)))
def apply_top_n_sigma(
    jobs: Jobs, logits: Logits, slots: Indices, temperature: Floats, top_n_sigma: Floats, scratch: Ints
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        slot = slot_of(slots, at, len(temperature))
        if slot != NONE and not is_greedy(temperature[slot]) and top_n_sigma[slot] > 0:
            begin(row, logits[at], 1.0)
            summarize_within_sigmas(row, top_n_sigma[slot])
            if row.best > BANNED:
                keep_between(row, row.cutoff, LARGEST)
