"""The second step on a GPU: one launch that cuts and draws, reopening only the tiles that matter."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..kernels.common.launch import Kernel, Plan, aligned, kernel, tile_count
from ..kernels.common.noise import read_key
from ..kernels.common.scalars import BANNED, TILE, read_below, read_temperature, row_of, weight
from ..kernels.sample.cutoff import UNCUT, Cuts, cut_row, read_cuts
from ..kernels.sample.edits import Edits
from ..kernels.sample.picks import Draws, pick_in_tile, read_forced
from ..kernels.sample.summary import Rows, summarize, summary_of, tiles_in
from .candidates import exact_cutoff
from .nucleus import check_nucleus, needed_logit
from .source import open_edited
from .tile_selection import argmax_tile, refine_tile


def draw(plan: Plan, rows: Rows, edits: Edits | None, cuts: Cuts | None, draws: Draws) -> tuple[Tensor, Tensor]:
    """As `direct.draw`."""
    summary = summarize(plan, rows, edits)
    tokens = plan.empty(torch.int64, rows.size)
    scratch, capacity = _scratch(plan, rows, cuts is not None)
    groups = cuts or Cuts.of(rows), draws, edits or Edits.none(summary, scratch)
    # Three variants, not four: edits without cuts are rare.
    variant = {"CUTS": (cuts or edits) is not None, "EDITS": edits is not None}
    _launch(plan, _draw, rows, *groups, summaries=summary, scratch=scratch, capacity=capacity, tokens=tokens, **variant)
    return tokens, summary


def cut(plan: Plan, rows: Rows, cuts: Cuts, every_row: bool) -> tuple[Tensor, Tensor]:
    """As `direct.cut`."""
    thresholds, only = plan.empty(torch.float32, rows.size), plan.empty(torch.int32, rows.size)
    scratch, capacity = _scratch(plan, rows, True)
    _launch(
        plan,
        _cut,
        rows,
        cuts,
        summaries=summarize(plan, rows),
        scratch=scratch,
        capacity=capacity,
        every_row=int(every_row),
        thresholds=thresholds,
        only_tokens=only,
    )
    return thresholds, only


def _launch(plan: Plan, variants: Kernel, rows: Rows, *groups: Any, **named: Any) -> None:
    # Larger blocks spill registers: float32 takes twice as many, and without vector loads each logit has an address.
    tiles, chunk = plan.row_tiles * 2 // rows.logits.element_size(), plan.summary_chunk
    if not aligned(
        rows.logits,
        rows.stride,
        rows.vocab,
        *(part for edits in groups if isinstance(edits, Edits) for part in (edits.counts, edits.counts_stride)),
    ):
        tiles, chunk = plan.row_tiles // 4, chunk // 4
    plan.launch_rows(variants, rows.size, rows, *groups, ROW_TILES=tiles, CHUNK=chunk, **named)


def _scratch(plan: Plan, rows: Rows, needed: bool) -> tuple[Tensor, int]:
    """Per row, a list of tiles and a buffer for candidates and then the tiles' scores; and that buffer's capacity."""
    capacity = rows.vocab // 16
    return plan.empty(torch.int32, rows.size * (tile_count(rows.vocab) + capacity) if needed else 1), capacity


@triton.jit
def _scratch_of(scratch: tensor, capacity: tensor, vocab: tensor, row: tensor) -> tl.tuple:
    tile_list = row_of(scratch, tiles_in(vocab) + capacity, row)
    return tile_list, (tile_list + tiles_in(vocab)).to(tl.pointer_type(tl.float32)), capacity


@triton.jit
def _no_cutoff(
    source: tl.tuple,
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
) -> tensor:
    return threshold


@kernel("logits", "stride", "vocab")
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
    GROUP: constexpr,
) -> None:
    row = tl.program_id(0)
    slot = read_below(slots, slot_step, row, num_slots)
    threshold, only = tl.full((), BANNED, tl.float32), tl.full((), UNCUT, tl.int32)
    if slot >= 0:
        row_temperature, greedy = read_temperature(temperature, slot, scaled)
        k, p, row_min_p = read_cuts(slot, vocab, top_k, top_k_step, top_p, has_top_p, min_p, has_min_p)
        if (every_row != 0) | ((greedy == 0) & ((k > 0) | (p < 1) | (row_min_p > 0))):
            source = (row_of(logits, stride, row), (), _scratch_of(scratch, capacity, vocab, row))
            summary = summary_of(summaries, vocab, row)
            _, threshold, only = cut_row(
                open_edited,
                exact_cutoff,
                source,
                vocab,
                summary,
                row_temperature,
                greedy,
                k,
                p,
                row_min_p,
                ROW_TILES,
                CHUNK,
                GROUP,
            )
    tl.store(thresholds + row, threshold)
    tl.store(only_tokens + row, only)


@kernel("logits", "stride", "vocab", "counts", "counts_stride")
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
    mask: tensor,
    mask_stride: tensor,
    mask_words: tensor,
    mask_flagged: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    seen: tensor,
    seen_stride: tensor,
    counts: tensor,
    counts_stride: tensor,
    penalties: tensor,
    earlier: tensor,
    max_drafts: tensor,
    bias_ids: tensor,
    bias_ids_stride: tensor,
    bias_values: tensor,
    bias_values_stride: tensor,
    num_bias: tensor,
    bias_capacity: tensor,
    tokens: tensor,
    CUTS: constexpr,
    EDITS: constexpr,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
    GROUP: constexpr,
    UNSIGNED: constexpr,
) -> None:
    row = tl.program_id(0)
    slot, token = read_below(slots, slot_step, row, num_slots), -1
    if slot >= 0:
        if EDITS:
            edits = (
                row, slot, mask, mask_stride, mask_words, mask_flagged,
                repetition, frequency, presence, seen, seen_stride, counts, counts_stride, penalties,
                earlier, max_drafts,
                bias_ids, bias_ids_stride, bias_values, bias_values_stride, num_bias, bias_capacity,
            )  # fmt: skip
        else:
            edits = ()  # type: ignore[assignment]
        source = (row_of(logits, stride, row), edits, _scratch_of(scratch, capacity, vocab, row))
        summary = summary_of(summaries, vocab, row)
        row_temperature, greedy = read_temperature(temperature, slot, scaled)
        key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
        k, p, row_min_p = read_cuts(slot, vocab, top_k, top_k_step, top_p, has_top_p, min_p, has_min_p)
        forced_token = read_forced(forced, forced_step, row, vocab)

        nucleus = (p < 1) & (k == 0)
        best, threshold, token = cut_row(
            open_edited, exact_cutoff if CUTS else _no_cutoff, source, vocab, summary,
            row_temperature, greedy, k, tl.where(nucleus, 1.0, p), row_min_p, ROW_TILES, CHUNK, GROUP,
        )  # fmt: skip
        token = tl.where(forced_token >= 0, forced_token, token)
        done, high, target = (token >= 0) | (best == BANNED), best, -1.0
        # Most rows go round once, so hoisting the rare routes' addresses out of the loop only costs registers.
        while tl.condition(done == 0, disable_licm=True):
            has_cuts = ((threshold > BANNED) | nucleus) & (vocab > TILE) & CUTS
            tile, bound = argmax_tile(
                source,
                vocab,
                summary,
                threshold,
                best,
                row_temperature,
                key_low,
                key_high,
                position,
                stream,
                has_cuts,
                CHUNK,
                UNSIGNED,
            )
            x, mass_to_win = open_edited(source, vocab, tile), 0.0
            if CUTS:  # noqa: SIM102  One condition is known at compile time.
                if has_cuts:
                    tile, x, mass_to_win = refine_tile(
                        source, vocab, tile, x, bound, threshold, best, row_temperature, ROW_TILES, CHUNK
                    )
            weights = tl.where(x > threshold, weight(x, best, row_temperature), 0.0)
            token = pick_in_tile(weights, tile, key_low, key_high, position, stream, UNSIGNED)
            done = nucleus == 0
            if CUTS:  # noqa: SIM102
                if nucleus:
                    needed = needed_logit(x, weights, token - tile * TILE, mass_to_win)
                    done, threshold, high, target = check_nucleus(
                        source,
                        vocab,
                        summary,
                        needed,
                        threshold,
                        high,
                        target,
                        best,
                        row_temperature,
                        p,
                        ROW_TILES,
                        CHUNK,
                        GROUP,
                    )
    tl.store(tokens + row, tl.cast(token, tl.int64))
