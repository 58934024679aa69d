"""The search for the interval that top-k, top-p, typical-p and XTC keep.

A row's cuts are a list of tasks, held as the bits of `todo`, and the lowest bit is the current task. A task either sums
over the kept tokens, or selects the key at which their count or their mass, taken from the top, reaches a target. A
selection narrows a bracket (lo, hi] around that key: the measure above `lo` reaches the target, and the measure above
`hi` does not. Each round splits the bracket four ways.

`narrow` makes one sweep, and then as many rounds and tasks as the logits that the sweep held allow.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..common.scalars import BANNED, LARGEST, SMALLEST, TILE, just_below, larger, smaller
from .cut_rules import NO_XTC
from .cutoff import OVER_ALL, OVER_KEPT, WEIGHTLESS_DEPTH, between, threshold_at_depth, weightless_threshold
from .sweep import BY_LOGIT, measure, pivots_of, sweep

# The tasks, in their order.
SUM_ALL = constexpr(1)  # The mass that top-p is a share of, if top-k does not count.
MAXIMA = constexpr(2)  # The k-th largest tile maximum is at most the k-th largest logit, so most tiles need no sweep.
TOP_K = constexpr(4)
SUM_FOR_TOP_P = constexpr(8)
TOP_P = constexpr(16)
SUM_FOR_TYPICAL_P = constexpr(32)  # The mass, and the mean logit.
TYPICAL_P = constexpr(64)
SUM_FOR_XTC = constexpr(128)
XTC = constexpr(256)  # The least top choice.
_COUNTS = constexpr(MAXIMA.value | TOP_K.value)
_SELECTIONS = constexpr(_COUNTS.value | TOP_P.value | TYPICAL_P.value)

# Where a round's measures come from.
_NO_ROUND = constexpr(0)
_SWEPT = constexpr(1)
_HELD = constexpr(2)  # The part of the bracket in which the sweep dropped nothing.
_ESTIMATED = constexpr(3)  # Some logits of the bracket were dropped, so the measures can only raise `lo`.

# After an estimate the key lies just above `lo`, so the next sweep holds only this share of the bracket.
_NEAR = constexpr(0.2)
# Typical-p's interval is this much wider, relative to its ends, so that rounding cannot leave out its last token.
_PADDING = constexpr(2.0**-21)


@triton.jit
def plan_tasks(
    floor: tensor, min_p_floor: tensor, tiles: tensor, k: tensor, p: tensor, over: tensor, typical: tensor, xtc: tensor
) -> tuple[tensor, tensor, tensor]:
    """The row's tasks, the threshold that they start from, and whether the summary gives the first total they need.

    `floor` is top-n-sigma's threshold. Min-p's applies as soon as top-p's total no longer depends on it.
    """
    floor = tl.where(over == OVER_KEPT, larger(floor, min_p_floor), floor)
    sums_first = (k == 0) | (over == OVER_ALL)
    is_summed = (floor == BANNED) & sums_first & ((p < 1) | ((typical == 1) & (xtc != NO_XTC)))
    sum_for_top_p = tl.where(is_summed, 0, tl.where((k > 0) & sums_first, SUM_ALL, SUM_FOR_TOP_P))
    todo = tl.where(k > 0, tl.where(k < tiles, _COUNTS, TOP_K), 0) + tl.where(p < 1, sum_for_top_p + TOP_P, 0)
    todo += tl.where(typical < 1, SUM_FOR_TYPICAL_P + TYPICAL_P, 0)
    todo += tl.where(xtc == NO_XTC, 0, tl.where(is_summed & (p == 1), XTC, SUM_FOR_XTC + XTC))
    return todo, tl.where(is_summed, min_p_floor, floor), is_summed


@triton.jit
def is_last_cut(todo: tensor) -> tensor:
    """Whether only top-p or only typical-p is left. A draw can then be tried before the search is over."""
    return (todo == TOP_P) | (todo == SUM_FOR_TOP_P + TOP_P) | (todo == TYPICAL_P)


@triton.jit
def first_bracket(
    todo: tensor, low: tensor, best: tensor, temperature: tensor, total: tensor, xtc: tensor
) -> tuple[tensor, tensor]:
    """The keys that the current task begins with."""
    task, lo, hi = todo & -todo, low, best
    if task == TOP_P:
        lo = larger(low, weightless_threshold(best, temperature))
    if task == TYPICAL_P:
        lo, hi = -temperature * WEIGHTLESS_DEPTH, 0.0
    if (task == XTC) & (xtc > 0):
        lo = larger(low, threshold_at_depth(best, -(tl.log(xtc) + tl.log(total)) * temperature))
    return lo, hi


@triton.jit
def interval_above(key: tensor, low: tensor, high: tensor, best: tensor, center: tensor) -> tuple[tensor, tensor]:
    """The part of (low, high] whose keys are above this one."""
    if center == BY_LOGIT:
        low = larger(low, key)
    else:
        radius = -key - (key + center) * _PADDING
        low = larger(low, threshold_at_depth(best, radius - center))
        if radius < -center:
            high = threshold_at_depth(best, just_below(-center - radius))
    return low, high


@triton.jit
def most_in_a_tile(maxima: tensor, tiles: tensor, low: tensor, count: tensor, CHUNK: constexpr) -> tensor:
    """A bound on the tokens that one tile has above `low`, if the row has at most `count`. Each such tile takes one."""
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        count -= tl.sum(tl.where(tl.load(maxima + tile, mask=tile < tiles, other=BANNED) > low, 1.0, 0.0))
    return smaller(larger(count, 0.0) + 2, TILE)  # One is spare, since another kernel rounded the maxima.


@triton.jit
def _split(
    lo: tensor,
    top: tensor,
    hi: tensor,
    m0: tensor,
    m1: tensor,
    m2: tensor,
    m3: tensor,
    m4: tensor,
    least: tensor,
    most: tensor,
    target: tensor,
) -> tuple[tensor, tensor, tensor]:
    """The part of a measured bracket that holds the last kept key, and the measure above its lower end."""
    p1, p2, p3 = pivots_of(lo, top)
    e1, e2, e3, e4 = m1 >= target, m2 >= target, m3 >= target, m4 >= target
    raised = tl.where(e4, top, tl.where(e3, p3, tl.where(e2, p2, tl.where(e1, p1, lo))))
    lowered = tl.where(e4, hi, tl.where(e3, top, tl.where(e2, p3, tl.where(e1, p2, p1))))
    above = tl.where(e4, m4, tl.where(e3, m3, tl.where(e2, m2, tl.where(e1, m1, m0))))
    return larger(raised, just_below(smaller(least, hi))), smaller(lowered, most), above


@triton.jit
def narrow(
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
    best: tensor,
    temperature: tensor,
    k: tensor,
    p: tensor,
    min_p_floor: tensor,
    typical: tensor,
    xtc: tensor,
    needed: tensor,
    excess: tensor,
    todo: tensor,
    low: tensor,
    high: tensor,
    lo: tensor,
    hi: tensor,
    near: tensor,
    total: tensor,
    center: tensor,
    count: tensor,
    CHUNK: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
) -> tuple[tensor, ...]:
    """Advance a search by one sweep. Returns whether the key `needed` is kept, and the arguments from `todo` on.

    That first result is valid only if `excess` is below LARGEST. The sweep then stops once it has found that much mass
    at or below the key, and if the key is kept, the other results mean nothing.

    `near` says that the last kept key is just above `lo`. `total` is the last sum of mass, and `center` is BY_LOGIT
    except during typical-p. `count` becomes the number of tokens that top-k keeps.
    """
    swept = todo & -todo
    checks_selection = (excess < LARGEST) & ((swept & _SELECTIONS) != 0)
    lo = tl.where(checks_selection, needed, lo)
    top = tl.where(near, between(lo, hi, _NEAR), hi)
    top = tl.where(top > lo, top, hi)
    floor, _ = interval_above(lo, low, high, best, center)
    s0, s1, s2, s3, s4, s_extra, s_least, s_most, inside, a, b, c, d, e, f, blocks, dropped = sweep(
        logits, vocab, edited, record, mask, seen, counts, repetition, inverse, frequency, presence,
        summary, swept == MAXIMA, floor, low, high,
        best, temperature, center, (swept & _COUNTS) != 0, swept == SUM_FOR_TYPICAL_P, lo, top, hi, needed, excess,
        CHUNK, GROUP, SIMT, CAPPED,
    )  # fmt: skip
    count_above, mass_above = 0.0, 0.0  # The measures of the keys above `top`, which are not held.
    serves_later_tasks = (swept & (MAXIMA + TYPICAL_P)) == 0

    guess, near = hi, False
    source = tl.where(inside, _NO_ROUND, _SWEPT)
    while source != _NO_ROUND:
        task = todo & -todo
        counting, is_swept = (task & _COUNTS) != 0, source == _SWEPT
        held_from = tl.where(center == BY_LOGIT, dropped, smaller((dropped - best) - center, 0.0))
        start = tl.where(source == _HELD, larger(lo, held_from), lo)
        end = tl.where(source == _ESTIMATED, guess, hi)
        m0, m1, m2, m3, m4, extra, least, most = measure(
            is_swept, s0, s1, s2, s3, s4, s_extra, s_least, s_most, a, b, c, d, e, f, blocks,
            low, high, best, temperature, center, counting, task == SUM_FOR_TYPICAL_P, start, end, SIMT,
        )  # fmt: skip
        unheld = tl.where(counting, count_above, mass_above)
        m0, m1, m2, m3, m4 = m0 + unheld, m1 + unheld, m2 + unheld, m3 + unheld, m4 + unheld
        count_above = tl.where(is_swept & counting, m4, count_above)
        mass_above = tl.where(is_swept & (task != SUM_FOR_TYPICAL_P), extra, mass_above)

        share = tl.where(task == TOP_P, p, typical)
        target = tl.where(counting, tl.cast(k, tl.float32), larger(share * total, SMALLEST))
        raised, lowered, above = _split(
            start, tl.where(is_swept, top, end), end, m0, m1, m2, m3, m4, least, most, target
        )
        short = m0 < target
        inside |= is_swept & checks_selection & short
        # A selection ends once a single key is left, or a pivot leaves no more than the target. The maxima give only a
        # floor, which need not be exact. Denormal keys can stop a bracket from shrinking.
        settled = (least >= most) | (above <= target * tl.where(task == MAXIMA, 1.125, 1.0))
        settled |= ((raised > start) | (lowered < end)) == 0
        finished = (task & _SELECTIONS) == 0
        if finished == 0:
            lo = tl.where(short, lo, raised)
            if source == _ESTIMATED:
                guess, near, source = lowered, short == 0, tl.where(settled, _NO_ROUND, _ESTIMATED)
            elif short & (start > lo):
                hi = smaller(hi, start)
                guess, source = hi, tl.full((), _ESTIMATED, tl.int32)
            else:
                hi, finished = lowered, settled
                source = tl.where((task != swept) | (hi <= top), _HELD, _NO_ROUND)

        if finished:
            if (task & _SELECTIONS) != 0:
                low, high = interval_above(tl.where(short & (task == TYPICAL_P), BANNED, lo), low, high, best, center)
            elif task == XTC:
                high = smaller(high, least)
            else:
                total, low = m0, larger(low, min_p_floor)
            count = tl.where(task == TOP_K, above, count)
            center = tl.where(task == SUM_FOR_TYPICAL_P, smaller(extra / m0, 0.0) * temperature, BY_LOGIT)
            todo -= task
            lo, hi = first_bracket(todo, low, best, temperature, total, xtc)
            task = todo & -todo
            is_held = serves_later_tasks & ((top >= best) | (task == SUM_FOR_TOP_P)) & (task > MAXIMA)
            source = tl.where(is_held & (((task & _SELECTIONS) != 0) | (dropped <= lo)), _HELD, _NO_ROUND)
    return inside, todo, low, high, lo, hi, near, total, center, count
