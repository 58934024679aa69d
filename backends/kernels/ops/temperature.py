"""Dividing by the temperature in one pass, although a row that would overflow must be shifted first.

A job cannot know its row's maximum. It divides its block if that block's own maximum is far from overflowing, and
otherwise leaves it. A second kernel reads the blocks' maxima, and goes back only to the rows in which one was left.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops.cuts import largest_quotient

from ...collect import implements
from ..common.blocks import groups_from, job_block, load_logits, store_block
from ..common.launch import Runtime, kernel, tile_count
from ..common.scalars import BANNED, TILE, read_below, read_temperature, rounded, row_of
from ..sample.summary import Rows

_FLOAT16_LIMIT = constexpr(largest_quotient(torch.float16))
_BFLOAT16_LIMIT = constexpr(largest_quotient(torch.bfloat16))
_FLOAT32_LIMIT = constexpr(largest_quotient(torch.float32))
# A quotient within this share of the limit can be multiplied back and shifted: its rounding is small beside the shift.
_SAFE_SHARE = constexpr(1 / 16)
_MAXIMA = constexpr(128)


@implements
def apply_temperature(runtime: Runtime, logits: Tensor, slots: Tensor, temperature: Tensor) -> None:
    rows = Rows.of(logits, slots, temperature)
    maxima = runtime.empty(torch.float32, rows.size, -(-tile_count(rows.vocab) // runtime.block_tiles))
    runtime.launch_blocks(_divide, rows.size, rows.vocab, rows, maxima=maxima)
    runtime.launch(_divide_large, rows.size, rows, maxima=maxima, warps=runtime.block_warps)


@triton.jit
def _bound(temperature: tensor, share: constexpr, dtype: constexpr) -> tensor:
    """The logit whose quotient is this share of the dtype's limit."""
    if dtype == tl.float16:
        bound = temperature * (_FLOAT16_LIMIT * share)
    elif dtype == tl.bfloat16:
        bound = temperature * (_BFLOAT16_LIMIT * share)
    else:
        bound = temperature * (_FLOAT32_LIMIT * share)
    return bound


@triton.jit
def _exceeds(top: tensor, bound: tensor) -> tensor:
    return (top > bound) | ((top < -bound) & (top > BANNED))


@kernel("logits", "stride", "vocab")
def _divide(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    scaled: tensor,
    maxima: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, first = job_block(job, vocab, TILES)
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            row_temperature, _ = read_temperature(temperature, slot, scaled)
            if row_temperature != 1:
                source = row_of(logits, stride, row)
                x = load_logits(source, vocab, first, TILES, GROUP, SIMT)
                top = tl.max(tl.max(x, axis=1))
                tl.store(maxima + job, top)
                if _exceeds(top, _bound(row_temperature, _SAFE_SHARE, logits.dtype.element_ty)) == 0:
                    divided = rounded(x / row_temperature, logits.dtype.element_ty)
                    store_block(source, vocab, first, groups_from(first, TILES, GROUP), True, divided, GROUP, SIMT)


@kernel()
def _divide_large(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    scaled: tensor,
    maxima: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    blocks = (vocab + (TILES * TILE - 1)) // (TILES * TILE)
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            row_temperature, _ = read_temperature(temperature, slot, scaled)
            if row_temperature != 1:
                source, tops = row_of(logits, stride, row), row_of(maxima, blocks, row)
                safe = _bound(row_temperature, _SAFE_SHARE, logits.dtype.element_ty)
                best, left = tl.full((), BANNED, tl.float32), 0
                for done in range(0, blocks, _MAXIMA):
                    at = done + tl.arange(0, _MAXIMA)
                    some = tl.load(tops + at, mask=at < blocks, other=BANNED)
                    best = tl.maximum(best, tl.max(some))
                    left = tl.maximum(left, tl.max(tl.where(_exceeds(some, safe), 1, 0)))
                if left != 0:
                    shifts = _exceeds(best, _bound(row_temperature, 1.0, logits.dtype.element_ty))
                    for block in range(blocks):
                        was_left, first = _exceeds(tl.load(tops + block), safe), block * (TILES * TILE)
                        if was_left | shifts:
                            x = load_logits(source, vocab, first, TILES, GROUP, SIMT)
                            x = x * tl.where(was_left, 1.0, row_temperature) - tl.where(shifts, best, 0.0)
                            divided = rounded(x / row_temperature, logits.dtype.element_ty)
                            group = groups_from(first, TILES, GROUP)
                            store_block(source, vocab, first, group, True, divided, GROUP, SIMT)
