"""The five-way search for a threshold, over a row's candidates or its listed tiles."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.scalars import BANNED, LARGEST, SMALLEST, TILE, just_below, weight
from ..kernels.sample.cutoff import between, weightless_threshold

# Five-way splits get from the whole float32 range to one value in 120 rounds. Real rows take three to eight.
_MAX_ROUNDS = constexpr(128)


@triton.jit
def measure(
    LOAD: constexpr,
    source: tensor,
    vocab: tensor,
    summary: tensor,
    blocks: tensor,
    low: tensor,
    high: tensor,
    best: tensor,
    temperature: tensor,
    counting: tensor,
    ROW_TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """One pass that splits (low, high] five ways. Returns eight pivots (`low`, four more, then `high` repeated), the
    mass or the count above the first five, and the least and the greatest value in the range.

    `LOAD(source, vocab, summary, block, low, ROW_TILES, GROUP, SIMT)` gives a block, and whether any may exceed `low`.
    """
    p1, p2 = between(low, high, 0.2), between(low, high, 0.4)
    p3, p4 = between(low, high, 0.6), between(low, high, 0.8)
    # Each thread keeps sums of its own, so that threads meet once per pass and not once per block.
    m0 = tl.zeros((ROW_TILES * TILE // GROUP,), tl.float32)
    m1, m2, m3, m4, least, most = m0, m0, m0, m0, m0 + LARGEST, m0 + BANNED
    for block in range(blocks):
        x, relevant = LOAD(source, vocab, summary, block, low, ROW_TILES, GROUP, SIMT)
        if relevant:
            w = tl.where(counting, 1.0, weight(x, best, temperature))
            m0 += tl.sum(tl.where(x > low, w, 0.0), axis=1)
            m1 += tl.sum(tl.where(x > p1, w, 0.0), axis=1)
            m2 += tl.sum(tl.where(x > p2, w, 0.0), axis=1)
            m3 += tl.sum(tl.where(x > p3, w, 0.0), axis=1)
            m4 += tl.sum(tl.where(x > p4, w, 0.0), axis=1)
            least = tl.minimum(least, tl.min(tl.where(x > low, x, LARGEST), axis=1))
            most = tl.maximum(most, tl.max(tl.where(x <= high, x, BANNED), axis=1))
    pivots = _eight(low, p1, p2, p3, p4, high)
    return pivots, _eight(tl.sum(m0), tl.sum(m1), tl.sum(m2), tl.sum(m3), tl.sum(m4), 0.0), tl.min(least), tl.max(most)


@triton.jit
def _eight(a: tensor, b: tensor, c: tensor, d: tensor, e: tensor, rest: tensor) -> tensor:
    i = tl.arange(0, 8)
    return tl.where(i == 0, a, tl.where(i == 1, b, tl.where(i == 2, c, tl.where(i == 3, d, tl.where(i == 4, e, rest)))))


@triton.jit
def narrowed(
    low: tensor, pivots: tensor, masses: tensor, least: tensor, most: tensor, target: tensor
) -> tuple[tensor, tensor]:
    """The part of a measured range that holds the last kept value: the mass above `low` reaches the target, and the
    mass above `high` does not."""
    enough = masses >= target
    low = tl.maximum(tl.max(tl.where(enough, pivots, low)), just_below(least))
    return low, tl.minimum(tl.min(tl.where(enough, LARGEST, pivots)), most)


@triton.jit
def search(
    LOAD: constexpr,
    source: tensor,
    vocab: tensor,
    summary: tensor,
    blocks: tensor,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    k: tensor,
    p: tensor,
    ROW_TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    total: tensor = 0.0,
) -> tensor:
    """Raise a threshold to the exact top-k cut, then to the top-p cut of what is left. It needs only registers.

    `LOAD` is as in `measure`. It alone gives a meaning to `source`, `vocab` and `summary`.
    p is a share of `total` if that is positive, and otherwise of the mass above the threshold.
    """
    for stage in range(tl.where(k > 0, 0, 1), tl.where(p < 1, 2, 1)):
        counting = stage == 0
        threshold = tl.where(counting, threshold, tl.maximum(threshold, weightless_threshold(best, temperature)))
        high, target, rounds = best, tl.cast(k, tl.float32), 0
        while rounds < _MAX_ROUNDS:
            pivots, masses, least, most = measure(
                LOAD,
                source,
                vocab,
                summary,
                blocks,
                threshold,
                high,
                best,
                temperature,
                counting,
                ROW_TILES,
                GROUP,
                SIMT,
            )
            if (rounds == 0) & (stage == 1):
                target = tl.maximum(p * tl.where(total > 0, total, tl.max(masses)), SMALLEST)
            # The search ends once a single value is left in the range, or a pivot leaves no more than the target.
            settled = (least >= most) | (tl.min(tl.where(masses >= target, masses, tl.max(masses))) <= target)
            threshold, high = narrowed(threshold, pivots, masses, least, most, target)
            rounds = tl.where(settled, _MAX_ROUNDS, rounds + 1)
    return threshold
