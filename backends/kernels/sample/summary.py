"""The one pass over the logits: each tile's maximum, and its sum of exponentials relative to that maximum.

A row's summary is its tiles' maxima followed by their sums. Empty tiles round their number up to a multiple of 4, so
that a summary can be read with vector loads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..common.blocks import by_tile, groups_from, job_block, load_block, needs_job_loop, own_jobs
from ..common.launch import Index, Matrix, Runtime, index, kernel, matrix, tile_count
from ..common.scalars import (
    BANNED,
    LARGEST,
    MAX_INT,
    TILE,
    clean,
    larger,
    read_below,
    read_temperature,
    row_of,
    weight,
)
from .cut_rules import RuleSums, RuleTables, read_cut_temperature, read_top_n_sigma, store_deviations
from .edits import EditTables, cap_and_record, edit_and_record
from .moments import PLANES, Modes, read_mode, store_moments, store_moments_by_mode


class SlotRows(NamedTuple):
    """Logits with their slots, as kernel arguments."""

    logits: Matrix
    slots: Index
    num_slots: int

    @classmethod
    def of(cls, logits: Tensor, slots: Tensor, table: Tensor) -> "SlotRows":
        """`table` is any that has an entry for each slot."""
        return cls(matrix(logits), index(slots), table.shape[0])


class Rows(NamedTuple):
    """Logits with their slots and temperatures: the first arguments of the kernels that summarize, cut and draw."""

    logits: Tensor
    stride: int
    vocab: int
    slots: Tensor
    slot_step: int
    num_slots: int
    temperature: Tensor
    scaled: int

    @classmethod
    def of(cls, logits: Tensor, slots: Tensor, temperature: Tensor, scaled: bool = False) -> "Rows":
        return cls(*matrix(logits), *index(slots), temperature.shape[0], temperature, int(scaled))

    @property
    def size(self) -> int:
        return self.logits.shape[0]


def summarize(
    runtime: Runtime,
    rows: Rows,
    tables: EditTables | None = None,
    moments: Tensor | None = None,
    rules: RuleTables | None = None,
    modes: Modes | None = None,
) -> Tensor:
    """The summary of the edited logits. The same pass fills in every row's `moments`, and the sums that `rules` need.

    Padding rows are not written, nor the sums of greedy rows.
    """
    rules = rules or RuleTables.of(rows.temperature)
    summary = runtime.empty(torch.float32, rules.summaries * rows.size, 2, summary_length(rows.vocab))
    if tables is None and moments is None and rules.summaries == 1:
        runtime.launch_blocks(_summarize, rows.size, rows.vocab, rows, summaries=summary, MIN_MAX=runtime.min_max)
        return summary
    runtime.launch_blocks(
        _summarize_edited,
        rows.size,
        rows.vocab,
        rows,
        tables or EditTables.none(summary, summary.view(torch.int32)),
        RuleSums.of(rules, rows.size),
        modes or Modes.none(rows.slots),
        summaries=summary,
        moments=summary if moments is None else moments,
        MOMENTS=moments is not None and modes is None,
        MODES=modes is not None,
        RULES=rules.summaries > 1,
        MIN_MAX=runtime.min_max,
        LOOPS=needs_job_loop(runtime, rows.size * -(-tile_count(rows.vocab) // runtime.block_tiles)),
    )
    return summary


def summary_length(vocab: int) -> int:
    """What `tiles_in` gives in a kernel."""
    return -(-tile_count(vocab) // 4) * 4


@triton.jit
def tiles_in(vocab: tensor) -> tensor:
    return (vocab + (4 * TILE - 1)) // (4 * TILE) * 4


@triton.jit
def summary_of(summaries: tensor, vocab: tensor, row: tensor) -> tensor:
    return row_of(summaries, 2 * tiles_in(vocab), row)


@triton.jit
def store_summary(
    summary: tensor,
    vocab: tensor,
    first: tensor,
    x: tensor,
    temperature: tensor,
    greedy: tensor,
    MIN_MAX: constexpr = True,
) -> None:
    x, tiles = by_tile(x), tiles_in(vocab)
    tile = first // TILE + tl.arange(0, x.shape[0])
    top = tl.max(x, axis=1)
    tl.store(summary + tile, top, mask=tile < tiles)
    if greedy == 0:
        finite_top = tl.maximum(top, -LARGEST) if MIN_MAX else tl.where(top > BANNED, top, -LARGEST)
        total = tl.sum(weight(x, finite_top[:, None], temperature), axis=1)
        tl.store(summary + tiles + tile, total, mask=tile < tiles)


@triton.jit
def store_rule_sums(
    summaries: tensor,
    vocab: tensor,
    row: tensor,
    slot: tensor,
    first: tensor,
    x: tensor,
    temperature: tensor,
    greedy: tensor,
    top_n_sigma: tensor,
    cut_temperature: tensor,
    rules: tensor,
    num_rows: tensor,
    MIN_MAX: constexpr = True,
) -> None:
    """Store a block's part of the further summaries that its row needs. `cut_rules.py` describes them."""
    cut_t, is_uncut, has_cut_summary = read_cut_temperature(cut_temperature, rules, slot, temperature, greedy)
    if has_cut_summary:
        store_summary(summary_of(summaries, vocab, num_rows + row), vocab, first, x, cut_t, is_uncut, MIN_MAX)
    if (read_top_n_sigma(top_n_sigma, rules, slot) > 0) & (is_uncut == 0):
        means = summary_of(summaries, vocab, 2 * num_rows + row)
        store_deviations(means, summary_of(summaries, vocab, 3 * num_rows + row), tiles_in(vocab), first, x)


@triton.jit
def best_of(maxima: tensor, size: tensor, CHUNK: constexpr) -> tensor:
    best = tl.full((), BANNED, tl.float32)
    for first in range(0, size, CHUNK):
        at = first + tl.arange(0, CHUNK)
        best = larger(best, tl.max(tl.load(maxima + at, mask=at < size, other=BANNED)))
    return best


@triton.jit
def load_summary(
    summary: tensor, tiles: tensor, tile: tensor, best: tensor, temperature: tensor
) -> tuple[tensor, tensor]:
    """The maxima of some tiles, and their masses relative to the row's best token."""
    top = tl.load(summary + tile, mask=tile < tiles, other=BANNED)
    return top, tl.load(summary + tiles + tile, mask=tile < tiles, other=0.0) * weight(top, best, temperature)


@triton.jit
def best_tile(summary: tensor, tiles: tensor, CHUNK: constexpr) -> tuple[tensor, tensor]:
    """The row's best value and the first tile that holds it."""
    best, where = tl.full((), BANNED, tl.float32), 0
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        top = tl.load(summary + tile, mask=tile < tiles, other=BANNED)
        highest = tl.max(top)
        where = tl.where(highest > best, tl.min(tl.where(top == highest, tile, MAX_INT)), where)
        best = tl.maximum(best, highest)
    return best, where


@triton.jit
def mass_of_tiles(
    summary: tensor, tiles: tensor, threshold: tensor, best: tensor, temperature: tensor, CHUNK: constexpr
) -> tensor:
    """The whole mass of the tiles that reach above the threshold."""
    total = 0.0
    for first in range(0, tiles, CHUNK):
        top, mass = load_summary(summary, tiles, first + tl.arange(0, CHUNK), best, temperature)
        total += tl.sum(tl.where(top > threshold, mass, 0.0))
    return total


@kernel("logits", "stride", "vocab")
def _summarize(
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
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    MIN_MAX: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, first = job_block(job, vocab, TILES)
        # The logits are on their way while the slot and its temperature are looked up.
        x = load_block(
            row_of(logits, stride, row), vocab, first, groups_from(first, TILES, GROUP), True, BANNED, GROUP, SIMT
        )
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            row_temperature, greedy = read_temperature(temperature, slot, scaled, MIN_MAX)
            summary = summary_of(summaries, vocab, row)
            store_summary(summary, vocab, first, clean(x, MIN_MAX), row_temperature, greedy, MIN_MAX)


@kernel("logits", "stride", "vocab", "counts", "counts_stride")
def _summarize_edited(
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
    moments: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    mask_stride: tensor,
    mask_words: tensor,
    merged: tensor,
    patching: tensor,
    penalizing: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    seen: tensor,
    seen_stride: tensor,
    counts: tensor,
    counts_stride: tensor,
    earlier: tensor,
    max_drafts: tensor,
    soft_cap: tensor,
    top_n_sigma: tensor,
    cut_temperature: tensor,
    rules: tensor,
    num_rows: tensor,
    modes: tensor,
    has_cuts: tensor,
    MOMENTS: constexpr,
    MODES: constexpr,
    RULES: constexpr,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    DIV_RN: constexpr,
    MIN_MAX: constexpr,
    LOOPS: constexpr,
) -> None:
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        row, first = job_block(job, vocab, TILES)
        group = groups_from(first, TILES, GROUP)
        loaded = load_block(row_of(logits, stride, row), vocab, first, group, True, BANNED, GROUP, SIMT)
        slot = read_below(slots, slot_step, row, num_slots)
        if CAPPED:
            loaded = cap_and_record(loaded, first, slot, soft_cap, row_of(records, record_stride, row), SIMT)
        if slot >= 0:
            row_temperature, greedy = read_temperature(temperature, slot, scaled, MIN_MAX)
            x = edit_and_record(
                loaded, vocab, first, group, row, slot, records, record_stride, mask, mask_stride, mask_words, merged,
                patching, penalizing, repetition, frequency, presence, seen, seen_stride, counts, counts_stride,
                earlier, max_drafts, GROUP, SIMT, DIV_RN,
            )  # fmt: skip
            x = clean(x, MIN_MAX)
            store_summary(summary_of(summaries, vocab, row), vocab, first, x, row_temperature, greedy, MIN_MAX)
            if RULES:
                store_rule_sums(
                    summaries, vocab, row, slot, first, x, row_temperature, greedy,
                    top_n_sigma, cut_temperature, rules, num_rows, MIN_MAX,
                )  # fmt: skip
            if MODES:
                store_moments_by_mode(
                    row_of(moments, PLANES * tiles_in(vocab), row), tiles_in(vocab), first, clean(loaded, MIN_MAX), x,
                    read_mode(modes, slot), row_temperature, greedy, has_cuts,
                )  # fmt: skip
        if MOMENTS:  # Taking them before the edits would spill registers on DG2.
            tiles = tiles_in(vocab)
            store_moments(row_of(moments, PLANES * tiles, row), tiles, first, clean(loaded, MIN_MAX), None)
