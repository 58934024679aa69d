"""The second phase of `sample` on a GPU: one launch that cuts and draws, reopening only the tiles that matter."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..kernels.common.launch import Runtime, kernel
from ..kernels.common.noise import read_key
from ..kernels.common.scalars import BANNED, MAX_INT, TILE, read_below, read_temperature, row_of, weight
from ..kernels.sample.cutoff import BY_THRESHOLD, UNCUT, Cuts, min_p_threshold, read_cuts
from ..kernels.sample.edits import Edits, row_edits
from ..kernels.sample.picks import Draws, needed_logit, read_forced
from ..kernels.sample.summary import Rows, summary_length, summary_of, tiles_in
from .candidates import exact_cutoff, shortlist_ids
from .gumbel_argmax import Key, winner_of
from .lists import MAX_LIST, SHORTLIST
from .nucleus import check_nucleus
from .shortlist import draw_from_shortlist
from .source import Source, block_shape, open_edited
from .summary import best_of, summarize
from .tile_selection import argmax_tile, refine_tile

# A row's buffer has V / share entries. The draw's share keeps all its scratch memory under half a byte per logit.
_DRAW_SHARE, _CUT_SHARE = 40, 16


def draw(runtime: Runtime, rows: Rows, edits: Edits | None, cuts: Cuts | None, draws: Draws) -> tuple[Tensor, Tensor]:
    """As `direct.draw`, for the single ops. `sample` calls `summarize` and `draw_summarized` itself."""
    summary = summarize(runtime, rows)
    return draw_summarized(runtime, rows, summary, edits, cuts, draws), summary


def draw_summarized(
    runtime: Runtime, rows: Rows, summary: Tensor, edits: Edits | None, cuts: Cuts | None, draws: Draws
) -> Tensor:
    """Launch `_draw`, which cuts and draws each row from its summary."""
    tokens = runtime.empty(torch.int64, rows.size)
    # Edits without cuts are rare, so they use the variant with cuts. That leaves one variant fewer to compile.
    variant = {"CUTS": (cuts or edits) is not None, "EDITS": edits is not None}
    scratch = _scratch(runtime, rows, _DRAW_SHARE if variant["CUTS"] else 0)
    edits = edits or Edits.none(scratch["scratch"])
    shape = block_shape(runtime, rows.logits, edits.counts, edits.counts_stride)
    groups = rows, scratch, cuts or Cuts.of(rows), draws, edits
    runtime.launch_rows(_draw, rows.size, *groups, summaries=summary, tokens=tokens, **variant, **shape)
    return tokens


def cut(runtime: Runtime, rows: Rows, cuts: Cuts, every_row: bool) -> tuple[Tensor, Tensor]:
    """As `direct.cut`."""
    thresholds, only = runtime.empty(torch.float32, rows.size), runtime.empty(torch.int32, rows.size)
    given = {"summaries": summarize(runtime, rows), "every_row": int(every_row)}
    results = {"thresholds": thresholds, "only_tokens": only}
    scratch, shape = _scratch(runtime, rows, _CUT_SHARE), block_shape(runtime, rows.logits)
    if shape["CHUNK"] == runtime.summary_chunk and rows.logits.element_size() == 4:
        shape["CHUNK"] //= 2  # With whole chunks of aligned float32, the assembler chooses to spill a register.
    runtime.launch_rows(_cut, rows.size, rows, cuts, given, scratch, results, **shape)
    return thresholds, only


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
    summaries: tensor,
    scratch: tensor,
    capacity: tensor,
    row: tensor,
) -> Source:
    tile_list = row_of(scratch, tiles_in(vocab) + capacity, row)
    buffer = (tile_list + tiles_in(vocab)).to(tl.pointer_type(tl.float32))
    return Source(
        row_of(logits, stride, row), vocab, edits, summary_of(summaries, vocab, row), tile_list, buffer, capacity
    )


@triton.jit
def _first_best(source: Source, best: tensor, CHUNK: constexpr) -> tensor:
    tiles, tile = tiles_in(source.vocab), MAX_INT
    for first in range(0, tiles, CHUNK):
        at = first + tl.arange(0, CHUNK)
        top = tl.load(source.summary + at, mask=at < tiles, other=BANNED)
        tile = tl.minimum(tile, tl.min(tl.where(top == best, at, MAX_INT)))
    return tile * TILE + tl.min(tl.where(open_edited(source, tile) == best, tl.arange(0, TILE), TILE - 1))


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


@kernel("logits", "stride", "vocab", "summaries", "scratch", "capacity")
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
    scratch: tensor,
    capacity: tensor,
    top_k: tensor,
    top_k_step: tensor,
    top_p: tensor,
    has_top_p: tensor,
    min_p: tensor,
    has_min_p: tensor,
    every_row: tensor,
    thresholds: tensor,
    only_tokens: tensor,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> None:
    row = tl.program_id(0)
    slot = read_below(slots, slot_step, row, num_slots)
    threshold, only = tl.full((), BANNED, tl.float32), tl.full((), UNCUT, tl.int32)
    if slot >= 0:
        row_temperature, greedy = read_temperature(temperature, slot, scaled)
        k, p, row_min_p = read_cuts(slot, vocab, top_k, top_k_step, top_p, has_top_p, min_p, has_min_p)
        if (every_row != 0) | ((greedy == 0) & ((k > 0) | (p < 1) | (row_min_p > 0))):
            source = _source(logits, stride, vocab, (), summaries, scratch, capacity, row)
            _best, threshold, only, _shortlisted = _cut_row(
                source, row_temperature, greedy, k, p, row_min_p, True, ROW_TILES, CHUNK
            )
    tl.store(thresholds + row, threshold)
    tl.store(only_tokens + row, only)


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
    has_top_p: tensor,
    min_p: tensor,
    has_min_p: tensor,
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
    tokens: tensor,
    CUTS: constexpr,
    EDITS: constexpr,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
) -> None:
    row = tl.program_id(0)
    slot, token = read_below(slots, slot_step, row, num_slots), -1
    if slot >= 0:
        if EDITS:  # noqa: SIM108  The two tuples differ in length.
            edits = row_edits(records, record_stride, mask, seen, counts, counts_stride, row, slot)
        else:
            edits = ()  # type: ignore[assignment]
        source = _source(logits, stride, vocab, edits, summaries, scratch, capacity, row)
        row_temperature, greedy = read_temperature(temperature, slot, scaled)
        key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
        key, k, p, row_min_p = Key(key_low, key_high, position, stream), 0, 1.0, 0.0
        if CUTS:
            k, p, row_min_p = read_cuts(slot, vocab, top_k, top_k_step, top_p, has_top_p, min_p, has_min_p)
        forced_token = read_forced(forced, forced_step, row, vocab)

        best, threshold, token, shortlisted = _cut_row(
            source, row_temperature, greedy, k, tl.where(k > 0, p, 1.0), row_min_p, CUTS, ROW_TILES, CHUNK
        )
        token = tl.where(forced_token >= 0, forced_token, token)
        if (token < 0) & (best > BANNED):
            if shortlisted > 0:
                ids = shortlist_ids(source)
                token = draw_from_shortlist(source.buffer, ids, shortlisted, threshold, best, row_temperature, key)
            else:
                token = _draw_from_tiles(
                    source, threshold, best, row_temperature, tl.where(k > 0, 1.0, p), key, CUTS, ROW_TILES, CHUNK
                )
    tl.store(tokens + row, tl.cast(token, tl.int64))
