"""Top-p with no top-k, without finding its cutoff.

Draw under a cutoff that is too low, and find the lowest logit that the result depends on. If that is inside the
nucleus, the true cutoff gives the same token. If not, the cutoff moves above it.
"""

from portable_sampling.ops.stream import TILE

from ..native.functions import Float32, float32, inlined, native
from ..native.vectors import (
    LANES,
    ROUGHNESS,
    bits_of,
    exp2,
    load,
    load_tile,
    lowest_bit,
    rough_exp2,
    total,
    vector,
    where,
)
from .cutoff import finish_top_p
from .draw import best_rival, draw_bounded
from .noise import exponential
from .row import Row, open_tile, open_unconverted, set_temperature, weigh_tile
from .search import MASS, search
from .values import LARGEST, LOWEST, just_above

_INSIDE, _OUTSIDE, _TOO_CLOSE = range(3)
_MOST_ROUNDS = 8
DEPTH_STEP = float32(3)  # In powers of 2.
NEGLIGIBLE = 1e-7  # A share of the mass.


@native
def _lowest_needed(row: Row, cutoff: Float32, token: int) -> Float32:
    """The token's own logit, or a lower one if its tile needs more mass to beat every other."""
    tile, noise = token // TILE, exponential(row.tile_noise[token // TILE])
    logit = open_tile(row, tile, LOWEST)[token % TILE]
    rival, score = best_rival(row, cutoff, tile, weigh_tile(row, tile, logit) / noise)
    return logit if rival == tile else search(row, open_tile(row, tile, LOWEST), cutoff, logit, score * noise, MASS)


@inlined
def _masses(row: Row, tile: int, floor: Float32, logit: Float32, rough: bool) -> tuple[Float32, Float32]:
    """A tile's mass above a logit, and from the floor up."""
    best, scale = row.best, row.scale
    above = whole = vector(0.0)
    for x in load_tile(open_unconverted(row, tile, floor), 0):
        power = (x - best) * scale
        weight = rough_exp2(power) if rough else exp2(power)
        above += where(x > logit, weight, 0.0)
        whole += where(x >= floor, weight, 0.0)
    return total(above), total(whole)


@inlined
def open_layer(
    row: Row, floor: Float32, logit: Float32, previous: Float32, depth: Float32, rough: bool
) -> tuple[float, float, float]:
    """Open the tiles whose best token has a power from `depth` up to, but without, `previous`.

    Returns their mass above the logit, their other mass from the floor up, and the sum of the lower tiles' best
    weights. Those tiles hold from 1 to 128 times that sum.
    """
    maxima, best, scale = row.maxima, row.best, row.scale
    above, below, unopened = 0.0, 0.0, vector(0.0)
    for first in range(0, row.tiles, LANES):
        x = load(maxima, first)
        power = (x - best) * scale
        unopened += where((x >= floor) & (power < depth), exp2(power), 0.0)
        tiles = bits_of((x >= floor) & (power >= depth) & (power < previous))
        while tiles:
            higher, whole = _masses(row, first + lowest_bit(tiles), floor, logit, rough)
            above, below, tiles = above + higher, below + (whole - higher), tiles & tiles - 1
    return above, below, float(total(unopened))


@inlined
def _place(row: Row, logit: Float32, rough: bool) -> int:
    """A logit is inside the nucleus if the mass above it is less than `top_p` of that from the floor up.

    Tiles are opened, best first, until the bounds on the others' mass decide that.
    """
    top_p, error = row.top_p, ROUGHNESS if rough else 1.0
    above, below, previous, depth = 0.0, 0.0, LARGEST, (logit - row.best) * row.scale
    while True:
        higher, lower, least = open_layer(row, row.top_p_floor, logit, previous, depth, rough)
        above, below = above + higher, below + lower
        if above < top_p * (above + below / error + least):
            return _INSIDE
        if above / error >= top_p * (above / error + below + TILE * least):
            return _OUTSIDE
        if not TILE * least > NEGLIGIBLE * (above + below):
            return _TOO_CLOSE
        previous, depth = depth, depth - DEPTH_STEP


@native
def _is_inside(row: Row, logit: Float32) -> bool:
    temperature = row.temperature
    set_temperature(row, row.cut_temperature)
    place = _place(row, logit, True)
    if place == _TOO_CLOSE:
        place = _place(row, logit, False)
    set_temperature(row, temperature)
    return place == _INSIDE


@native
def draw_from_nucleus(row: Row, seed: int, position: int, stream: int) -> int:
    """Draw from a row whose top-p is still to be applied, after `bound_tiles` for its cutoff."""
    for _ in range(_MOST_ROUNDS):
        token = draw_bounded(row, row.cutoff, seed, position, stream)
        needed = _lowest_needed(row, row.cutoff, token)
        if needed >= row.best or _is_inside(row, needed):
            return token
        row.cutoff = just_above(needed)
    finish_top_p(row)
    return draw_bounded(row, row.cutoff, seed, position, stream)
