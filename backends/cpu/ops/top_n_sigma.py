"""Top-n-sigma, in place."""

import math

from portable_sampling.ops.stream import TILE

from ..native.entry import Jobs
from ..native.functions import native
from ..native.kernels import kernel
from ..native.vectors import LANES, load, total, vector, where
from ..native.views import Floats, Indices, Ints, Logits
from ..rows.cutoff import cutoff_at, keep_between
from ..rows.requests import NONE, slot_of
from ..rows.row import Row, begin, new_row, open_tile, set_up
from ..rows.summary import summarize
from ..rows.values import BANNED, LARGEST, LOWEST, is_greedy
from .launch_specs import by_row

_SMALLEST_SQUARES = 1e-30  # Below this, float32 may have lost some.


@native
def _exact_moments(values: Floats, best: float) -> tuple[float, float, float]:
    count, gaps, squares = 0.0, 0.0, 0.0
    for at in range(TILE):
        if values[at] > BANNED:
            gap = values[at] - best
            count, gaps, squares = count + 1, gaps + gap, squares + gap * gap
    return count, gaps, squares


@native
def _moments(values: Floats, best: float) -> tuple[float, float, float]:
    """Of a tile with a token left: their count, and the sums of `logit - best` and of its square.

    The float32 sums are taken about the tile's own mean, where nothing cancels.
    """
    ones, sums, errors, squares = vector(0.0), vector(0.0), vector(0.0), vector(0.0)
    for at in range(0, TILE, LANES):
        x = load(values, at)
        ones += where(x > BANNED, 1.0, 0.0)
        sums += where(x > BANNED, x, 0.0)
    count = total(ones)
    mean = total(sums) / count
    for at in range(0, TILE, LANES):
        x = load(values, at)
        error = where(x > BANNED, x - mean, 0.0)
        errors += error
        squares += error * error
    drift, spread, offset = total(errors), total(squares), mean - best
    if not _SMALLEST_SQUARES <= spread <= LARGEST:
        return _exact_moments(values, best)
    return count + 0.0, drift + count * offset, spread + (2.0 * drift + count * offset) * offset


@native
def _deviation(row: Row) -> float:
    count, gaps, squares = 0.0, 0.0, 0.0
    for tile in range(row.tiles):
        if row.maxima[tile] > BANNED:
            own_count, own_gaps, own_squares = _moments(open_tile(row, tile, LOWEST), row.best)
            count, gaps, squares = count + own_count, gaps + own_gaps, squares + own_squares
    return math.sqrt(max(squares - gaps * gaps / count, 0.0) / count)


@kernel(by_row)
def apply_top_n_sigma(
    jobs: Jobs, logits: Logits, slots: Indices, temperature: Floats, top_n_sigma: Floats, scratch: Ints
) -> None:
    row = new_row()
    set_up(row, scratch, logits.width)
    for at in jobs:
        slot = slot_of(slots, at, len(temperature))
        if slot != NONE and not is_greedy(temperature[slot]) and top_n_sigma[slot] > 0:
            begin(row, logits[at], 1.0)
            if summarize(row):
                keep_between(row, cutoff_at(row, -min(top_n_sigma[slot], LARGEST) * _deviation(row)), LARGEST)
