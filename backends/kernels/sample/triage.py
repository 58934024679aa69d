"""The first look at a summarized row: settle it by opening one tile, or else plan the search for its threshold.

Cuts only take mass away, so the tile that leads without them is the likely winner. A row is settled here if

- it is greedy, forced or has no cuts;
- it has min-p alone, and what the leading tile keeps still beats every other tile's whole mass; or
- it has top-p alone, and the summary shows that the logits which decided the draw are inside the nucleus.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..common.blocks import groups_from, load_logits, needs_job_loop, own_jobs
from ..common.launch import Runtime, kernel
from ..common.noise import read_key
from ..common.scalars import (
    BANNED,
    LARGEST,
    SMALLEST,
    TILE,
    just_below,
    read_below,
    read_temperature,
    row_of,
    weight,
)
from . import plans as fields
from .cutoff import BY_THRESHOLD, UNCUT, Cuts, min_p_threshold, read_cuts, search
from .edits import Edits, load_edited, row_edits
from .picks import Draws, leading_tile, needed_logit, pick_in_tile, read_forced
from .plans import COPIED, GATHERED, GATHERED_SHARE, IN_PLACE, PARTS, PLAN_LENGTH, SETTLED, plan_of
from .summary import Rows, best_tile, mass_of_tiles, summary_of, tiles_in


class Triaged(NamedTuple):
    """What the triage writes for each row, as kernel arguments."""

    plans: Tensor
    floors: Tensor
    only_tokens: Tensor  # The row's token so far, or else BY_THRESHOLD or UNCUT.
    tokens: Tensor  # The same as int64, with -1 for no token.


def triage(
    runtime: Runtime, rows: Rows, summary: Tensor, edits: Edits, cuts: Cuts, draws: Draws | None, every_row: bool
) -> Triaged:
    """Without `draws` nothing is drawn, and each floor is a lower bound of the row's exact threshold."""
    triaged = Triaged(
        plans=runtime.empty(torch.float32, rows.size, PLAN_LENGTH.value),
        floors=runtime.empty(torch.float32, rows.size),
        only_tokens=runtime.empty(torch.int32, rows.size),
        tokens=runtime.empty(torch.int64, rows.size),
    )
    runtime.launch_rows(
        _triage,
        rows.size,
        rows,
        edits,
        cuts,
        draws or Draws.none(rows.slots),
        triaged,
        summaries=summary,
        drawing=int(draws is not None),
        every_row=int(every_row),
        SEARCH_GROUP=runtime.search_group,
        LOOPS=needs_job_loop(runtime, rows.size),
    )
    return triaged


@triton.jit
def _load_maxima(
    summary: tensor,
    tiles: tensor,
    unused: tensor,
    block: tensor,
    low: tensor,
    ROW_TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tuple[tensor, tensor]:
    """A LOAD for `search` that reads the tiles' maxima as if they were logits."""
    return load_logits(summary, tiles, block * (ROW_TILES * TILE), ROW_TILES, GROUP, SIMT), tiles > 0


@triton.jit
def _count_by_part(summary: tensor, tiles: tensor, floor: tensor, CHUNK: constexpr) -> tensor:
    """For each part, how many of its tiles reach above the floor."""
    counts = tl.zeros((PARTS,), tl.float32)
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        above = tl.where(tl.load(summary + tile, mask=tile < tiles, other=BANNED) > floor, 1.0, 0.0)
        counts += tl.sum(tl.reshape(above, (CHUNK // PARTS, PARTS)), axis=0)
    return counts


@triton.jit
def _top_k_floor(
    summary: tensor,
    tiles: tensor,
    floor: tensor,
    best: tensor,
    k: tensor,
    CHUNK: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tensor:
    """Raise the floor to just below the k-th largest tile maximum, which is at most the k-th largest logit."""
    if tl.sum(_count_by_part(summary, tiles, floor, CHUNK)) >= k:
        chunks = tl.cdiv(tiles, CHUNK)
        floor = search(_load_maxima, summary, tiles, 0, chunks, floor, best, 1.0, k, 1.0, CHUNK // TILE, GROUP, SIMT)
    return floor


@triton.jit
def _store_plan(
    plan: tensor,
    summary: tensor,
    tiles: tensor,
    has_edits: tensor,
    floor: tensor,
    best: tensor,
    temperature: tensor,
    k: tensor,
    p: tensor,
    total: tensor,
    needed: tensor,
    CHUNK: constexpr,
) -> tensor:
    """Choose the route of a row that is not settled, and store the fields that only such a row has."""
    counts, part = _count_by_part(summary, tiles, floor, CHUNK), tl.arange(0, PARTS)
    route = tl.where(tl.sum(counts) * GATHERED_SHARE <= tiles, GATHERED, tl.where(has_edits, COPIED, IN_PLACE))
    tl.store(plan + fields.PLACES + part, tl.sum(tl.where(part[:, None] < part[None, :], counts[:, None], 0.0), axis=0))
    tl.store(plan + fields.NUM_TILES, tl.sum(counts))
    tl.store(plan + fields.BEST, best)
    tl.store(plan + fields.TEMPERATURE, temperature)
    tl.store(plan + fields.TOP_K, tl.cast(k, tl.float32))
    tl.store(plan + fields.TOP_P, p)
    tl.store(plan + fields.TOTAL, total)
    if total > 0:
        mass_to_read = total
        if route == GATHERED:
            mass_to_read = mass_of_tiles(summary, tiles, floor, best, temperature, CHUNK)
        tl.store(plan + fields.NEEDED, needed)
        tl.store(plan + fields.EXCESS, mass_to_read - tl.maximum(p * total, SMALLEST))
    return route


@kernel()
def _triage(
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
    has_top_p: tensor,
    min_p: tensor,
    has_min_p: tensor,
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    stream: tensor,
    forced: tensor,
    forced_step: tensor,
    drawing: tensor,
    every_row: tensor,
    plans: tensor,
    floors: tensor,
    only_tokens: tensor,
    tokens: tensor,
    CHUNK: constexpr,
    GROUP: constexpr,
    SEARCH_GROUP: constexpr,
    SIMT: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
    LOOPS: constexpr,
) -> None:
    end, step = own_jobs(jobs, LOOPS)
    for row in range(tl.program_id(0), end, step):
        slot, plan = read_below(slots, slot_step, row, num_slots), plan_of(plans, row)
        token, route = tl.full((), UNCUT, tl.int32), tl.full((), SETTLED, tl.int32)
        floor = tl.full((), BANNED, tl.float32)
        if slot >= 0:
            row_temperature, greedy = read_temperature(temperature, slot, scaled)
            k, p, row_min_p = read_cuts(slot, vocab, top_k, top_k_step, top_p, has_top_p, min_p, has_min_p)
            if (every_row != 0) | ((greedy == 0) & ((k > 0) | (p < 1) | (row_min_p > 0))):
                token = tl.maximum(read_forced(forced, forced_step, row, vocab), BY_THRESHOLD)
            summary, tiles = summary_of(summaries, vocab, row), tiles_in(vocab)
            best, tile = best_tile(summary, tiles, CHUNK)
            if (token == BY_THRESHOLD) & (best > BANNED):
                takes_best = greedy | (k == 1)
                if (takes_best == 0) & (row_min_p > 0):
                    floor = min_p_threshold(best, row_temperature, row_min_p)
                # After top-k or min-p, the summary does not give the mass that top-p is a share of.
                draws_now = (drawing != 0) & (takes_best == 0) & (k == 0) & ((p == 1) | (row_min_p == 0))
                low, high, position, lead, runner_up = 0, 0, 0, 1.0, 0.0
                if draws_now:
                    low, high, position = read_key(seeds, slot, positions, position_step, row)
                    tile, lead, runner_up = leading_tile(
                        summary, tiles, floor, best, row_temperature, LARGEST, -1,
                        low, high, position, stream, CHUNK, UNSIGNED, JOIN,
                    )  # fmt: skip

                first = tile * TILE
                group = groups_from(first, 1, GROUP)
                edited, record, row_mask, row_seen, row_counts, r, inverse, f, presence = row_edits(
                    records, record_stride, mask, seen, counts, counts_stride, row, slot
                )
                opened = load_edited(
                    row_of(logits, stride, row), vocab, first, group,
                    edited, record, row_mask, row_seen, row_counts, r, inverse, f, presence, GROUP, SIMT,
                )  # fmt: skip
                x = tl.reshape(opened, (TILE,))

                settled = takes_best | ((drawing == 0) & (k == 0) & (p == 1))
                total, needed = 0.0, 0.0
                if takes_best:
                    # `best` comes from another kernel, whose compiler may have rounded the edits differently.
                    token = first + tl.min(tl.where(x == tl.max(x), tl.arange(0, TILE), TILE - 1))
                elif draws_now:
                    uncut = weight(x, best, row_temperature)
                    weights, share_to_win = tl.where(x > floor, uncut, 0.0), runner_up / lead
                    token = pick_in_tile(weights, tile, low, high, position, stream, UNSIGNED, JOIN)
                    if p < 1:
                        needed = needed_logit(x, weights, token - first, share_to_win)
                        floor = just_below(needed)
                        total = mass_of_tiles(summary, tiles, BANNED, best, row_temperature, CHUNK)
                        at_most_above = mass_of_tiles(summary, tiles, needed, best, row_temperature, CHUNK)
                        settled = at_most_above < tl.maximum(p * total, SMALLEST)
                    else:
                        settled = (row_min_p == 0) | (tl.sum(weights) >= share_to_win * tl.sum(uncut))
                elif k > 0:
                    floor = _top_k_floor(summary, tiles, floor, best, k, CHUNK, SEARCH_GROUP, SIMT)
                if settled == 0:
                    route = _store_plan(
                        plan, summary, tiles, edited != 0, floor, best, row_temperature, k, p, total, needed, CHUNK
                    )
        tl.store(plan + fields.ROUTE, route.to(tl.float32))
        tl.store(plan + fields.FLOOR, floor)
        tl.store(floors + row, floor)
        tl.store(only_tokens + row, token)
        tl.store(tokens + row, tl.maximum(token, -1).to(tl.int64))
