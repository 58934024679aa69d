"""`apply_soft_cap`."""

import dataclasses

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...collect import implements
from ..common.blocks import groups_from, job_block, load_logits, store_block
from ..common.launch import Runtime, kernel
from ..common.scalars import read_below, rounded, row_of
from ..common.soft_cap import read_soft_cap, soft_capped
from ..sample.summary import SlotRows


@implements
def apply_soft_cap(runtime: Runtime, logits: Tensor, slots: Tensor, soft_cap: Tensor) -> None:
    if runtime.simt:  # A longer block of float32 would spill registers.
        runtime = dataclasses.replace(runtime, block_tiles=min(runtime.block_tiles, 16))
    runtime.launch_blocks(_cap, *logits.shape, SlotRows.of(logits, slots, soft_cap), soft_cap=soft_cap)


@kernel("logits", "stride", "vocab")
def _cap(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    soft_cap: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, first = job_block(job, vocab, TILES)
        cap = read_soft_cap(soft_cap, read_below(slots, slot_step, row, num_slots))
        if cap > 0:
            source = row_of(logits, stride, row)
            x = soft_capped(load_logits(source, vocab, first, TILES, GROUP, SIMT), cap, SIMT)
            group = groups_from(first, TILES, GROUP)
            store_block(source, vocab, first, group, True, rounded(x, logits.dtype.element_ty), GROUP, SIMT)
