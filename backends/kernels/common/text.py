"""A row's text, and the repeats in a window at its end.

The text is the first `length` tokens of the slot's history, followed by the drafts before the row. `end` is its whole
length, and a window is the positions from `begin` to `end`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .scalars import MAX_INT, clamp

# All positions of a chunk are compared together until this many tokens have matched.
_TOGETHER = constexpr(8)


@triton.jit
def text_end(length: tensor, drafts: tensor, max_drafts: tensor) -> tensor:
    end = length
    for step in range(max_drafts):
        end += (tl.load(drafts + step) >= 0).to(tl.int32)
    return end


@triton.jit
def window_begin(end: tensor, last_n: tensor, reach: tensor) -> tensor:
    """Where a window of the last tokens begins. A negative `last_n` is the whole text. No window exceeds `reach`."""
    return end - tl.minimum(tl.where(last_n < 0, end, tl.minimum(last_n, end)), reach)


@triton.jit
def token_in(history: tensor, length: tensor, drafts: tensor, at: tensor) -> tensor:
    """The token at one position of the text."""
    if at < length:  # noqa: SIM108  Only one of the two may be read.
        token = tl.load(history + at)
    else:
        token = tl.load(drafts + (at - length))
    return token


@triton.jit
def tokens_in(
    history: tensor, length: tensor, drafts: tensor, end: tensor, first: tensor, LANES: constexpr, SIMT: constexpr
) -> tensor:
    """The tokens from position `first` on, which may be negative. A lane outside the text holds any value."""
    at = first + tl.arange(0, LANES)
    if SIMT:
        tokens = tl.load(history + at, mask=(at >= 0) & (at < length), other=-1)
    elif first >= 0:  # A vector unit copies a block quickly, but cannot leave out the block's first lanes.
        tokens = tl.load(history + at, mask=at < length, other=-1)
    else:
        tokens = tl.load(history + clamp(at, tl.maximum(length - 1, 0)))
    if (end > length) & (first + LANES > length):
        tokens = tl.where(at < length, tokens, tl.load(drafts + clamp(at - length, end - length - 1)))
    return tokens


@triton.jit
def _long_repeat(
    history: tensor,
    length: tensor,
    drafts: tensor,
    end: tensor,
    at: tensor,
    most: tensor,
    LANES: constexpr,
    SIMT: constexpr,
) -> tensor:
    """The length of the repeat before one position, up to `most`. It is known to be at least _TOGETHER."""
    done, back = tl.full((), _TOGETHER, tl.int32), LANES - 1 - tl.arange(0, LANES)
    while done < most:
        earlier = tokens_in(history, length, drafts, end, at - done - LANES, LANES, SIMT)
        recent = tokens_in(history, length, drafts, end, end - done - LANES, LANES, SIMT)
        most = tl.minimum(most, tl.min(tl.where(earlier != recent, done + back, MAX_INT)))
        done += LANES
    return most


@triton.jit
def repeats_in(
    history: tensor,
    length: tensor,
    drafts: tensor,
    begin: tensor,
    end: tensor,
    stop: tensor,
    most: tensor,
    best_token: tensor,
    best: tensor,
    LANES: constexpr,
    SIMT: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """The repeats in one chunk of a window: the LANES positions before `stop`, or fewer at the window's beginning.

    A position's repeat is the number of tokens just before it that match the text's end, up to `most`, which must be
    less than the window's size. Returns the chunk's first position and its repeats, with -1 in the unused lanes.

    Only a token's longest repeat matters, so its other repeats may be given too short. That keeps a text which loops
    from taking quadratic time. Go through the chunks from the text's end backwards. Start with `best` at 0, and pass
    on the last two results, which are the token with the longest repeat so far and that repeat.
    """
    first, lane = stop - tl.minimum(stop - begin, LANES), tl.arange(0, LANES)
    # The repeats are floats here, because Ascend's compiler crashes if a loop carries integers that lead to an address.
    repeat, deepest = tl.where(first + lane < stop, 0.0, -1.0), 0
    for back in range(1, _TOGETHER + 1):
        if (deepest == back - 1) & (back <= most):
            same = tokens_in(history, length, drafts, end, first - back, LANES, SIMT)
            same = (same == token_in(history, length, drafts, end - back)) & (first + lane - back >= begin)
            repeat = tl.where(same & (repeat == back - 1), tl.cast(back, tl.float32), repeat)
            deepest = tl.max(repeat).to(tl.int32)

    if (deepest == _TOGETHER) & (most > _TOGETHER):
        # Few positions match that far. They are followed one at a time, the latest first.
        tokens = tokens_in(history, length, drafts, end, first, LANES, SIMT)
        waiting, token, known, latest = tl.where(repeat == _TOGETHER, lane, -1), best_token, best, LANES
        while latest >= 0:
            if known > 0:  # To beat a token's known repeat, a position must match one token further back.
                further = tl.minimum(known + 1, most)
                beats = tokens_in(history, length, drafts, end, first - further, LANES, SIMT)
                beats = (beats == token_in(history, length, drafts, end - further)) & (first + lane - further >= begin)
                # It must also match the token that ended the last repeat, if that lies within its reach.
                ending = first + latest - further
                facing = end - (first + lane - ending)
                comparable = ((first + lane > ending) & (facing < length)) & ((latest < LANES) & (ending >= begin))
                last = tl.maximum(length - 1, 0)
                differs = tl.load(history + clamp(facing, last)) != tl.load(history + clamp(ending, last))
                beats = tl.where(comparable & differs & (ending < length), 0, beats.to(tl.int32)) != 0
                waiting = tl.where((tokens == token) & (tl.where(beats, known, most) == most), -1, waiting)
            latest = tl.max(tl.where(waiting < latest, waiting, -1))
            if latest >= 0:
                at = first + latest
                known = _long_repeat(history, length, drafts, end, at, tl.minimum(most, at - begin), LANES, SIMT)
                token = token_in(history, length, drafts, at)
                repeat = tl.where(lane == latest, known.to(tl.float32), repeat)
                best_token, best = tl.where(known > best, token, best_token), tl.maximum(known, best)
    return first, repeat.to(tl.int32), best_token, best
