"""The first pass over the logits on a GPU. It can also summarize the unedited logits, for log-probabilities.

That second summary is called a row's *moments*. It consists of the *planes* of `sample.moments`, which are arrays with
one number for each tile. For a large k, the maximum of every SPAN tokens follows them.
"""

import dataclasses
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..kernels.common import scalars
from ..kernels.common.blocks import load_block, tokens_of
from ..kernels.common.launch import Runtime, aligned, index, kernel, matrix
from ..kernels.common.scalars import BANNED, LARGEST, MAX_VOCAB, TILE, as_float32, read_below, read_temperature, row_of
from ..kernels.ops.logprobs import logit_of
from ..kernels.sample.cut_rules import RuleSums, RuleTables
from ..kernels.sample.edits import EditTables, cap_and_record, edit_and_record
from ..kernels.sample.moments import PLANES, Modes, read_mode, store_moments, store_moments_by_mode
from ..kernels.sample.summary import Rows, store_rule_sums, store_summary, summary_length, summary_of, tiles_in
from ..triton_builds import interpreting

#: A group is the tokens of one vector load, and of one byte of a bitset.
GROUP = constexpr(8)
SIMT = constexpr(True)
# NVIDIA's maximum ignores every NaN. AMD's may keep a signalling one, and Triton 3.6's interpreter keeps them all.
_MAXIMUM_IGNORES_NAN = constexpr(not torch.version.hip and not interpreting())
SPAN = constexpr(32)
_PARTS = constexpr(4)  # A tile is read in this many parts, and one thread holds a group of each part.


class Moments(NamedTuple):
    """Every row's moments, as kernel arguments."""

    moments: Tensor
    planes: int

    @classmethod
    def of(cls, moments: Tensor) -> "Moments":
        return cls(moments, moments.shape[1])


def summarize(
    runtime: Runtime,
    rows: Rows,
    edits: EditTables | None = None,
    moments: Tensor | None = None,
    rules: RuleTables | None = None,
    modes: Modes | None = None,
) -> Tensor:
    """The summary that `sample.summary` describes. It also fills in every row's moments, all but the ranks."""
    rules = rules or RuleTables.of(rows.temperature)
    summary = runtime.empty(torch.float32, rules.summaries * rows.size, 2, summary_length(rows.vocab))
    has_rules = rules.summaries > 1
    if edits is None and moments is None and not has_rules:
        runtime.launch_blocks(_summarize, rows.size, rows.vocab, rows, summaries=summary)
        return summary
    tables, planes = (
        edits or EditTables.none(summary, summary.view(torch.int32)),
        Moments.of(summary if moments is None else moments),
    )
    groups = rows, tables, planes, modes or Modes.none(rows.slots)
    variant = {"EDITS": edits is not None, "RULES": has_rules}
    variant |= {"MOMENTS": moments is not None and modes is None, "MODES": modes is not None}
    is_narrow = rows.logits.element_size() == 2 and not runtime.capped
    if edits is not None and not (is_narrow and aligned(*matrix(rows.logits), edits.counts, edits.counts_stride)):
        runtime = dataclasses.replace(runtime, block_tiles=runtime.block_tiles // 2)  # These take twice the registers.
    runtime.launch_blocks(
        _summarize_all, rows.size, rows.vocab, *groups, RuleSums.of(rules, rows.size), summaries=summary, **variant
    )
    return summary


def summarize_ranked(runtime: Runtime, logits: Tensor, tokens: Tensor, moments: Moments) -> None:
    """Fill in the moments with the ranks of known tokens, and without the plane that entropy needs."""
    runtime.launch_blocks(_summarize_ranked, *logits.shape, moments, logits=matrix(logits), tokens=index(tokens))


@triton.jit
def clean(x: tensor) -> tensor:
    """As `scalars.clean`. On NVIDIA's GPUs it takes two instructions and no predicate."""
    return tl.minimum(tl.maximum(as_float32(x, SIMT), BANNED), LARGEST) if _MAXIMUM_IGNORES_NAN else scalars.clean(x)


@triton.jit
def _own_block(vocab: tensor, TILES: constexpr) -> tuple[tensor, tensor]:
    """As `blocks.job_block`, for this program's job. Numbers that cannot be negative make every address cheaper."""
    job, blocks = tl.program_id(0).to(tl.uint32), tl.cdiv(vocab.to(tl.uint32), TILES * TILE)
    return (job // blocks).to(tl.int32), (job % blocks * (TILES * TILE) % MAX_VOCAB).to(tl.int32)


@triton.jit
def _spread_groups(first: tensor, TILES: constexpr) -> tensor:
    """The groups of a block, ordered so that four threads share a tile. In token order, sixteen would.

    Triton deals the groups out to the threads in turn. This order has the first part of every tile, then the second,
    and so on. A thread can then reduce most of a tile alone, and far fewer values pass between threads.
    """
    width: constexpr = TILE // GROUP // _PARTS
    lane = tl.arange(0, TILES * TILE // GROUP)[:, None]
    part, tile = lane // (TILES * width), lane // width % TILES
    return first // GROUP + (tile * _PARTS + part) * width + lane % width


@triton.jit
def _in_token_order(x: tensor) -> tensor:
    """A block that was loaded by `_spread_groups`, as [tiles, TILE]. Every value stays in its register."""
    tiles: constexpr = x.numel // TILE
    return tl.reshape(tl.permute(tl.reshape(x, (_PARTS, tiles, TILE // _PARTS)), (1, 0, 2)), (tiles, TILE))


@triton.jit
def _store_moments(own: tensor, planes: tensor, vocab: tensor, first: tensor, x: tensor, logit: tensor) -> None:
    """`logit` is the one to rank, or None for the entropy's plane instead."""
    tiles = tiles_in(vocab)
    store_moments(own, tiles, first, x, logit)
    if planes > PLANES:
        span = first // SPAN + tl.arange(0, x.numel // SPAN)
        maxima = tl.max(tl.reshape(x, (x.numel // SPAN, SPAN)), axis=1)
        tl.store(own + PLANES * tiles + span, maxima, mask=span < tiles * (TILE // SPAN))


@kernel("logits", "stride")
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
) -> None:
    """Aligned rows get vector loads whatever the size of the vocabulary, because a partial group is read apart."""
    row, first = _own_block(vocab, TILES)
    source, group, whole_groups = row_of(logits, stride, row), _spread_groups(first, TILES), vocab // GROUP
    # The logits are on their way while the slot and its temperature are looked up.
    x = tl.load(source + tokens_of(group, GROUP), mask=group < whole_groups, other=BANNED)
    slot = read_below(slots, slot_step, row, num_slots)
    # A padding row counts as greedy. If it left early, the assembler would make the logits wait for the slot.
    row_temperature, greedy = 1.0, True
    if slot >= 0:
        row_temperature, greedy = read_temperature(temperature, slot, scaled)
    if (vocab % GROUP != 0) & (vocab - first < TILES * TILE):
        token = whole_groups * GROUP + tl.arange(0, GROUP)[None, :]
        x = tl.where(group == whole_groups, tl.load(source + token, mask=token < vocab, other=BANNED), x)
    store_summary(summary_of(summaries, vocab, row), vocab, first, _in_token_order(clean(x)), row_temperature, greedy)


@kernel("logits", "stride", "vocab")
def _summarize_ranked(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    tokens: tensor,
    token_step: tensor,
    moments: tensor,
    planes: tensor,
    TILES: constexpr,
) -> None:
    row, first = _own_block(vocab, TILES)
    source = row_of(logits, stride, row)
    loaded = load_block(source, vocab, first, _spread_groups(first, TILES), True, BANNED, GROUP, SIMT)
    x, logit = _in_token_order(clean(loaded)), logit_of(source, read_below(tokens, token_step, row, vocab))
    _store_moments(row_of(moments, planes * tiles_in(vocab), row), planes, vocab, first, x, logit)


@kernel("logits", "stride", "vocab", "counts", "counts_stride")
def _summarize_all(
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
    planes: tensor,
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
    EDITS: constexpr,
    MOMENTS: constexpr,
    MODES: constexpr,
    RULES: constexpr,
    TILES: constexpr,
    CAPPED: constexpr,
    DIV_RN: constexpr,
) -> None:
    row, first = _own_block(vocab, TILES)
    group = _spread_groups(first, TILES)
    loaded = load_block(row_of(logits, stride, row), vocab, first, group, True, BANNED, GROUP, SIMT)
    slot = read_below(slots, slot_step, row, num_slots)
    if CAPPED:
        loaded = cap_and_record(loaded, first, slot, soft_cap, row_of(records, record_stride, row), SIMT)
    if MOMENTS:
        # If the moments and the edits shared one conversion to float32, its results would hold 32 more registers.
        unedited = _in_token_order(scalars.clean(loaded) if EDITS else clean(loaded))
        _store_moments(row_of(moments, planes * tiles_in(vocab), row), planes, vocab, first, unedited, None)
    if slot >= 0:
        row_temperature, greedy = read_temperature(temperature, slot, scaled)
        if EDITS:
            x = edit_and_record(
                loaded, vocab, first, group, row, slot, records, record_stride, mask, mask_stride, mask_words, merged,
                patching, penalizing, repetition, frequency, presence, seen, seen_stride, counts, counts_stride,
                earlier, max_drafts, GROUP, SIMT, DIV_RN,
            )  # fmt: skip
        else:
            x = loaded
        x = _in_token_order(clean(x))
        store_summary(summary_of(summaries, vocab, row), vocab, first, x, row_temperature, greedy)
        if MODES:
            raw = _in_token_order(scalars.clean(loaded)) if EDITS else x
            store_moments_by_mode(
                row_of(moments, planes * tiles_in(vocab), row), tiles_in(vocab), first, raw, x,
                read_mode(modes, slot), row_temperature, greedy, has_cuts,
            )  # fmt: skip
        if RULES:
            store_rule_sums(
                summaries, vocab, row, slot, first, x, row_temperature, greedy,
                top_n_sigma, cut_temperature, rules, num_rows,
            )  # fmt: skip
