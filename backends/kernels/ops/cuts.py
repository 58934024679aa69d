"""The ops that apply or report the cuts."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops.tensors import words_for
from portable_sampling.stages.xtc import XTC_STREAM

from ...collect import implements
from ..common.blocks import groups_from, job_block, load_block, load_logits, store_bits, store_block, tokens_of
from ..common.launch import Runtime, kernel, matrix
from ..common.scalars import BANNED, banned_like, clean, row_of
from ..sample.cutoff import UNCUT, is_kept
from ..sample.draw import Cuts
from ..sample.picks import Draws
from ..sample.plans import INTERVALS, ONLY_CUT_ROWS
from ..sample.summary import Rows


@implements
def apply_top_n_sigma(
    runtime: Runtime, logits: Tensor, slots: Tensor, temperature: Tensor, top_n_sigma: Tensor
) -> None:
    _apply(runtime, Rows.of(logits, slots, temperature), top_n_sigma=top_n_sigma)


@implements
def apply_min_p(runtime: Runtime, logits: Tensor, slots: Tensor, temperature: Tensor, min_p: Tensor) -> None:
    _apply(runtime, Rows.of(logits, slots, temperature), min_p=min_p)


@implements
def apply_top_k_top_p(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    top_p_over: Tensor | None = None,
) -> None:
    if top_k is not None or top_p is not None or min_p is not None:
        rows = Rows.of(logits, slots, temperature)
        _apply(runtime, rows, top_k=top_k, top_p=top_p, min_p=min_p, top_p_over=top_p_over)


@implements
def apply_typical_p(runtime: Runtime, logits: Tensor, slots: Tensor, temperature: Tensor, typical_p: Tensor) -> None:
    _apply(runtime, Rows.of(logits, slots, temperature), typical_p=typical_p)


@implements
def apply_xtc(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    xtc_probability: Tensor,
    xtc_threshold: Tensor,
) -> None:
    rows, coins = Rows.of(logits, slots, temperature), Draws.of(seeds, positions, XTC_STREAM)
    _apply(runtime, rows, coins, xtc_probability=xtc_probability, xtc_threshold=xtc_threshold)


@implements
def sampling_mask(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    top_p_over: Tensor | None = None,
) -> Tensor:
    rows = Rows.of(logits, slots, temperature)
    cuts = Cuts.of(rows, top_k=top_k, top_p=top_p, min_p=min_p, top_p_over=top_p_over)
    kept = _intervals(runtime, rows, cuts, None, INTERVALS.value)
    mask = runtime.empty(torch.int32, rows.size, words_for(rows.vocab))
    runtime.launch_blocks(_pack_kept, rows.size, rows.vocab, kept, logits=matrix(logits), mask=mask)
    return mask


def _apply(runtime: Runtime, rows: Rows, coins: Draws | None = None, **tables: Tensor | None) -> None:
    kept = _intervals(runtime, rows, Cuts.of(rows, **tables), coins, INTERVALS.value | ONLY_CUT_ROWS.value)
    runtime.launch_blocks(_ban_dropped, rows.size, rows.vocab, kept, logits=matrix(rows.logits))


def _intervals(runtime: Runtime, rows: Rows, cuts: Cuts, coins: Draws | None, wanted: int) -> dict[str, Tensor]:
    summary = runtime.summarize(runtime, rows, rules=cuts.rules)
    drawn = runtime.cut_and_draw(runtime, rows, summary, None, cuts, coins or Draws.none(rows.slots), wanted)
    return {"lows": drawn.lows, "highs": drawn.highs, "only_tokens": drawn.only_tokens}


@kernel("logits", "stride", "vocab")
def _ban_dropped(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    lows: tensor,
    highs: tensor,
    only_tokens: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, first = job_block(job, vocab, TILES)
        low, high, only = tl.load(lows + row), tl.load(highs + row), tl.load(only_tokens + row)
        if only != UNCUT:
            source, group = row_of(logits, stride, row), groups_from(first, TILES, GROUP)
            x = load_block(source, vocab, first, group, True, BANNED, GROUP, SIMT)
            kept = is_kept(clean(x), tokens_of(group, GROUP), low, high, only)
            store_block(source, vocab, first, group, True, tl.where(kept, x, banned_like(x)), GROUP, SIMT)


@kernel("logits", "stride", "vocab")
def _pack_kept(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    lows: tensor,
    highs: tensor,
    only_tokens: tensor,
    mask: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, first = job_block(job, vocab, TILES)
        x = load_logits(row_of(logits, stride, row), vocab, first, TILES, GROUP, SIMT)
        token = tokens_of(groups_from(first, TILES, GROUP), GROUP)
        kept = is_kept(x, token, tl.load(lows + row), tl.load(highs + row), tl.load(only_tokens + row))
        store_bits(row_of(mask, (vocab + 31) // 32, row), vocab, first, kept)
