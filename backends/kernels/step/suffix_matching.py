"""Matching the end of a request's tokens: stop sequences and thinking markers.

A request's tokens are the first `length` of its history and then a run of `width` entries, `step` words apart. A lane
stands for one token of the run, so a pattern costs one gather per token of its own.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import thinking

from ..common.scalars import clamp, read_below

LANES = constexpr(32)
_CLOSED = constexpr(thinking.CLOSED)
_MARKER = constexpr(thinking.MAX_MARKER_TOKENS)


def markers(start: Tensor | None, end: Tensor | None, close: Tensor | None, dummy: Tensor) -> dict[str, Tensor | int]:
    """Each marker and its size, which is 0 when there is none."""
    arguments: dict[str, Tensor | int] = {}
    for name, marker in (("start", start), ("end", end), ("close", close)):
        size = 0 if marker is None else marker.shape[0]
        arguments |= {name: dummy if marker is None or size == 0 else marker, f"{name}_size": size}
    return arguments


@triton.jit
def room_of(length: tensor, max_length: tensor, max_len: tensor) -> tensor:
    """How many more tokens a slot may take."""
    return tl.where(length < 0, 0, tl.maximum(clamp(max_length, max_len) - clamp(length, max_len), 0))


@triton.jit
def token_at(past: tensor, length: tensor, run: tensor, step: tensor, width: tensor, position: tensor) -> tensor:
    """Arbitrary for a position outside the tokens."""
    old = tl.load(past + clamp(position, tl.maximum(length - 1, 0)))
    new = tl.load(run + clamp(position - length, tl.maximum(width - 1, 0)) * step)
    return tl.where(position < length, old, new)


@triton.jit
def run_length(run: tensor, step: tensor, width: tensor, vocab: tensor) -> tensor:
    """How many entries come before the first id outside the vocabulary."""
    length = width
    if width == 1:  # A step without drafts needs no lanes.
        length = tl.where(read_below(run, step, 0, vocab) < 0, 0, width)
    else:
        for first in range(0, width, LANES):
            lane = tl.minimum(first + tl.arange(0, LANES), width - 1)
            length = tl.minimum(length, tl.min(tl.where(read_below(run, step, lane, vocab) < 0, lane, width)))
    return length


@triton.jit
def _ends_with(
    past: tensor, length: tensor, run: tensor, step: tensor, width: tensor, last: tensor, pattern: tensor, size: tensor
) -> tensor:
    """1 where the pattern ends at position `last`."""
    begins = last + 1 - size
    agrees = tl.where(begins >= 0, 1, 0)
    for at in range(size):
        agrees = tl.where(token_at(past, length, run, step, width, begins + at) == tl.load(pattern + at), agrees, 0)
    return agrees


@triton.jit
def sequence_start(
    past: tensor, length: tensor, run: tensor, step: tensor, width: tensor, last: tensor, entries: tensor, used: tensor
) -> tensor:
    """Where the shortest sequence that ends at position `last` starts, or -1. The entries are read backwards."""
    found, facing = tl.full((LANES,), -1, tl.int32), last
    for read in range(used):
        at = used - 1 - read
        entry, previous = tl.load(entries + at), tl.load(entries + tl.maximum(at - 1, 0))
        facing = tl.where(token_at(past, length, run, step, width, facing) == entry, facing, -1)
        is_first = tl.where((entry >= 0) & ((at == 0) | (previous < 0)), 1, 0)
        found = tl.maximum(found, (facing + 1) * is_first - 1)
        facing = tl.where(tl.full((LANES,), 0, tl.int32) + entry < 0, last, facing - 1)
    return found


@triton.jit
def advance_lanes(
    past: tensor,
    length: tensor,
    run: tensor,
    step: tensor,
    count: tensor,
    first: tensor,
    opened: tensor,
    start: tensor,
    start_size: tensor,
    end: tensor,
    end_size: tensor,
    close: tensor,
    close_size: tensor,
) -> tuple[tensor, tensor]:
    """The thinking state after LANES more of the run's `count` tokens, from `first` on; and the state after each."""
    lane = tl.arange(0, LANES)
    last = length + first + lane
    opens = _ends_with(past, length, run, step, count, last, start, start_size)
    ends = _ends_with(past, length, run, step, count, last, end, end_size)
    closes_from = tl.maximum(
        tl.where(ends != 0, last + 1 - end_size, -1),
        sequence_start(past, length, run, step, count, last, close, close_size),
    )
    # Bit 0: a start marker ends here. Above it: one more than the position where a closing marker starts, or 0.
    events = tl.where(first + lane < count, opens + 2 * (closes_from + 1), 0)
    states = tl.zeros((LANES,), tl.int32) + opened
    for at in range(tl.max(tl.where(events > 0, lane + 1, 0))):
        event = tl.max(tl.where(lane == at, events, 0))
        inside = tl.where((event >> 1) > opened, _CLOSED, opened)
        opened = tl.where(opened >= 0, inside, tl.where((event & 1) != 0, length + first + at + 1, opened))
        states = tl.where(lane >= at, opened, states)
    return opened, states


@triton.jit
def advance(
    past: tensor,
    length: tensor,
    run: tensor,
    step: tensor,
    count: tensor,
    opened: tensor,
    start: tensor,
    start_size: tensor,
    end: tensor,
    end_size: tensor,
    close: tensor,
    close_size: tensor,
) -> tensor:
    """The thinking state after `count` tokens of the run."""
    for first in range(0, count, LANES):
        opened, _ = advance_lanes(
            past, length, run, step, count, first, opened, start, start_size, end, end_size, close, close_size
        )
    return opened


@triton.jit
def next_of_end(
    past: tensor, length: tensor, run: tensor, step: tensor, count: tensor, used: tensor, end: tensor, size: tensor
) -> tensor:
    """The token of `end` that follows its longest prefix within the last `used` tokens, after `count` of the run."""
    made = tl.arange(0, _MARKER)
    candidates = tl.where(made <= tl.minimum(used, size - 1), made, 0)
    for at in range(size - 1):
        token = token_at(past, length, run, step, count, length + count - made + at)
        candidates = tl.where((made <= at) | (token == tl.load(end + at)), candidates, 0)
    return tl.load(end + tl.max(candidates))
