"""Measuring a row's logits against a few pivots, in memory or in registers.

A *sweep* reads the tiles that reach above a floor, a span of neighbouring tiles at a time. On the way, each lane of
the span holds on to the six largest logits that pass through it. Those usually include every logit that matters, so
the rest of a search needs no memory. This takes no scan and no gather, and it writes nothing.

A search ranks tokens by a *key*. That is the logit itself, except in typical-p, where it is minus the distance from
the row's mean logit. The key of a token that is already cut is -inf.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..common.blocks import groups_from, load_block, tokens_of
from ..common.scalars import BANNED, LARGEST, TILE, larger, smaller, weight
from .cutoff import between
from .edits import load_edited
from .moments import DEEPEST
from .summary import tiles_in

#: The `center` of a search that ranks by the logits themselves. A real center is relative to the best, so at most 0.
BY_LOGIT = constexpr(1.0)


@triton.jit
def keys_of(x: tensor, best: tensor, center: tensor) -> tensor:
    keys = x
    if center != BY_LOGIT:
        keys = -tl.abs((x - best) - center)
    return keys


@triton.jit
def pivots_of(lo: tensor, top: tensor) -> tuple[tensor, tensor, tensor]:
    return between(lo, top, 0.25), between(lo, top, 0.5), between(lo, top, 0.75)


@triton.jit
def _partial_sums(values: tensor, SIMT: constexpr) -> tensor:
    """Threads keep sums of their own, and meet only after a sweep. A vector unit has room for just one row of sums."""
    return values if SIMT else tl.sum(values, axis=0)


@triton.jit
def _partial_maxima(values: tensor, SIMT: constexpr) -> tensor:
    return values if SIMT else tl.max(values, axis=0)


@triton.jit
def _sum_above(values: tensor, keys: tensor, pivot: tensor, SIMT: constexpr) -> tensor:
    return _partial_sums(tl.where(keys > pivot, values, 0.0), SIMT)


@triton.jit
def _tally(
    x: tensor,
    keys: tensor,
    best: tensor,
    temperature: tensor,
    counting: tensor,
    with_moment: tensor,
    lo: tensor,
    top: tensor,
    hi: tensor,
    SIMT: constexpr,
) -> tuple[tensor, tensor, tensor, tensor, tensor, tensor, tensor, tensor]:
    """One block's share of the first eight results of `sweep`."""
    weights = weight(x, best, temperature)
    if with_moment:
        scores = (x - best) * (1.0 / temperature)
        extra = _partial_sums(weights * larger(scores, DEEPEST), SIMT)
    else:
        extra = _sum_above(weights, keys, top, SIMT)
    measures = tl.where(counting, 1.0, weights)
    p1, p2, p3 = pivots_of(lo, top)
    return (
        _sum_above(measures, keys, lo, SIMT),
        _sum_above(measures, keys, p1, SIMT),
        _sum_above(measures, keys, p2, SIMT),
        _sum_above(measures, keys, p3, SIMT),
        _sum_above(measures, keys, top, SIMT),
        extra,
        -_partial_maxima(tl.where(keys > lo, -keys, -LARGEST), SIMT),
        _partial_maxima(tl.where(keys <= hi, keys, BANNED), SIMT),
    )


@triton.jit
def _sorted(a: tensor, b: tensor) -> tuple[tensor, tensor]:
    return larger(a, b), tl.where(a > b, b, a)


@triton.jit
def _spans(
    summary: tensor, tiles: tensor, first: tensor, floor: tensor, every_tile: tensor, CHUNK: constexpr, SIMT: constexpr
) -> tensor:
    """For each run of CHUNK tokens in one chunk of tiles, the span from the first to the last tile above the floor.

    A span is given as its first token plus its number of further tiles, and is LARGEST if it is empty.
    """
    run = groups_from(first, CHUNK // TILE, CHUNK // TILE)
    maxima, tile = (
        load_block(summary, tiles, first, run, True, BANNED, CHUNK // TILE, SIMT),
        tokens_of(run, CHUNK // TILE),
    )
    runs = tl.where((maxima > floor) | (every_tile & (tile < tiles)), tile.to(tl.float32), -1.0)
    start, last = tl.min(tl.where(runs < 0, LARGEST, runs), axis=1), tl.max(runs, axis=1)
    return tl.where(last < 0, LARGEST, start * TILE + (last - start))


@triton.jit
def mass_of_spans(
    summary: tensor,
    tiles: tensor,
    floor: tensor,
    best: tensor,
    temperature: tensor,
    CHUNK: constexpr,
    SIMT: constexpr,
) -> tensor:
    """The whole mass of the tiles in the `_spans` above a floor."""
    total = 0.0
    for first in range(0, tiles, CHUNK):
        run = groups_from(first, CHUNK // TILE, CHUNK // TILE)
        maxima = load_block(summary, tiles, first, run, True, BANNED, CHUNK // TILE, SIMT)
        sums = load_block(summary + tiles, tiles, first, run, True, 0.0, CHUNK // TILE, SIMT)
        tile = tokens_of(run, CHUNK // TILE).to(tl.float32)
        start = tl.min(tl.where(maxima > floor, tile, LARGEST), axis=1)[:, None]
        last = tl.max(tl.where(maxima > floor, tile, -1.0), axis=1)[:, None]
        masses = tl.where((tile >= start) & (tile <= last), sums * weight(maxima, best, temperature), 0.0)
        total += tl.sum(tl.sum(masses, axis=1))
    return total


@triton.jit
def sweep(
    logits: tensor,
    vocab: tensor,
    edited: tensor,
    record: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    repetition: tensor,
    inverse: tensor,
    frequency: tensor,
    presence: tensor,
    summary: tensor,
    of_maxima: tensor,
    floor: tensor,
    low: tensor,
    high: tensor,
    best: tensor,
    temperature: tensor,
    center: tensor,
    counting: tensor,
    with_moment: tensor,
    lo: tensor,
    top: tensor,
    hi: tensor,
    needed: tensor,
    excess: tensor,
    CHUNK: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
) -> tuple[tensor, ...]:
    """Measure the logits in (low, high] of the tiles that reach above `floor`, or else the tiles' maxima.

    The first eight results are vectors, which `measure` reduces. It returns:

    - the count or the mass of the keys above `lo`, above each of `pivots_of(lo, top)`, and above `top`;
    - the mass above `top`, or `with_moment` the sum of weight times score;
    - the least key above `lo`, and the greatest that is not above `hi`;
    - whether it stopped early, because it had found more than `excess` of mass at keys up to `needed`;
    - six blocks that hold the logits whose keys are in (lo, top], and how many of them may hold any;
    - the largest such logit that did not fit.
    """
    tiles = tiles_in(vocab)
    pieces = tl.where(of_maxima, tl.cdiv(tiles, TILE), tiles)
    m0 = _partial_sums(tl.zeros((CHUNK // GROUP, GROUP), tl.float32), SIMT)
    m1, m2, m3, m4, extra, least, most, dropped = m0, m0, m0, m0, m0, m0 + LARGEST, m0 + BANNED, m0 + BANNED
    a = tl.full((CHUNK // GROUP, GROUP), BANNED, tl.float32)
    b, c, d, e, f = a, a, a, a, a
    found, blocks = 0.0, 0
    for first_tile in range(0, pieces, CHUNK):
        spans = _spans(summary, pieces, first_tile, floor, of_maxima, CHUNK, SIMT)
        span = tl.full((), -1.0, tl.float32)
        runs = smaller(tl.cdiv(pieces - first_tile, CHUNK // TILE), TILE)
        if SIMT:  # Intel's CPU runtime crashes on this loop if it can prove that all threads have the same count.
            runs = tl.where(found <= excess, runs, 0)
        # Ascend's compiler cannot carry these vectors in a `while` loop.
        for _ in range(runs):
            if span < LARGEST:
                span = tl.where(found <= excess, tl.min(tl.where(spans > span, spans, LARGEST)), LARGEST)
            if span < LARGEST:
                blocks += 1
                first, length = span.to(tl.int32) // TILE * TILE, (span.to(tl.int32) % TILE + 1) * TILE
                group = groups_from(first, CHUNK // TILE, GROUP)
                if of_maxima:
                    loaded = load_block(summary, tiles, first, group, True, BANNED, GROUP, SIMT)
                else:
                    end = smaller(first + length, vocab)
                    loaded = load_edited(
                        logits,
                        end,
                        first,
                        group,
                        edited,
                        record,
                        mask,
                        seen,
                        counts,
                        repetition,
                        inverse,
                        frequency,
                        presence,
                        GROUP,
                        SIMT,
                        CAPPED,
                    )
                x = tl.where((loaded > low) & (loaded <= high), loaded, BANNED)
                keys = keys_of(x, best, center)
                t0, t1, t2, t3, t4, t_extra, t_least, t_most = _tally(
                    x, keys, best, temperature, counting, with_moment, lo, top, hi, SIMT
                )
                m0, m1, m2, m3, m4, extra = m0 + t0, m1 + t1, m2 + t2, m3 + t3, m4 + t4, extra + t_extra
                least, most = smaller(least, t_least), larger(most, t_most)
                if excess < LARGEST:
                    found += tl.sum(_partial_sums(tl.where(keys > needed, 0.0, weight(x, best, temperature)), SIMT))

                x = tl.where((keys > lo) & (keys <= top), x, BANNED)
                a, x = _sorted(a, x)
                b, x = _sorted(b, x)
                c, x = _sorted(c, x)
                d, x = _sorted(d, x)
                e, x = _sorted(e, x)
                f, x = _sorted(f, x)
                dropped = larger(dropped, _partial_maxima(x, SIMT))
    return m0, m1, m2, m3, m4, extra, least, most, found > excess, a, b, c, d, e, f, smaller(blocks, 6), tl.max(dropped)


@triton.jit
def measure(
    is_swept: tensor,
    m0: tensor,
    m1: tensor,
    m2: tensor,
    m3: tensor,
    m4: tensor,
    extra: tensor,
    least: tensor,
    most: tensor,
    a: tensor,
    b: tensor,
    c: tensor,
    d: tensor,
    e: tensor,
    f: tensor,
    blocks: tensor,
    low: tensor,
    high: tensor,
    best: tensor,
    temperature: tensor,
    center: tensor,
    counting: tensor,
    with_moment: tensor,
    lo: tensor,
    hi: tensor,
    SIMT: constexpr,
) -> tuple[tensor, tensor, tensor, tensor, tensor, tensor, tensor, tensor]:
    """The totals of a sweep's first eight results, or else the same for the logits that it held, with `top` at `hi`.

    The two share their reductions, because each one inside a loop takes up registers on Intel's GPUs.
    """
    share = tl.where(is_swept, 1.0, 0.0)
    m0, m1, m2, m3, m4, extra = m0 * share, m1 * share, m2 * share, m3 * share, m4 * share, extra * share
    least, most = tl.where(m0 * 0 < share, least, LARGEST), tl.where(m0 * 0 < share, most, BANNED)
    for block in range(tl.where(is_swept, 0, blocks)):
        x = tl.where(block == 2, c, tl.where(block == 3, d, tl.where(block == 4, e, f)))
        x = tl.where(block == 0, a, tl.where(block == 1, b, x))
        x = tl.where((x > low) & (x <= high), x, BANNED)
        t0, t1, t2, t3, t4, t_extra, t_least, t_most = _tally(
            x, keys_of(x, best, center), best, temperature, counting, with_moment, lo, hi, hi, SIMT
        )
        m0, m1, m2, m3, m4, extra = m0 + t0, m1 + t1, m2 + t2, m3 + t3, m4 + t4, extra + t_extra
        least, most = smaller(least, t_least), larger(most, t_most)
    return tl.sum(m0), tl.sum(m1), tl.sum(m2), tl.sum(m3), tl.sum(m4), tl.sum(extra), tl.min(least), tl.max(most)
