"""Logit bias and allowed ids in place."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...collect import implements
from ..common.blocks import groups_from, job_block, store_block
from ..common.launch import Runtime, kernel, matrix
from ..common.scalars import BANNED, TILE, clamp, clean, list_length, read_below, rounded, row_of
from ..sample.summary import SlotRows

_LANES = constexpr(128)


@implements
def apply_logit_bias(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    bias_ids: Tensor | None = None,
    bias_values: Tensor | None = None,
    num_bias: Tensor | None = None,
    allowed_ids: Tensor | None = None,
    num_allowed: Tensor | None = None,
) -> None:
    if bias_ids is not None and bias_values is not None:
        values = {"values": bias_values, "values_stride": bias_values.stride(0)}
        rows = SlotRows.of(logits, slots, bias_ids)
        runtime.launch(_add_bias, logits.shape[0], rows, values, ids=matrix(bias_ids), num_bias=num_bias)
    if allowed_ids is not None and allowed_ids.shape[1]:
        # The allowed logits are set aside while the whole row is banned, so no token is looked for in the list.
        rows, capacity = SlotRows.of(logits, slots, allowed_ids), allowed_ids.shape[1]
        # A vector unit stores whole blocks of memory, so two of its programs must not restore one row.
        parts = -(-capacity // _LANES.value) if runtime.simt else 1
        jobs = logits.shape[0] * parts
        saved = runtime.empty(logits.dtype, logits.shape[0], capacity)
        lists = {"ids": matrix(allowed_ids), "num_allowed": num_allowed, "saved": saved, "parts": parts}
        runtime.launch(_move_allowed, jobs, rows, lists, restoring=0)
        runtime.launch_blocks(_ban_all, *logits.shape, rows, capacity=capacity, num_allowed=num_allowed)
        runtime.launch(_move_allowed, jobs, rows, lists, restoring=1)


@kernel()
def _add_bias(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    ids: tensor,
    ids_stride: tensor,
    capacity: tensor,
    values: tensor,
    values_stride: tensor,
    num_bias: tensor,
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            count = list_length(num_bias, slot, capacity)
            for first in range(0, count, _LANES):
                entry = first + tl.arange(0, _LANES)
                token = tl.load(row_of(ids, ids_stride, slot) + entry, mask=entry < count, other=-1)
                value = tl.load(row_of(values, values_stride, slot) + entry, mask=entry < count, other=0.0)
                at = row_of(logits, stride, row) + clamp(token, vocab - 1)
                x = clean(clean(tl.load(at)) + value)
                tl.store(at, rounded(x, logits.dtype.element_ty), mask=(token >= 0) & (token < vocab))


@kernel()
def _move_allowed(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    ids: tensor,
    ids_stride: tensor,
    capacity: tensor,
    num_allowed: tensor,
    saved: tensor,
    parts: tensor,
    restoring: tensor,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row = job // parts
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            count = list_length(num_allowed, slot, capacity)
            for first in range(job % parts * _LANES, count, parts * _LANES):
                entry = first + tl.arange(0, _LANES)
                token = tl.load(row_of(ids, ids_stride, slot) + entry, mask=entry < count, other=-1)
                at, kept = row_of(logits, stride, row) + clamp(token, vocab - 1), row_of(saved, capacity, row) + entry
                if restoring != 0:
                    tl.store(at, tl.load(kept, mask=entry < count), mask=(token >= 0) & (token < vocab))
                else:
                    tl.store(kept, tl.load(at), mask=entry < count)


@kernel("logits", "stride", "vocab")
def _ban_all(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    capacity: tensor,
    num_allowed: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, first = job_block(job, vocab, TILES)
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:  # noqa: SIM102  A padding row has no count to read.
            if list_length(num_allowed, slot, capacity) > 0:
                banned = tl.full((TILES * TILE // GROUP, GROUP), BANNED, tl.float32).to(logits.dtype.element_ty)
                store_block(
                    row_of(logits, stride, row),
                    vocab,
                    first,
                    groups_from(first, TILES, GROUP),
                    True,
                    banned,
                    GROUP,
                    SIMT,
                )
