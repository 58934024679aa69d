"""Grammar masks and forced tokens in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...collect import implements
from ..common.blocks import groups_from, is_set, job_block, load_bits, load_block, store_block, tokens_of
from ..common.launch import Runtime, index, kernel, matrix, optional_index
from ..common.scalars import BANNED, banned_like, read_below, read_index, row_of

_SEARCH = constexpr(128)


@implements
def bitmask(runtime: Runtime, logits: Tensor, mask: Tensor, rows: Tensor | None = None) -> None:
    widths = mask
    if rows is not None:
        count, words = mask.shape
        targets, widths = runtime.empty(torch.int32, count), runtime.empty(torch.int32, count)
        runtime.launch(_pair_masks, count, rows=index(rows), mask_words=words, targets=targets, widths=widths)
        rows = targets
    runtime.launch_blocks(
        _ban_masked,
        mask.shape[0],
        logits.shape[1],
        logits=matrix(logits),
        num_rows=logits.shape[0],
        mask=matrix(mask),
        rows=optional_index(rows, mask),
        widths=widths,
    )


@implements
def apply_forced_tokens(runtime: Runtime, logits: Tensor, forced: Tensor) -> None:
    runtime.launch_blocks(_force, *logits.shape, logits=matrix(logits), forced=index(forced))


@triton.jit
def mask_of(
    row: tensor, num_masks: tensor, mask_words: tensor, rows: tensor, row_step: tensor
) -> tuple[tensor, tensor]:
    """Which mask is this row's, or -1, and how many of its words count.

    No word counts for a row that is named more than once, which bans all its tokens.
    """
    found, mentions = tl.where(row < num_masks, row, -1), tl.where(row < num_masks, 1, 0)
    if row_step > 0:
        found, mentions = -1, 0
        for first in range(0, num_masks, _SEARCH):
            entry = first + tl.arange(0, _SEARCH)
            names_it = (entry < num_masks) & (read_index(rows, row_step, tl.minimum(entry, num_masks - 1)) == row)
            found = tl.maximum(found, tl.max(tl.where(names_it, entry, -1)))
            mentions += tl.sum(tl.where(names_it, 1, 0))
    return found, tl.where(mentions == 1, mask_words, 0)


@kernel()
def _pair_masks(
    jobs: tensor, rows: tensor, row_step: tensor, mask_words: tensor, targets: tensor, widths: tensor
) -> None:
    """Each mask's row, and how many of its words count. Only one mask keeps a shared row, so no writes race."""
    for entry in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row = read_index(rows, row_step, entry)
        found, words = mask_of(row, jobs, mask_words, rows, row_step)
        tl.store(targets + entry, tl.where(found == entry, row, -1))
        tl.store(widths + entry, words)


@kernel("logits", "stride", "vocab")
def _ban_masked(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    num_rows: tensor,
    mask: tensor,
    mask_stride: tensor,
    mask_words: tensor,
    rows: tensor,
    row_step: tensor,
    widths: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        entry, first = job_block(job, vocab, TILES)
        group, row = groups_from(first, TILES, GROUP), entry
        bits = load_bits(row_of(mask, mask_stride, entry), mask_words, first, group, GROUP, SIMT)
        if row_step > 0:
            row = read_below(rows, row_step, entry, num_rows)
            bits = tl.where(tl.load(widths + entry) > 0, bits, 0)
        if row >= 0:
            # With SIMT, a wholly allowed group of 8 is left alone, and a wholly banned one is only written.
            source, changes = row_of(logits, stride, row), bits != 0xFF
            x = load_block(source, vocab, first, group, changes & (bits != 0), BANNED, GROUP, SIMT)
            store_block(
                source,
                vocab,
                first,
                group,
                changes,
                tl.where(is_set(bits, GROUP, SIMT), x, banned_like(x)),
                GROUP,
                SIMT,
            )


@kernel("logits", "stride", "vocab")
def _force(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    forced: tensor,
    forced_step: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, first = job_block(job, vocab, TILES)
        token = read_below(forced, forced_step, row, vocab)
        if token >= 0:
            group = groups_from(first, TILES, GROUP)
            x = tl.where(tokens_of(group, GROUP) == token, 0.0, BANNED).to(logits.dtype.element_ty)
            store_block(row_of(logits, stride, row), vocab, first, group, True, x, GROUP, SIMT)
