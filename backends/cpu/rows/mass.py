"""A row's mass, which is the sum of its weights, and the weighted mean and deviation of its powers."""

import math

from ..native.functions import Float32, float32, inlined, native
from ..native.separate import Separate
from ..native.vectors import LOWEST_POWER, Vector, exp2, largest, load_tile, maximum, multiply_add, total, vector, where
from ..native.views import LogitRow
from .row import Row, cutoff_at, open_unconverted, set_temperature, stream_tile, unedited_tiles
from .search import MASS, tiles_from
from .summary import find_best
from .values import BANNED, LARGEST, LOWEST

WEIGHTLESS_SCORE = -40.0  # A whole vocabulary of such tokens has 4e-12 of the best one's mass.
_WEIGHTLESS_POWER = float32(WEIGHTLESS_SCORE / math.log(2.0))
_BANNED_MOMENT = 1e-20  # Banned tokens add less than this, which must not give a certain token an entropy.
_TILES_PER_SUM = 8  # A float32 lane adds up this many tiles, before its sum is added to a float64.


@inlined
def _sums(
    values: LogitRow, best: Float32, scale: Float32, cutoff: Float32, cuts: bool
) -> tuple[Vector, Vector, Vector]:
    """A tile's sums of weight, weight * power and weight * power^2. Without `cuts`, a banned token weighs 2^-100."""
    weights = moments = squares = vector(0.0)
    for x in load_tile(values, 0):
        power = maximum((x - best) * scale, LOWEST_POWER)
        weight = where(x >= cutoff, exp2(power), 0.0) if cuts else exp2(power)
        product = weight * power
        weights, moments, squares = weights + weight, moments + product, multiply_add(product, power, squares)
    return weights, moments, squares


@native
def _keep(row: Row, mass: float, moment: float, square: float) -> None:
    row.mass, row.mean_power = mass, moment / mass if moment < -_BANNED_MOMENT else 0.0
    row.power_deviation = math.sqrt(max(square / mass - row.mean_power * row.mean_power, 0.0))


@native
def mass_from(row: Row, cutoff: Float32) -> float:
    """The mass from the cutoff up. This also sets the row's `mean_power` and `power_deviation` for those tokens."""
    if cutoff == LOWEST and row.mass_temperature == row.temperature:
        return row.mass
    row.mass_temperature = row.temperature if cutoff == LOWEST else 0.0
    cutoff, best, scale = max(cutoff, cutoff_at(row, WEIGHTLESS_SCORE)), row.best, row.scale
    tiles, mass, moment, square = tiles_from(row, cutoff, MASS)[0], 0.0, 0.0, vector(0.0)
    for at in range(len(tiles)):
        weights, moments, squares = _sums(open_unconverted(row, int(tiles[at]), cutoff), best, scale, cutoff, True)
        mass, moment, square = mass + total(weights), moment + total(moments), square + squares
    _keep(row, mass, moment, total(square))
    return mass


@Separate
def summarize_and_weigh(row: Row, temperature: float) -> None:
    """Do the work of `summarize`, and in the same pass that of `mass_from` for the whole row at this temperature.

    The exponentials then cost little, because they are computed while the next logits are on their way from memory.
    The sums are relative to the best logit so far, and are scaled down whenever a better one turns up.
    """
    own_temperature, maxima, unedited = row.temperature, row.maxima, unedited_tiles(row)
    set_temperature(row, temperature)
    scale, best, mass, moment, square = row.scale, LOWEST, 0.0, 0.0, 0.0
    weights = moments = squares = vector(0.0)
    for tile in range(row.tiles):
        values, lanes = stream_tile(row, tile, unedited), vector(BANNED)
        for x in load_tile(values, 0):
            lanes = maximum(x, lanes)
        maxima[tile] = top = min(largest(lanes), LARGEST)
        if top > best or tile % _TILES_PER_SUM == 0:
            mass, moment, square = mass + total(weights), moment + total(moments), square + total(squares)
            weights = moments = squares = vector(0.0)
        if top > best:
            shift = max((best - (top + 0.0)) * scale, LOWEST_POWER)
            factor, best = math.exp(math.log(2.0) * shift), top
            square = factor * (square + shift * (2 * moment + shift * mass))
            mass, moment = factor * mass, factor * (moment + shift * mass)
        if (top - best) * scale > _WEIGHTLESS_POWER:
            own_weights, own_moments, own_squares = _sums(values, best, scale, LOWEST, False)
            weights, moments, squares = weights + own_weights, moments + own_moments, squares + own_squares
    find_best(row)
    if BANNED < row.best < LARGEST:  # A +inf has spoilt the sums.
        _keep(row, mass + total(weights), moment + total(moments), square + total(squares))
        row.mass_temperature = row.temperature
    set_temperature(row, own_temperature)
