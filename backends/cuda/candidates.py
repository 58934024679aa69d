"""The exact top-k and top-p cut, from a short list of candidates.

The k-th largest tile maximum is at most the k-th largest logit. So the summary gives a threshold that every kept token
clears, and only the tokens above it are copied to a buffer and searched. A row that overflows the buffer is searched
in place.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.scalars import BANNED, LARGEST, SMALLEST, just_below, weight
from ..kernels.sample.cutoff import between, search, weightless_threshold
from ..kernels.sample.summary import tiles_in
from .source import list_tiles, load_listed

_PIVOTS = constexpr(16)
_LANES = constexpr(128)


@triton.jit
def _search_list(
    values: tensor,
    size: tensor,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    goal: tensor,
    counting: tensor,
    slack: tensor,
) -> tensor:
    """The highest threshold that keeps `goal` of the values above the given one: that many, or that share of mass.

    It is -inf if there are too few. The search may stop once it keeps at most `slack` too many. Both ends of the range
    move to real values, so each round removes at least one and about fifteen sixteenths of the width.
    """
    found, low, high, target = tl.full((), BANNED, tl.float32), threshold, best, -1.0
    index = tl.arange(0, _PIVOTS)
    while low < high:
        pivot = tl.where(index == 0, low, between(low, high, index.to(tl.float32) / _PIVOTS))
        mass = tl.zeros((_LANES, _PIVOTS), tl.float32)
        above, below = mass + LARGEST, mass + BANNED
        for first in range(0, size + (_PIVOTS - 1), _LANES):
            # Each pivot reads the list shifted by its index. Triton gives neighbouring addresses to a warp's threads,
            # so this spreads the pivots over them, and the sums stay within each thread.
            at = (-tl.arange(0, _LANES))[:, None] + index[None, :] + (_LANES - _PIVOTS) + first
            x = tl.load(values + at, mask=(at >= 0) & (at < size), other=BANNED)
            is_above = x > pivot[None, :]
            mass += tl.where(is_above, tl.where(counting, 1.0, weight(x, best, temperature)), 0.0)
            above = tl.minimum(above, tl.where(is_above, x, LARGEST))
            below = tl.maximum(below, tl.where(is_above, BANNED, x))
        total = tl.sum(mass, axis=0)
        if target < 0:
            target = tl.where(counting, goal, tl.maximum(goal * tl.max(total), SMALLEST))
        enough = total >= target
        least = tl.max(tl.where(enough, tl.min(above, axis=0), BANNED))
        high = tl.min(tl.where(enough, high, tl.max(below, axis=0)))
        if tl.min(tl.where(enough, total, LARGEST)) <= target + slack:
            high = least
        found, low = tl.maximum(found, just_below(least)), tl.maximum(low, least)
    return found


@triton.jit
def _bound_from_summary(summary: tensor, tiles: tensor, best: tensor, k: tensor, CHUNK: constexpr) -> tensor:
    lowest = best
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        top = tl.load(summary + tile, mask=tile < tiles, other=BANNED)
        lowest = tl.minimum(lowest, tl.min(tl.where(top > BANNED, top, LARGEST)))
    goal = tl.cast(k, tl.float32)
    return _search_list(summary, tiles, just_below(lowest), best, 1.0, goal, True, 4.0 + goal * 0.125)


@triton.jit
def _collect(source: tl.tuple, vocab: tensor, listed: tensor, threshold: tensor, ROW_TILES: constexpr) -> tensor:
    """Copy the listed tiles' logits above the threshold to the buffer. Returns how many, or one past its capacity."""
    buffer, capacity = source[2][1], source[2][2]
    size, block = 0, 0
    while (block * ROW_TILES < listed) & (size <= capacity):
        x, _ = load_listed(source, vocab, listed, block, threshold, ROW_TILES, 8)
        per_group = tl.sum((x > threshold).to(tl.int32), axis=1)
        place = size + tl.cumsum(per_group) - per_group
        # A column at a time: a thread holds a whole group, and one wide scatter would go through shared memory.
        for column in tl.static_range(8):
            value = tl.max(tl.where(tl.arange(0, 8)[None, :] == column, x, BANNED), axis=1)
            tl.store(buffer + place, value, mask=(value > threshold) & (place < capacity))
            place += (value > threshold).to(tl.int32)
        size += tl.sum(per_group)
        block += 1
    tl.debug_barrier()
    return size


@triton.jit
def exact_cutoff(
    source: tl.tuple,
    vocab: tensor,
    summary: tensor,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    k: tensor,
    p: tensor,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
    GROUP: constexpr,
) -> tensor:
    """A CUTOFF for `cutoff.cut_row`."""
    tiles = tiles_in(vocab)
    if k == 0:
        threshold = tl.maximum(threshold, weightless_threshold(best, temperature))
    elif k <= tiles:
        threshold = tl.maximum(threshold, _bound_from_summary(summary, tiles, best, k, CHUNK))
    listed = list_tiles(source, vocab, summary, threshold, CHUNK)
    size = _collect(source, vocab, listed, threshold, ROW_TILES)
    if size <= source[2][2]:
        for stage in range(tl.where((k > 0) & (k < size), 0, 1), tl.where(p < 1, 2, 1)):
            goal = tl.where(stage == 0, tl.cast(k, tl.float32), p)
            threshold = tl.maximum(
                threshold, _search_list(source[2][1], size, threshold, best, temperature, goal, stage == 0, 0.0)
            )
    else:
        blocks = tl.cdiv(listed, ROW_TILES)
        threshold = search(
            load_listed, source, vocab, listed, blocks, threshold, best, temperature, k, p, ROW_TILES, GROUP
        )
    return threshold
