"""Top-p with no top-k, without finding its cutoff.

Draw under a cutoff that is too low, and find the lowest logit that the result depends on. If that is inside the
nucleus, the true cutoff gives the same token. If not, the cutoff moves above it.
"""

from portable_sampling.ops.stream import TILE

from ..native.functions import Float32, float32, native
from ..native.vectors import LANES, bits_of, exp2, load, lowest_bit, total, vector, where
from .cutoff import MASS, find_cutoff, search
from .draw import best_rival, draw_bounded
from .noise import exponential
from .row import Row, open_tile, weigh_tile
from .values import LARGEST, just_above

_MOST_ROUNDS = 8
_DEPTH_STEP = float32(3)  # In powers of 2.
_NEGLIGIBLE = 1e-7  # A share of the mass.


@native
def _lowest_needed(row: Row, cutoff: Float32, token: int) -> Float32:
    """The token's own logit, or a lower one if its tile needs more mass to beat every other."""
    tile, noise = token // TILE, exponential(row.tile_noise[token // TILE])
    logit = open_tile(row, tile)[token % TILE]
    rival, score = best_rival(row, cutoff, tile, weigh_tile(row, tile, logit) / noise)
    return logit if rival == tile else search(row, open_tile(row, tile), cutoff, logit, score * noise, MASS)


@native
def _masses(row: Row, tile: int, floor: Float32, logit: Float32) -> tuple[Float32, Float32]:
    """A tile's mass above a logit, and from the floor up."""
    values, best, scale, above, whole = open_tile(row, tile), row.best, row.scale, vector(0.0), vector(0.0)
    for at in range(0, TILE, LANES):
        x = load(values, at)
        weight = exp2((x - best) * scale)
        above += where(x > logit, weight, 0.0)
        whole += where(x >= floor, weight, 0.0)
    return total(above), total(whole)


@native
def _is_inside(row: Row, floor: Float32, logit: Float32, top_p: float) -> bool:
    """Whether the mass above a logit is less than `top_p` of that from the floor up.

    An unopened tile holds from 1 to 128 times its maximum's weight. Tiles are opened, best first, until that decides.
    """
    maxima, best, scale = row.maxima, row.best, row.scale
    above, opened, previous, depth = 0.0, 0.0, LARGEST, (logit - best) * scale
    while True:
        unopened = vector(0.0)
        for first in range(0, row.tiles, LANES):
            x = load(maxima, first)
            power = (x - best) * scale
            unopened += where((x >= floor) & (power < depth), exp2(power), 0.0)
            tiles = bits_of((x >= floor) & (power >= depth) & (power < previous))
            while tiles:
                higher, whole = _masses(row, first + lowest_bit(tiles), floor, logit)
                above, opened, tiles = above + higher, opened + whole, tiles & tiles - 1
        least = total(unopened)
        if above < top_p * (opened + least):
            return True
        if above >= top_p * (opened + TILE * least) or not TILE * least > _NEGLIGIBLE * opened:
            return False
        previous, depth = depth, depth - _DEPTH_STEP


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
