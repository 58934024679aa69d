"""Cutting and drawing among a few candidates, one in each lane, without going back to the summary or the logits."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.scalars import BANNED, LARGEST, SMALLEST, TILE, just_below, weight
from .gumbel_argmax import Key, winner_of
from .lists import SHORTLIST, load_for_all

_AT_ONCE = constexpr(8)


@triton.jit
def cut_shortlist(values: tensor, size: tensor, best: tensor, temperature: tensor, k: tensor, p: tensor) -> tensor:
    """The threshold of top-k and then top-p. Each candidate is compared with every other, so nothing is searched for.

    `values` needs room for twice SHORTLIST.
    """
    lane, weights = tl.arange(0, SHORTLIST), values + SHORTLIST
    x = tl.load(values + lane, mask=lane < size, other=BANNED)
    own_weight = weight(x, best, temperature)
    tl.store(values + lane, BANNED, mask=lane >= size)
    tl.store(weights + lane, own_weight)
    tl.debug_barrier()
    count, mass = tl.zeros((SHORTLIST, _AT_ONCE), tl.int32), tl.zeros((SHORTLIST, _AT_ONCE), tl.float32)
    for first in range(0, size, _AT_ONCE):
        above = load_for_all(values, first, SHORTLIST, _AT_ONCE) > x[:, None]
        count += above.to(tl.int32)
        mass += tl.where(above, load_for_all(weights, first, SHORTLIST, _AT_ONCE), 0.0)
    kept = (lane < size) & (tl.sum(count, axis=1) < k)
    if p < 1:
        kept &= tl.sum(mass, axis=1) < tl.maximum(p * tl.sum(tl.where(kept, own_weight, 0.0)), SMALLEST)
    return just_below(tl.min(tl.where(kept, x, LARGEST)))


@triton.jit
def _add_within_tile(tile: tensor, mass: tensor, next_tile: tensor, next_mass: tensor) -> tuple[tensor, tensor]:
    return next_tile, tl.where(tile == next_tile, mass + next_mass, next_mass)


@triton.jit
def draw_from_shortlist(
    values: tensor, ids: tensor, size: tensor, threshold: tensor, best: tensor, temperature: tensor, key: Key
) -> tensor:
    """The token, from candidates in the order of their ids."""
    lane = tl.arange(0, SHORTLIST)
    x, token = tl.load(values + lane), tl.load(ids + lane, mask=lane < size, other=0)
    weights, tile = tl.where(x > threshold, weight(x, best, temperature), 0.0), token // TILE
    # A tile's last candidate gets its whole mass. The others get less and the same noise, so they change nothing.
    _, mass = tl.associative_scan((tl.where(lane < size, tile, -1), weights), 0, _add_within_tile)
    winner = winner_of(mass, tile, key, 0)
    return winner_of(tl.where(tile == winner, weights, 0.0), token, key, 1)
