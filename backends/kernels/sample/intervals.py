"""The kernel that finds the interval which each row's cuts keep. `draw.py` says when it runs."""

import triton.language as tl
from triton.language import constexpr, tensor

from ..common.blocks import own_jobs
from ..common.launch import kernel
from ..common.scalars import BANNED, LARGEST, TILE, larger, read_below, read_temperature, row_of
from . import plans as fields
from .cut_rules import (
    NO_XTC,
    read_cut_temperature,
    read_top_n_sigma,
    read_typical_p,
    read_xtc_threshold,
    top_n_sigma_threshold,
)
from .cutoff import BY_THRESHOLD, OVER_KEPT, UNCUT, min_p_threshold, read_cuts
from .edits import row_edits
from .picks import read_forced
from .plans import INTERVALS, NO_DRAW, ONLY_CUT_ROWS, SECOND_TRY, SHARES_ROWS, TAKES_BEST, plan_of, read_int
from .search import TYPICAL_P, first_bracket, is_last_cut, most_in_a_tile, narrow, plan_tasks
from .summary import best_of, mass_of_tiles, summary_of, tiles_in
from .sweep import BY_LOGIT


@kernel()
def _cut(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    scaled: tensor,
    summaries: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    counts_stride: tensor,
    top_k: tensor,
    top_k_step: tensor,
    top_p: tensor,
    min_p: tensor,
    top_p_over: tensor,
    cuts: tensor,
    top_n_sigma: tensor,
    cut_temperature: tensor,
    typical_p: tensor,
    xtc_probability: tensor,
    xtc_threshold: tensor,
    rules: tensor,
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    stream: tensor,
    forced: tensor,
    forced_step: tensor,
    wanted: tensor,
    first_plans: tensor,
    doubts: tensor,
    plans: tensor,
    tokens: tensor,
    lows: tensor,
    highs: tensor,
    only_tokens: tensor,
    CHUNK: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    UNSIGNED: constexpr,
    LOOPS: constexpr,
) -> None:
    """Writes `plans`. The first try also writes the results, and the second resumes from `first_plans`."""
    end, step = own_jobs(jobs, LOOPS)
    for row in range(tl.program_id(0), end, step):
        slot = read_below(slots, slot_step, row, num_slots)
        to_the_end = (wanted & (SECOND_TRY + INTERVALS)) != 0
        summary, tiles = summary_of(summaries, vocab, row), tiles_in(vocab)
        todo, only = tl.full((), NO_DRAW, tl.int32), tl.full((), UNCUT, tl.int32)
        low, high = tl.full((), BANNED, tl.float32), tl.full((), LARGEST, tl.float32)
        best, min_p_floor, lo, hi, needed, excess = low, low, low, high, low, high
        center, crowd, xtc = (
            tl.full((), BY_LOGIT, tl.float32),
            tl.full((), TILE, tl.float32),
            tl.full((), NO_XTC, tl.float32),
        )
        k, p, typical, total, cut_t, cut_summary = 0, 1.0, 1.0, 0.0, 1.0, 0
        if (wanted & SECOND_TRY) != 0:
            excess, first = tl.load(doubts + 2 * row + 1), plan_of(first_plans, row)
            if excess >= 0:
                needed, todo, p = tl.load(doubts + 2 * row), read_int(first, fields.TODO), tl.load(first + fields.SHARE)
                low, high, crowd = (
                    tl.load(first + fields.LOW),
                    tl.load(first + fields.HIGH),
                    tl.load(first + fields.CROWD),
                )
                lo, hi, total = tl.load(first + fields.LO), tl.load(first + fields.HI), tl.load(first + fields.TOTAL)
                best, center, typical = tl.load(first + fields.BEST), tl.load(first + fields.CENTER), p
                min_p_floor, cut_t = tl.load(first + fields.MIN_P_FLOOR), tl.load(first + fields.CUT_TEMPERATURE)
        elif slot >= 0:
            draw_t, greedy = read_temperature(temperature, slot, scaled, False)
            cut_t, is_uncut, has_cut_summary = read_cut_temperature(cut_temperature, rules, slot, draw_t, greedy)
            row_min_p, over, n, cut_summary = (
                0.0,
                tl.full((), OVER_KEPT, tl.int32),
                0.0,
                tl.where(has_cut_summary, 1, 0),
            )
            if is_uncut == 0:
                k, p, row_min_p, over = read_cuts(slot, vocab, top_k, top_k_step, top_p, min_p, top_p_over, cuts)
                n, typical = read_top_n_sigma(top_n_sigma, rules, slot), read_typical_p(typical_p, rules, slot)
                xtc = read_xtc_threshold(
                    xtc_probability, xtc_threshold, rules, slot, seeds, positions, position_step, row, UNSIGNED
                )
            has_rule = (xtc != NO_XTC) | (over != OVER_KEPT) | (n > 0) | (typical < 1)
            has_rule |= has_cut_summary | (is_uncut != greedy)
            has_cut = has_rule | (k > 0) | (p < 1) | (row_min_p > 0)
            if (has_cut | ((wanted & ONLY_CUT_ROWS) == 0)) & (has_rule | ((wanted & SHARES_ROWS) == 0)):
                only = larger(read_forced(forced, forced_step, row, vocab), BY_THRESHOLD)
            if only == BY_THRESHOLD:
                best = best_of(summary, tiles, CHUNK)
            if (best > BANNED) & (k == 1):
                todo = tl.full((), TAKES_BEST, tl.int32)
            elif best > BANNED:
                if n > 0:
                    means = summary_of(summaries, vocab, 2 * jobs + row)
                    squares = summary_of(summaries, vocab, 3 * jobs + row)
                    low = top_n_sigma_threshold(summary, means, squares, tiles, best, n, CHUNK)
                if row_min_p > 0:
                    min_p_floor = min_p_threshold(best, cut_t, row_min_p)
                todo, low, is_summed = plan_tasks(low, min_p_floor, tiles, k, p, over, typical, xtc)
                if is_summed:
                    at_cut_t = summary_of(summaries, vocab, cut_summary * jobs + row)
                    total = mass_of_tiles(at_cut_t, tiles, BANNED, best, cut_t, CHUNK)
                lo, hi = first_bracket(todo, low, best, cut_t, total, xtc)
            to_the_end |= greedy

        if todo > 0:
            edited, record, row_mask, row_seen, row_counts, r, r_inverse, f, presence = row_edits(
                records, record_stride, mask, seen, counts, counts_stride, row, slot
            )
            near, count, is_last = False, 0.0, is_last_cut(todo)
            while (todo > 0) & (to_the_end | (is_last == 0)):
                inside, todo, low, high, lo, hi, near, total, center, count = narrow(
                    row_of(logits, stride, row), vocab, edited, record, row_mask, row_seen, row_counts,
                    r, r_inverse, f, presence, summary, best, cut_t, k, p, min_p_floor, typical, xtc, needed, excess,
                    todo, low, high, lo, hi, near, total, center, count, CHUNK, GROUP, SIMT, CAPPED,
                )  # fmt: skip
                todo, excess = tl.where(inside, NO_DRAW, todo), tl.full((), LARGEST, tl.float32)
                is_last = is_last_cut(todo)
            if count > 0:
                crowd = most_in_a_tile(summary, tiles, low, count, CHUNK)

        plan = plan_of(plans, row)
        tl.store(plan + fields.TODO, todo.to(tl.float32))
        tl.store(plan + fields.BEST, best)
        tl.store(plan + fields.LOW, low)
        tl.store(plan + fields.HIGH, high)
        tl.store(plan + fields.CROWD, crowd)
        if todo > 0:
            tl.store(plan + fields.LO, lo)
            tl.store(plan + fields.HI, hi)
            tl.store(plan + fields.TOTAL, total)
            tl.store(plan + fields.CENTER, center)
            tl.store(plan + fields.MIN_P_FLOOR, min_p_floor)
            tl.store(plan + fields.SHARE, tl.where(todo == TYPICAL_P, typical, p))
            tl.store(plan + fields.CUT_TEMPERATURE, cut_t)
            tl.store(plan + fields.CUT_SUMMARY, tl.cast(cut_summary, tl.float32))
        if (wanted & SECOND_TRY) == 0:
            tl.store(tokens + row, larger(only, -1).to(tl.int64))
            tl.store(lows + row, low)
            tl.store(highs + row, high)
            tl.store(only_tokens + row, only)
