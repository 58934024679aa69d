"""The second phase of `sample` on a GPU: one launch that cuts and draws, reopening only the tiles that matter."""

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..kernels.common.launch import Runtime, kernel
from ..kernels.common.noise import read_key
from ..kernels.common.scalars import BANNED, LARGEST, MAX_INT, TILE, read_below, read_temperature, row_of, weight
from ..kernels.sample import draw as shared
from ..kernels.sample.cutoff import BY_THRESHOLD, UNCUT, min_p_threshold, read_cuts
from ..kernels.sample.draw import Cuts
from ..kernels.sample.edits import Edits, recorded_cap, row_edits
from ..kernels.sample.picks import Drawn, Draws, needed_logit, read_forced
from ..kernels.sample.plans import INTERVALS, ONLY_CUT_ROWS, SHARES_ROWS, TOKENS
from ..kernels.sample.summary import Rows, best_of, summary_length, summary_of, tiles_in
from .candidates import exact_cutoff, shortlist_ids
from .gumbel_argmax import Key, winner_of
from .lists import MAX_LIST, SHORTLIST
from .nucleus import check_nucleus
from .shortlist import draw_from_shortlist
from .source import Source, block_shape, open_edited
from .tile_selection import argmax_tile, refine_tile

# A row's buffer has one entry for this many tokens. It serves any k up to half its length.
_TOKENS_PER_ENTRY = 16


def cut_and_draw(
    runtime: Runtime, rows: Rows, summary: Tensor, edits: Edits | None, cuts: Cuts, draws: Draws, wanted: int
) -> Drawn:
    """As the shared `cut_and_draw`, which takes the rows that use a rule. `_draw` takes the others."""
    if cuts.has_rules:
        # The shared search spills registers if a thread has more than four tokens of a span.
        narrow = dataclasses.replace(runtime, summary_chunk=min(runtime.summary_chunk, 4 * 32 * runtime.row_warps))
        if wanted & ONLY_CUT_ROWS.value and not cuts.tables.active:
            return shared.cut_and_draw(narrow, rows, summary, edits, cuts, draws, wanted)
        wanted |= SHARES_ROWS.value
        drawn = shared.cut_and_draw(narrow, rows, summary, edits, cuts, draws, wanted)
    else:
        drawn = Drawn.empty(runtime, rows.size)
    # Other calls without cuts are rare, so they use the variant with cuts. That leaves fewer variants to compile.
    variant = {"CUTS": cuts.tables.active or edits is not None or wanted != TOKENS.value, "EDITS": edits is not None}
    scratch = _scratch(runtime, rows, _TOKENS_PER_ENTRY if variant["CUTS"] else 0)
    edits = edits or Edits.none(scratch["scratch"])
    shape = block_shape(runtime, rows.logits, edits.counts, edits.counts_stride)
    groups = rows, scratch, cuts.tables, draws, edits, drawn
    runtime.launch_rows(_draw, rows.size, *groups, summaries=summary, wanted=wanted, **variant, **shape)
    return drawn


def _scratch(runtime: Runtime, rows: Rows, share: int) -> dict[str, Any]:
    """For each row a list of tiles and a buffer, or nothing if the share is 0."""
    if not share:
        return {"scratch": runtime.empty(torch.int32, 1), "capacity": 0}
    capacity = min(max(rows.vocab // share // 16 * 16, 4 * SHORTLIST.value), MAX_LIST.value)
    return {
        "scratch": runtime.empty(torch.int32, rows.size, summary_length(rows.vocab) + capacity),
        "capacity": capacity,
    }


@triton.jit
def _source(
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    edits: tl.tuple,
    cap: tl.tuple,
    summaries: tensor,
    scratch: tensor,
    capacity: tensor,
    row: tensor,
) -> Source:
    tile_list = row_of(scratch, tiles_in(vocab) + capacity, row)
    buffer = (tile_list + tiles_in(vocab)).to(tl.pointer_type(tl.float32))
    return Source(
        row_of(logits, stride, row), vocab, edits, summary_of(summaries, vocab, row), tile_list, buffer, capacity, cap
    )


@triton.jit
def _first_best(source: Source, best: tensor, CHUNK: constexpr) -> tensor:
    tiles, tile = tiles_in(source.vocab), MAX_INT
    for first in range(0, tiles, CHUNK):
        at = first + tl.arange(0, CHUNK)
        top = tl.load(source.summary + at, mask=at < tiles, other=BANNED)
        tile = tl.minimum(tile, tl.min(tl.where(top == best, at, MAX_INT)))
    x = open_edited(source, tile)
    if len(source.edits) > 0:  # `best` is from another kernel, whose compiler may have rounded the edits differently.
        best = tl.max(x)
    return tile * TILE + tl.min(tl.where(x == best, tl.arange(0, TILE), TILE - 1))


@triton.jit
def _cut_row(
    source: Source,
    temperature: tensor,
    greedy: tensor,
    k: tensor,
    p: tensor,
    min_p: tensor,
    CUTS: constexpr,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """The row's best value, its threshold, the only token that it keeps or else BY_THRESHOLD, and the length of its
    shortlist or else 0."""
    best = best_of(source.summary, tiles_in(source.vocab), CHUNK)
    threshold, only, shortlisted = tl.full((), BANNED, tl.float32), tl.full((), BY_THRESHOLD, tl.int32), 0
    if best > BANNED:
        if greedy | (k == 1):
            only = _first_best(source, best, CHUNK)
        elif CUTS:
            if min_p > 0:
                threshold = min_p_threshold(best, temperature, min_p)
            if (k > 0) | (p < 1):
                threshold, shortlisted = exact_cutoff(source, threshold, best, temperature, k, p, ROW_TILES, CHUNK)
    return best, threshold, only, shortlisted


@triton.jit
def _draw_from_tiles(
    source: Source,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    p: tensor,
    key: Key,
    CUTS: constexpr,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> tensor:
    """The token. `p` is a top-p that the threshold has yet to apply, or 1."""
    token, done, high, target = -1, False, best, -1.0
    # Most rows go round once, so hoisting the rare routes' addresses out of the loop only costs registers.
    while tl.condition(done == 0, disable_licm=True):
        has_cuts = ((threshold > BANNED) | (p < 1)) & CUTS
        bound, tile = argmax_tile(source, threshold, best, temperature, key, has_cuts, CHUNK)
        x, share_to_win, opened, refined = tl.zeros((TILE,), tl.float32), 0.0, -1, has_cuts == 0
        while tl.condition(opened != tile, disable_licm=True):  # Twice if the leader loses.
            x, opened = open_edited(source, tile), tile
            if CUTS:  # noqa: SIM102  One condition is known at compile time.
                if refined == 0:
                    tile, share_to_win = refine_tile(
                        source, tile, x, bound, threshold, best, temperature, ROW_TILES, CHUNK
                    )
            refined = True
        weights = tl.where(x > threshold, weight(x, best, temperature), 0.0)
        token, done = winner_of(weights, tile * TILE + tl.arange(0, TILE), key, 1), True
        if CUTS:  # noqa: SIM102
            if p < 1:
                needed = needed_logit(x, weights, token - tile * TILE, share_to_win)
                done, threshold, high, target = check_nucleus(
                    source, needed, threshold, high, target, best, temperature, p, ROW_TILES, CHUNK
                )
    return token


@kernel("logits", "stride", "vocab", "summaries", "scratch", "capacity", "counts", "counts_stride")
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
    scratch: tensor,
    capacity: tensor,
    top_k: tensor,
    top_k_step: tensor,
    top_p: tensor,
    min_p: tensor,
    top_p_over: tensor,
    cuts: tensor,
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    stream: tensor,
    forced: tensor,
    forced_step: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    counts_stride: tensor,
    wanted: tensor,
    tokens: tensor,
    lows: tensor,
    highs: tensor,
    only_tokens: tensor,
    CUTS: constexpr,
    EDITS: constexpr,
    CAPPED: constexpr,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> None:
    row = tl.program_id(0)
    slot, token, is_own = read_below(slots, slot_step, row, num_slots), -1, True
    threshold, only = tl.full((), BANNED, tl.float32), tl.full((), UNCUT, tl.int32)
    exact = ((wanted & INTERVALS) != 0) & CUTS
    if CUTS:  # noqa: SIM102  One condition is known at compile time.
        if (wanted & SHARES_ROWS) != 0:
            is_own = tl.load(only_tokens + row) == UNCUT
            tl.debug_barrier()  # Every thread has read the mark before one of them overwrites it.
    if (slot >= 0) & is_own:
        if EDITS:  # noqa: SIM108  The two tuples differ in length.
            edits = row_edits(records, record_stride, mask, seen, counts, counts_stride, row, slot)
        else:
            edits = ()
        cap = (recorded_cap(row_of(records, record_stride, row)),) if CAPPED else ()
        source = _source(logits, stride, vocab, edits, cap, summaries, scratch, capacity, row)
        row_temperature, greedy = read_temperature(temperature, slot, scaled)
        draws, is_wanted, key_low, key_high, position = ((wanted & TOKENS) != 0) | (not CUTS), True, 0, 0, 0
        if draws:
            key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
        key, k, p, row_min_p = Key(key_low, key_high, position, stream), 0, 1.0, 0.0
        if CUTS:
            k, p, row_min_p, _over = read_cuts(slot, vocab, top_k, top_k_step, top_p, min_p, top_p_over, cuts)
            is_wanted = ((wanted & ONLY_CUT_ROWS) == 0) | ((greedy == 0) & ((k > 0) | (p < 1) | (row_min_p > 0)))
        forced_token = read_forced(forced, forced_step, row, vocab)

        if is_wanted:
            # Without top-k, a draw does not need top-p's threshold.
            searches = (k > 0) | exact
            best, threshold, only, shortlisted = _cut_row(
                source, row_temperature, greedy, k, tl.where(searches, p, 1.0), row_min_p, CUTS, ROW_TILES, CHUNK
            )
            only = tl.where(forced_token >= 0, forced_token, only)
            token = only
            if draws & (token < 0) & (best > BANNED):
                if shortlisted > 0:
                    ids = shortlist_ids(source)
                    token = draw_from_shortlist(source.buffer, ids, shortlisted, threshold, best, row_temperature, key)
                else:
                    later_p = tl.where(searches, 1.0, p)
                    token = _draw_from_tiles(
                        source, threshold, best, row_temperature, later_p, key, CUTS, ROW_TILES, CHUNK
                    )
    if is_own:
        tl.store(tokens + row, tl.cast(token, tl.int64))
        if exact:
            tl.store(lows + row, threshold)
            tl.store(highs + row, LARGEST)
            tl.store(only_tokens + row, only)
