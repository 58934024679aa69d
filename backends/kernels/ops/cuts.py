"""The ops that apply or report the cuts."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops.tensors import words_for

from ...collect import implements
from ..common.blocks import groups_from, job_block, load_block, load_logits, store_bits, store_block, tokens_of
from ..common.launch import Runtime, kernel, matrix
from ..common.scalars import BANNED, banned_like, clean, row_of
from ..sample.cutoff import BY_THRESHOLD, UNCUT, Cuts
from ..sample.summary import Rows


@implements
def apply_min_p(runtime: Runtime, logits: Tensor, slots: Tensor, temperature: Tensor, min_p: Tensor) -> None:
    rows = Rows.of(logits, slots, temperature)
    _apply(runtime, rows, Cuts.of(rows, min_p=min_p))


@implements
def apply_top_k_top_p(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
) -> None:
    if top_k is not None or top_p is not None:
        rows = Rows.of(logits, slots, temperature)
        _apply(runtime, rows, Cuts.of(rows, top_k, top_p))


@implements
def sampling_mask(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
) -> Tensor:
    rows = Rows.of(logits, slots, temperature)
    thresholds, only = runtime.cut(runtime, rows, Cuts.of(rows, top_k, top_p, min_p), every_row=True)
    mask = runtime.empty(torch.int32, rows.size, words_for(rows.vocab))
    runtime.launch_blocks(
        _pack_kept, rows.size, rows.vocab, logits=matrix(logits), thresholds=thresholds, only_tokens=only, mask=mask
    )
    return mask


def _apply(runtime: Runtime, rows: Rows, cuts: Cuts) -> None:
    thresholds, only = runtime.cut(runtime, rows, cuts, every_row=False)
    runtime.launch_blocks(
        _ban_dropped, rows.size, rows.vocab, logits=matrix(rows.logits), thresholds=thresholds, only_tokens=only
    )


@triton.jit
def _is_kept(x: tensor, token: tensor, threshold: tensor, only: tensor) -> tensor:
    return ((only == BY_THRESHOLD) & (x > threshold)) | (token == only)


@kernel("logits", "stride", "vocab")
def _ban_dropped(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    thresholds: tensor,
    only_tokens: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, first = job_block(job, vocab, TILES)
        threshold, only = tl.load(thresholds + row), tl.load(only_tokens + row)
        if only != UNCUT:
            source, group = row_of(logits, stride, row), groups_from(first, TILES, GROUP)
            x = load_block(source, vocab, first, group, True, BANNED, GROUP, SIMT)
            kept = _is_kept(clean(x), tokens_of(group, GROUP), threshold, only)
            store_block(source, vocab, first, group, True, tl.where(kept, x, banned_like(x)), GROUP, SIMT)


@kernel("logits", "stride", "vocab")
def _pack_kept(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    thresholds: tensor,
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
        kept = _is_kept(x, token, tl.load(thresholds + row), tl.load(only_tokens + row))
        store_bits(row_of(mask, (vocab + 31) // 32, row), vocab, first, kept)
