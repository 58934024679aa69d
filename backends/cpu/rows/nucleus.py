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
    load_unordered,
    lowest_bit,
    rough_exp2,
    total,
    vector,
    where,
)
from .cutoff import MASS, find_cutoff, search
from .draw import best_rival, draw_bounded
from .noise import exponential
from .row import Row, open_tile, open_unconverted, weigh_tile
from .values import LARGEST, LOWEST, just_above

_INSIDE, _OUTSIDE, _TOO_CLOSE = range(3)
_MOST_ROUNDS = 8
_DEPTH_STEP = float32(3)  # In powers of 2.
_NEGLIGIBLE = 1e-7  # A share of the mass.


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
    values, best, scale = open_unconverted(row, tile), row.best, row.scale
    above = whole = vector(0.0)
    for at in range(0, TILE, 2 * LANES):
        for x in load_unordered(values, at):
            power = (x - best) * scale
            weight = rough_exp2(power) if rough else exp2(power)
            above += where(x > logit, weight, 0.0)
            whole += where(x >= floor, weight, 0.0)
    return total(above), total(whole)


@inlined
def _place(row: Row, floor: Float32, logit: Float32, top_p: float, rough: bool) -> int:
    """A logit is inside the nucleus if the mass above it is less than `top_p` of that from the floor up.

    An unopened tile holds from 1 to 128 times its maximum's weight. Tiles are opened, best first, until that decides.
    """
    maxima, best, scale, error = row.maxima, row.best, row.scale, ROUGHNESS if rough else 1.0
    above, below, previous, depth = 0.0, 0.0, LARGEST, (logit - best) * scale
    while True:
        unopened = vector(0.0)
        for first in range(0, row.tiles, LANES):
            x = load(maxima, first)
            power = (x - best) * scale
            unopened += where((x >= floor) & (power < depth), exp2(power), 0.0)
            tiles = bits_of((x >= floor) & (power >= depth) & (power < previous))
            while tiles:
                higher, whole = _masses(row, first + lowest_bit(tiles), floor, logit, rough)
                above, below, tiles = above + higher, below + (whole - higher), tiles & tiles - 1
        least = total(unopened)
        if above < top_p * (above + below / error + least):
            return _INSIDE
        if above / error >= top_p * (above / error + below + TILE * least):
            return _OUTSIDE
        if not TILE * least > _NEGLIGIBLE * (above + below):
            return _TOO_CLOSE
        previous, depth = depth, depth - _DEPTH_STEP


@native
def _is_inside(row: Row, floor: Float32, logit: Float32, top_p: float) -> bool:
    place = _place(row, floor, logit, top_p, True)
    return (_place(row, floor, logit, top_p, False) if place == _TOO_CLOSE else place) == _INSIDE


@native
def draw_from_nucleus(row: Row, floor: Float32, top_p: float, seed: int, position: int, stream: int) -> int:
    """After `bound_tiles` for the floor, which is min-p's cutoff."""
    cutoff = floor
    for _ in range(_MOST_ROUNDS):
        token = draw_bounded(row, cutoff, seed, position, stream)
        needed = _lowest_needed(row, cutoff, token)
        if needed >= row.best or _is_inside(row, floor, needed, top_p):
            return token
        cutoff = just_above(needed)
    return draw_bounded(row, max(cutoff, find_cutoff(row, floor, 0, top_p)), seed, position, stream)
