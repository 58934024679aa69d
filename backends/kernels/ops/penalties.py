"""Penalties in place."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...collect import implements
from ..common.blocks import groups_from, is_set, job_block, load_bits, load_block, store_block
from ..common.drafts import earlier_drafts
from ..common.launch import Runtime, kernel
from ..common.scalars import BANNED, clean, read_below, rounded, row_of
from ..sample.penalties import bit_of, inverse_of, is_neutral, penalized_block
from ..sample.summary import SlotRows


@implements
def apply_penalties(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
    seen: Tensor,
    counts: Tensor,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
) -> None:
    runtime.launch_blocks(
        _penalize,
        *logits.shape,
        SlotRows.of(logits, slots, seen),
        earlier_drafts(runtime, logits, drafts, row_starts, parents, seen),
        repetition=repetition,
        frequency=frequency,
        presence=presence,
        seen=seen,
        seen_stride=seen.stride(0),
        counts=counts,
        counts_stride=counts.stride(0),
    )


@kernel("logits", "stride", "vocab", "counts", "counts_stride")
def _penalize(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    seen: tensor,
    seen_stride: tensor,
    counts: tensor,
    counts_stride: tensor,
    earlier: tensor,
    max_drafts: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    DIV_RN: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, first = job_block(job, vocab, TILES)
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            group, drafts = groups_from(first, TILES, GROUP), earlier + row * max_drafts
            bits = load_bits(row_of(seen, seen_stride, slot), (vocab + 31) // 32, first, group, GROUP, SIMT)
            r, f, p = tl.load(repetition + slot), tl.load(frequency + slot), tl.load(presence + slot)
            if is_neutral(r, f, p) == 0:
                # Few groups hold a seen token, and only those are read or written.
                source, touched = row_of(logits, stride, row), bits
                for step in range(max_drafts):
                    touched |= bit_of(tl.load(drafts + step), group, GROUP)
                loaded = load_block(source, vocab, first, group, touched != 0, BANNED, GROUP, SIMT)
                x = penalized_block(
                    loaded.to(tl.float32), vocab, first, group, bits, row_of(counts, counts_stride, slot),
                    r, inverse_of(r, DIV_RN), f, p, drafts, max_drafts, GROUP, SIMT, True,
                )  # fmt: skip
                changed = tl.where(is_set(touched, GROUP, SIMT), rounded(clean(x), loaded.dtype), loaded)
                store_block(source, vocab, first, group, touched != 0, changed, GROUP, SIMT)
