"""The second phase of a draw, for any vendor. One program takes each row.

It needs no scans, no gathers and no copy of any logit, and no kernel reads what it wrote. `intervals._cut` finds the
interval that the cuts keep, and `_draw` draws from it. A call without cuts runs only `_draw`.

The last cut of a row is often top-p or typical-p, and a draw seldom needs its exact boundary. So `_cut` leaves that cut
undone if it would take another sweep. `_draw` then draws from an interval that is too wide, and finds the last token
that the result depends on. If the cut keeps that token, the exact interval would have given the same result. The
summary often proves this. The other rows are in doubt, and get a second try: `_cut` sweeps until it has the proof or
else the exact interval, and `_draw` draws again from that.
"""

import dataclasses
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling import SlotState

from ..common.blocks import needs_job_loop, own_jobs
from ..common.launch import Runtime, kernel
from ..common.noise import read_key
from ..common.scalars import (
    BANNED,
    LARGEST,
    SMALLEST,
    TILE,
    larger,
    read_below,
    read_temperature,
    row_of,
    smaller,
    weight,
)
from . import plans as fields
from .cut_rules import RuleTables
from .cutoff import CutTables
from .edits import Edits, row_edits
from .intervals import _cut
from .marked_draw import draw_marked
from .picks import Drawn, Draws, needed_logit, open_between, pick_in_tile, read_forced, winning_tile
from .plans import INTERVALS, NO_DRAW, ONLY_CUT_ROWS, PLAN_LENGTH, SECOND_TRY, TAKES_BEST, TOKENS, plan_of, read_int
from .processed import Processed
from .search import SUM_FOR_TOP_P, interval_above
from .summary import Rows, best_of, mass_of_tiles, summary_of, tiles_in
from .sweep import keys_of, mass_of_spans


class Cuts(NamedTuple):
    """A call's cuts, as two groups of kernel arguments."""

    tables: CutTables
    rules: RuleTables

    @classmethod
    def of(cls, rows: Rows, **tables: Tensor | None) -> "Cuts":
        """The tables have the names that the ops give them."""
        own = {name: tables.get(name) for name in ("top_k", "top_p", "min_p", "top_p_over")}
        return cls(CutTables.of(rows.temperature, rows.slots, **own), RuleTables.of(rows.temperature, **tables))

    @classmethod
    def of_state(cls, rows: Rows, state: SlotState) -> "Cuts":
        tables = {name: table for own in (state.stages or {}).values() for name, table in own.items()}
        return cls.of(rows, top_k=state.top_k, top_p=state.top_p, min_p=state.min_p, **tables)

    @property
    def active(self) -> bool:
        return self.tables.active or bool(self.rules.rules)

    @property
    def has_rules(self) -> bool:
        return bool(self.rules.rules) or self.tables.has_top_p_over


def cut_and_draw(
    runtime: Runtime, rows: Rows, summary: Tensor, edits: Edits | None, cuts: Cuts, draws: Draws, wanted: int
) -> Drawn:
    """Only those results are valid that the bits of `wanted` ask for."""
    if runtime.capped and runtime.roomy_options:  # Even with those options, the cap would make `_cut` spill registers.
        runtime = dataclasses.replace(runtime, summary_chunk=max(runtime.summary_chunk // 2, TILE.value))
    drawn, doubts = Drawn.empty(runtime, rows.size), runtime.empty(torch.float32, rows.size, 2)
    groups = rows, edits or Edits.none(rows.slots), draws, {"summaries": summary, "doubts": doubts}
    loops = needs_job_loop(runtime, rows.size)

    def cut(wanted: int, first_plans: Tensor) -> Tensor:
        plans = runtime.empty(torch.float32, rows.size, PLAN_LENGTH.value)
        own = {"wanted": wanted, "first_plans": first_plans, "plans": plans}
        runtime.roomy().launch_rows(_cut, rows.size, *groups, *cuts, drawn, own, LOOPS=loops)
        return plans

    def draw(wanted: int, plans: Tensor | None) -> None:
        own = {"wanted": wanted, "plans": doubts if plans is None else plans, "planned": int(plans is not None)}
        runtime.launch_rows(
            _draw, rows.size, *groups, own, tokens=drawn.tokens, only_tokens=drawn.only_tokens, LOOPS=loops
        )

    plans = cut(wanted, doubts) if cuts.active or wanted != TOKENS.value else None
    if cuts.tables.top_k_step or not wanted & ONLY_CUT_ROWS.value:  # Otherwise no row needs a token.
        draw(wanted, plans)
    if plans is not None and not wanted & INTERVALS.value and (cuts.tables.has_top_p or cuts.rules.has_typical_p):
        wanted |= SECOND_TRY.value
        draw(wanted, cut(wanted, plans))
    return drawn


def draw_summarized(
    runtime: Runtime,
    rows: Rows,
    summary: Tensor,
    edits: Edits | None,
    cuts: Cuts | None,
    draws: Draws,
    exact: bool = False,
    marks: Tensor | None = None,
) -> Drawn:
    """Each row's token, from the runtime's own second phase. With `exact` the rows' intervals are valid too."""
    wanted = TOKENS.value | INTERVALS.value * (exact or marks is not None)
    drawn: Drawn = runtime.cut_and_draw(runtime, rows, summary, edits, cuts or Cuts.of(rows), draws, wanted)
    if marks is not None:
        draw_marked(runtime, rows, summary, Processed.of(edits or Edits.none(rows.slots), drawn), marks, drawn.tokens)
    return drawn


@triton.jit
def _doubt(
    plan: tensor,
    todo: tensor,
    summaries: tensor,
    vocab: tensor,
    num_rows: tensor,
    row: tensor,
    needed: tensor,
    lo: tensor,
    low: tensor,
    best: tensor,
    center: tensor,
    CHUNK: constexpr,
    SIMT: constexpr,
) -> tensor:
    """The key `needed` is kept if a sweep finds more than this mass at or below it. It is negative if that is sure."""
    is_summing, total = (todo & SUM_FOR_TOP_P) != 0, tl.load(plan + fields.TOTAL)
    floor, _ = interval_above(tl.where(is_summing, lo, needed), low, best, best, center)
    summary = summary_of(summaries, vocab, read_int(plan, fields.CUT_SUMMARY) * num_rows + row)
    tiles, temperature = tiles_in(vocab), tl.load(plan + fields.CUT_TEMPERATURE)
    reaching = mass_of_tiles(summary, tiles, floor, best, temperature, CHUNK)
    at_most = tl.where(is_summing, reaching, total)
    target = larger(tl.load(plan + fields.SHARE) * at_most, SMALLEST)
    excess = tl.where(needed >= tl.load(plan + fields.HI), -1.0, smaller(reaching, at_most) - target)
    if excess >= 0:  # A sweep also finds the mass of some tiles that do not reach the floor, which proves nothing.
        swept = mass_of_spans(summary, tiles, floor, best, temperature, CHUNK, SIMT)
        excess = larger(excess, smaller(swept, at_most) - target)
    return excess


@kernel()
def _draw(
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
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    stream: tensor,
    forced: tensor,
    forced_step: tensor,
    wanted: tensor,
    plans: tensor,
    planned: tensor,
    doubts: tensor,
    tokens: tensor,
    only_tokens: tensor,
    CHUNK: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
    LOOPS: constexpr,
) -> None:
    """`doubts` gets each row's needed key and its `_doubt`."""
    end, step = own_jobs(jobs, LOOPS)
    for row in range(tl.program_id(0), end, step):
        slot, plan, summary = (
            read_below(slots, slot_step, row, num_slots),
            plan_of(plans, row),
            summary_of(summaries, vocab, row),
        )
        low, high, crowd = (
            tl.full((), BANNED, tl.float32),
            tl.full((), LARGEST, tl.float32),
            tl.full((), TILE, tl.float32),
        )
        todo, best, token, needed, excess = tl.full((), NO_DRAW, tl.int32), low, -1, 0.0, -1.0
        if planned != 0:
            todo = read_int(plan, fields.TODO)
            if todo != NO_DRAW:
                best, crowd = tl.load(plan + fields.BEST), tl.load(plan + fields.CROWD)
                low, high = tl.load(plan + fields.LOW), tl.load(plan + fields.HIGH)
        elif slot >= 0:
            token = read_forced(forced, forced_step, row, vocab)
            if token < 0:
                best = best_of(summary, tiles_in(vocab), CHUNK)
        draw_t, takes_best = 1.0, todo == TAKES_BEST
        if best > BANNED:
            draw_t, greedy = read_temperature(temperature, slot, scaled, False)
            takes_best |= greedy

        is_drawn = (best > BANNED) & (takes_best | ((wanted & TOKENS) != 0))
        if is_drawn:
            source = row_of(logits, stride, row)
            edited, record, row_mask, row_seen, row_counts, r, r_inverse, f, p = row_edits(
                records, record_stride, mask, seen, counts, counts_stride, row, slot
            )
            key_low, key_high, position, lo, center, wide_low = 0, 0, 0, low, low, low
            if takes_best == 0:
                key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
            if todo > 0:
                lo, center = tl.load(plan + fields.LO), tl.load(plan + fields.CENTER)
                wide_low, high = interval_above(lo, larger(low, tl.load(plan + fields.MIN_P_FLOOR)), high, best, center)
            tile, maximum, share_to_win = winning_tile(
                source, vocab, edited, record, row_mask, row_seen, row_counts, r, r_inverse, f, p, summary,
                wide_low, high, crowd, best, draw_t, takes_best,
                key_low, key_high, position, stream, CHUNK, GROUP, SIMT, CAPPED, UNSIGNED, JOIN,
            )  # fmt: skip
            if tile >= 0:
                x = open_between(
                    source, vocab, edited, record, row_mask, row_seen, row_counts, r, r_inverse, f, p,
                    tile, wide_low, high, GROUP, SIMT, CAPPED,
                )  # fmt: skip
                weights = weight(x, maximum, draw_t)
                if takes_best:
                    token = tile * TILE + tl.min(tl.where(x == tl.max(x), tl.arange(0, TILE), TILE - 1))
                    tl.store(only_tokens + row, token)
                else:
                    token = pick_in_tile(weights, tile, key_low, key_high, position, stream, UNSIGNED, JOIN)
                if todo > 0:
                    needed = needed_logit(keys_of(x, best, center), weights, token - tile * TILE, share_to_win)
                    excess = _doubt(plan, todo, summaries, vocab, jobs, row, needed, lo, low, best, center, CHUNK, SIMT)
        if is_drawn | (planned == 0):
            tl.store(tokens + row, tl.cast(token, tl.int64))
        tl.store(doubts + 2 * row, needed)
        tl.store(doubts + 2 * row + 1, excess)
