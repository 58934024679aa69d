"""Grammar masks and forced tokens in place."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...collect import implements
from ..common.blocks import groups_from, is_set, job_block, load_bits, load_block, store_block, tokens_of
from ..common.launch import Runtime, index, kernel, matrix, optional_index
from ..common.scalars import BANNED, banned_like, read_below, row_of


@implements
def bitmask(runtime: Runtime, logits: Tensor, mask: Tensor, rows: Tensor | None = None) -> None:
    runtime.launch_blocks(
        _ban_masked,
        mask.shape[0],
        logits.shape[1],
        logits=matrix(logits),
        num_rows=logits.shape[0],
        mask=matrix(mask),
        rows=optional_index(rows, mask),
    )


@implements
def apply_forced_tokens(runtime: Runtime, logits: Tensor, forced: Tensor) -> None:
    runtime.launch_blocks(_force, *logits.shape, logits=matrix(logits), forced=index(forced))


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
