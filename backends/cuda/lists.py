"""Short lists in a row's scratch memory: bounding their k-th best entry, and keeping what is above a threshold.

Lists are read as [lanes, width] blocks in which a thread holds whole lanes. Then only one number per lane has to pass
between threads, and entries keep their order.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.scalars import BANNED, MAX_INT

#: Entries that can be compared with one another at once.
SHORTLIST = constexpr(128)
#: The longest list: its counts are kept in 16 bits.
MAX_LIST = constexpr(2**15)

# The first rounds of `bracket` split a range of this depth evenly, which suits logits. Later ones split the floats'
# bits, which takes at most 16 rounds whatever the values.
_DEPTH = constexpr(16.0)
_EVEN_ROUNDS = constexpr(8)
# Triton spreads one axis of a scatter over the threads. Unless that is the lanes', it goes through shared memory.
_SPREADS_LAST_AXIS = constexpr(not triton.__version__.startswith("3.6."))


@triton.jit
def places(first: tensor, LANES: constexpr, WIDTH: constexpr) -> tensor:
    return first + tl.arange(0, LANES)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def load_lanes(
    entries: tensor, first: tensor, size: tensor, other: constexpr, LANES: constexpr, WIDTH: constexpr
) -> tensor:
    """The entries at `places`. It joins two loads, since Triton would share one wider load's lanes between threads."""
    if WIDTH == 2:
        at = first + tl.arange(0, LANES) * 2
    else:
        at = first + tl.arange(0, LANES)[:, None] * WIDTH + tl.arange(0, WIDTH // 2)[None, :]
    left = tl.load(entries + at, mask=at < size, other=other)
    block = tl.join(left, tl.load(entries + at + WIDTH // 2, mask=at + WIDTH // 2 < size, other=other))
    if WIDTH > 2:
        block = tl.reshape(tl.permute(block, (0, 2, 1)), (LANES, WIDTH))
    return block


@triton.jit
def load_for_all(entries: tensor, first: tensor, LANES: constexpr, WIDTH: constexpr) -> tensor:
    """The same entries in every lane. Loading them once and broadcasting would go through shared memory."""
    return tl.load(entries + first + tl.arange(0, WIDTH)[None, :] + tl.zeros((LANES, 1), tl.int32))


@triton.jit
def append(
    x: tensor,
    ids: tensor,
    threshold: tensor,
    size: tensor,
    room: tensor,
    values: tensor,
    ids_to: tensor,
    with_ids: tensor,
) -> tensor:
    """Add a block's values above the threshold to one list and their ids to another. Returns the size that they would
    have with room for all. They are filled up to `room`, and the lane that reaches it is written whole.

    `values` may be None, and `room` too for no limit.
    """
    above = x > threshold
    per_lane = tl.sum(above.to(tl.int32), axis=1)
    start = size + tl.cumsum(per_lane) - per_lane
    place = start[:, None] + (tl.cumsum(above.to(tl.int32), axis=1) - above.to(tl.int32))
    if not _SPREADS_LAST_AXIS:  # Triton 3.6 fails on a mask that is the very value that was summed.
        above = ~(x <= threshold)
    if room is not None:
        above &= (start < room)[:, None]
    if _SPREADS_LAST_AXIS:
        x, ids, place, above = tl.trans(x), tl.trans(ids), tl.trans(place), tl.trans(above)
    if values is not None:
        tl.store(values + place, x, mask=above)
    if with_ids:
        tl.store(ids_to + place, ids, mask=above)
    return size + tl.sum(per_lane)


@triton.jit
def without_late_ties(x: tensor, tied: tensor, room: tensor) -> tuple[tensor, tensor]:
    """A block with only its first `room` entries of the tied value, and the room that is left."""
    is_tied = (x == tied).to(tl.int32)
    per_lane = tl.sum(is_tied, axis=1)
    number = (tl.cumsum(per_lane) - per_lane)[:, None] + tl.cumsum(is_tied, axis=1)
    return tl.where((x == tied) & (number > room), BANNED, x), room - tl.sum(per_lane)


@triton.jit
def list_above(
    maxima: tensor,
    size: tensor,
    threshold: tensor,
    tied: tensor,
    tie_room: tensor,
    listed_to: tensor,
    CHUNK: constexpr,
) -> tensor:
    """List where the maxima are above the threshold, and return how many are. `tied` is as `bracket` gave it, or None
    to keep every tie."""
    listed = 0
    for first in range(0, size, CHUNK):
        top = load_lanes(maxima, first, size, BANNED, CHUNK // 8, 8)
        if tied is not None:  # noqa: SIM102  One condition is known at compile time.
            if tied > BANNED:
                top, tie_room = without_late_ties(top, tied, tie_room)
        listed = append(top, places(first, CHUNK // 8, 8), threshold, listed, None, None, listed_to, True)
    tl.debug_barrier()
    return listed


@triton.jit
def compact(
    values: tensor,
    ids: tensor,
    size: tensor,
    with_ids: tensor,
    threshold: tensor,
    tied: tensor,
    tie_room: tensor,
    CHUNK: constexpr,
) -> tensor:
    """Keep the entries above the threshold, in place, and return how many are left. Ties are as in `list_above`."""
    kept = 0
    for first in range(0, size, CHUNK // 4):
        x = load_lanes(values, first, size, BANNED, CHUNK // 8, 2)
        own_ids = load_lanes(ids, first, tl.where(with_ids, size, 0), 0, CHUNK // 8, 2)
        tl.debug_barrier()  # Every thread has read what another is about to overwrite.
        if tied is not None:  # noqa: SIM102
            if tied > BANNED:
                x, tie_room = without_late_ties(x, tied, tie_room)
        kept = append(x, own_ids, threshold, kept, None, values, ids, with_ids)
    tl.debug_barrier()
    return kept


@triton.jit
def order_key(x: tensor) -> tensor:
    """An int32 that orders floats. Neighbouring floats get neighbouring keys."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & MAX_INT)


@triton.jit
def from_key(key: tensor) -> tensor:
    return (key ^ ((key >> 31) & MAX_INT)).to(tl.float32, bitcast=True)


@triton.jit
def _halfway(low: tensor, high: tensor) -> tensor:
    a, b = order_key(low), order_key(high)
    return from_key((a & b) + ((a ^ b) >> 1))


@triton.jit
def _two_counts(x: tensor, lower: tensor, upper: tensor) -> tensor:
    """For each lane, how many entries are above the lower pivot, plus 2^16 for each that is above the upper one."""
    return tl.sum(tl.where(x > upper, 0x10001, tl.where(x > lower, 1, 0)), axis=1)


@triton.jit
def bracket(
    values: tensor,
    size: tensor,
    low: tensor,
    best: tensor,
    k: tensor,
    limit: tensor,
    LANES: constexpr,
    WIDTH: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Raise the threshold `low` until at most `limit` values are above it, but never so that fewer than k are.

    Only ties with the k-th value can prevent that. Besides the threshold, it returns that tied value or else -inf, and
    how many of the ties fit within the limit.
    """
    high, above_low, above_high, rounds = best, tl.full((), MAX_INT, tl.int32), 0, 0
    while (above_low > limit) & (order_key(low) + 1 < order_key(high)):
        if rounds < _EVEN_ROUNDS:
            step = tl.minimum(high - low, _DEPTH) * 0.25
            p1, p2, p3 = tl.maximum(high - 3 * step, low), high - 2 * step, high - step
        else:
            p2 = _halfway(low, high)
            p1, p3 = _halfway(low, p2), _halfway(p2, high)
        counts = tl.zeros((LANES, 2), tl.int32)
        for first in range(0, size, LANES * WIDTH):
            x = load_lanes(values, first, size, BANNED, LANES, WIDTH)
            counts += tl.join(_two_counts(x, low, p1), _two_counts(x, p2, p3))
        lower, upper = tl.split(tl.sum(counts, axis=0))
        n0, n1, n2, n3 = lower & 0xFFFF, (lower >> 16) & 0xFFFF, upper & 0xFFFF, (upper >> 16) & 0xFFFF
        low = tl.where(n3 >= k, p3, tl.where(n2 >= k, p2, tl.where(n1 >= k, p1, low)))
        high = tl.where(n1 < k, p1, tl.where(n2 < k, p2, tl.where(n3 < k, p3, high)))
        above_low = tl.where(n3 >= k, n3, tl.where(n2 >= k, n2, tl.where(n1 >= k, n1, n0)))
        above_high = tl.where(n1 < k, n1, tl.where(n2 < k, n2, tl.where(n3 < k, n3, above_high)))
        rounds += 1
    return low, tl.where(above_low > limit, high, BANNED), limit - above_high
