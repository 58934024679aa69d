"""The second step for any vendor: no scans, no gathers, and no kernel reads what it wrote.

It reads logits straight from memory, so a row that has edits passes through a float32 copy.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops.tensors import MAX_ROWS

from ..common.blocks import load_logits, open_tile
from ..common.launch import Runtime, kernel
from ..common.noise import read_key
from ..common.scalars import BANNED, TILE, read_below, read_temperature, row_of, weight
from .cutoff import BY_THRESHOLD, UNCUT, Cuts, min_p_threshold, read_cuts, search
from .edits import Edits
from .picks import Draws, pick_in_tile, pick_tile, read_forced
from .summary import Rows, best_tile, summarize, summarize_edited, summary_of, tiles_in


class _Part(NamedTuple):
    """The rows that one launch takes, as kernel arguments: those whose flag has this value, or all if it is -1."""

    flags: Tensor
    wanted: int


def draw(runtime: Runtime, rows: Rows, edits: Edits | None, cuts: Cuts | None, draws: Draws) -> tuple[Tensor, Tensor]:
    """Each row's token, and the summary it was drawn from."""
    if edits is None:
        summary, parts = summarize(runtime, rows), [(rows, _Part(rows.slots, -1))]
    else:
        summary, copy, copied = summarize_edited(runtime, rows, edits)
        parts = [(rows, _Part(copied, 0)), (rows._replace(logits=copy, stride=rows.vocab), _Part(copied, 1))]
    tokens = runtime.empty(torch.int64, rows.size)
    for source, part in parts:
        thresholds, only = _cut_summarized(runtime, source, part, summary, cuts or Cuts.of(rows), every_row=True)
        found = {"summaries": summary, "thresholds": thresholds, "only_tokens": only}
        runtime.launch_rows(_draw, rows.size, source, part, draws, found, tokens=tokens)
    return tokens, summary


def cut(runtime: Runtime, rows: Rows, cuts: Cuts, every_row: bool) -> tuple[Tensor, Tensor]:
    """Each row's threshold, and its only token, BY_THRESHOLD or UNCUT. `every_row` includes greedy and uncut rows."""
    return _cut_summarized(runtime, rows, _Part(rows.slots, -1), summarize(runtime, rows), cuts, every_row)


def _cut_summarized(
    runtime: Runtime, rows: Rows, part: _Part, summary: Tensor, cuts: Cuts, every_row: bool
) -> tuple[Tensor, Tensor]:
    thresholds, only = runtime.empty(torch.float32, rows.size), runtime.empty(torch.int32, rows.size)
    given = {"summaries": summary, "every_row": int(every_row), "thresholds": thresholds, "only_tokens": only}
    runtime.launch_rows(
        _cut, rows.size, rows, part, cuts, given, GROUP=runtime.search_group, LOOPS=runtime.max_programs < MAX_ROWS
    )
    return thresholds, only


@triton.jit
def _in_part(flags: tensor, wanted: tensor, row: tensor) -> tensor:
    return (wanted < 0) | (tl.load(flags + row) == wanted)


@triton.jit
def _load_if_above(
    row: tensor,
    vocab: tensor,
    summary: tensor,
    block: tensor,
    threshold: tensor,
    ROW_TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tuple[tensor, tensor]:
    tile = tl.arange(0, ROW_TILES) + block * ROW_TILES
    relevant = tl.max(tl.load(summary + tile, mask=tile < tiles_in(vocab), other=BANNED)) > threshold
    return load_logits(row, tl.where(relevant, vocab, 0), block * (ROW_TILES * TILE), ROW_TILES, GROUP, SIMT), relevant


@triton.jit
def _load_always(
    row: tensor,
    size: tensor,
    summary: tensor,
    block: tensor,
    threshold: tensor,
    ROW_TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tuple[tensor, tensor]:
    return load_logits(row, size, block * (ROW_TILES * TILE), ROW_TILES, GROUP, SIMT), size > 0


@triton.jit
def _cutoff(
    row: tensor,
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
    SIMT: constexpr,
) -> tensor:
    tiles = tiles_in(vocab)
    if (k > 0) & (k <= tiles):
        # The k-th largest tile maximum is at most the k-th largest logit, if k tiles are above the threshold.
        above = 0
        for first in range(0, tiles, CHUNK):
            tile = first + tl.arange(0, CHUNK)
            above += tl.sum((tl.load(summary + tile, mask=tile < tiles, other=BANNED) > threshold).to(tl.int32))
        if above >= k:
            chunks = tl.cdiv(tiles, CHUNK)
            threshold = search(
                _load_always,
                summary,
                tiles,
                summary,
                chunks,
                threshold,
                best,
                temperature,
                k,
                1.0,
                CHUNK // TILE,
                GROUP,
                SIMT,
            )
    blocks = tl.cdiv(tiles, ROW_TILES)
    return search(
        _load_if_above, row, vocab, summary, blocks, threshold, best, temperature, k, p, ROW_TILES, GROUP, SIMT
    )


@triton.jit
def _cut_row(
    row: tensor,
    vocab: tensor,
    summary: tensor,
    temperature: tensor,
    greedy: tensor,
    k: tensor,
    p: tensor,
    min_p: tensor,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tuple[tensor, tensor]:
    """The row's threshold, and the only token that it keeps or else BY_THRESHOLD."""
    best, tile = best_tile(summary, tiles_in(vocab), CHUNK)
    threshold, only = tl.full((), BANNED, tl.float32), tl.full((), BY_THRESHOLD, tl.int32)
    if best > BANNED:
        if greedy | (k == 1):
            only = tile * TILE + tl.min(tl.where(open_tile(row, vocab, tile) == best, tl.arange(0, TILE), TILE - 1))
        else:
            if min_p > 0:
                threshold = min_p_threshold(best, temperature, min_p)
            if (k > 0) | (p < 1):
                threshold = _cutoff(
                    row, vocab, summary, threshold, best, temperature, k, p, ROW_TILES, CHUNK, GROUP, SIMT
                )
    return threshold, only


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
    flags: tensor,
    wanted: tensor,
    summaries: tensor,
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
    GROUP: constexpr,
    LOOPS: constexpr,
    SIMT: constexpr,
) -> None:
    end, step = jobs, tl.num_programs(0)
    if not LOOPS:  # The loop then folds away. What would be hoisted out of it spills on DG2.
        end, step = tl.program_id(0) + 1, tl.full((), 1, tl.int32)
    for row in range(tl.program_id(0), end, step):
        slot = read_below(slots, slot_step, row, num_slots)
        threshold, only = tl.full((), BANNED, tl.float32), tl.full((), UNCUT, tl.int32)
        if (slot >= 0) & _in_part(flags, wanted, row):
            row_temperature, greedy = read_temperature(temperature, slot, scaled)
            k, p, row_min_p = read_cuts(slot, vocab, top_k, top_k_step, top_p, has_top_p, min_p, has_min_p)
            if (every_row != 0) | ((greedy == 0) & ((k > 0) | (p < 1) | (row_min_p > 0))):
                source, summary = row_of(logits, stride, row), summary_of(summaries, vocab, row)
                threshold, only = _cut_row(
                    source, vocab, summary, row_temperature, greedy, k, p, row_min_p, ROW_TILES, CHUNK, GROUP, SIMT
                )
        tl.store(thresholds + row, threshold)
        tl.store(only_tokens + row, only)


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
    flags: tensor,
    wanted: tensor,
    summaries: tensor,
    thresholds: tensor,
    only_tokens: tensor,
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    stream: tensor,
    forced: tensor,
    forced_step: tensor,
    tokens: tensor,
    CHUNK: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot, token = read_below(slots, slot_step, row, num_slots), -1
        in_part = _in_part(flags, wanted, row)
        if (slot >= 0) & in_part:
            token = read_forced(forced, forced_step, row, vocab)
            token = tl.where(token >= 0, token, tl.load(only_tokens + row))
            summary = summary_of(summaries, vocab, row)
            best, _ = best_tile(summary, tiles_in(vocab), CHUNK)
            if (token < 0) & (best > BANNED):
                row_temperature, _greedy = read_temperature(temperature, slot, scaled)
                low, high, position = read_key(seeds, slot, positions, position_step, row)
                source, threshold = row_of(logits, stride, row), tl.load(thresholds + row)
                tile, x = pick_tile(
                    source,
                    vocab,
                    summary,
                    threshold,
                    best,
                    row_temperature,
                    low,
                    high,
                    position,
                    stream,
                    CHUNK,
                    UNSIGNED,
                    JOIN,
                )
                weights = tl.where(x > threshold, weight(x, best, row_temperature), 0.0)
                token = pick_in_tile(weights, tile, low, high, position, stream, UNSIGNED, JOIN)
        if in_part:
            tl.store(tokens + row, tl.cast(token, tl.int64))
