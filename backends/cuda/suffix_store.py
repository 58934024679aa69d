"""Appending to the store of earlier outputs, and to its index."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..collect import implements
from ..kernels.common.launch import Runtime, index, kernel, matrix
from ..kernels.common.scalars import clamp, read_below, row_of
from ..kernels.ops.suffix_index import LEVELS, WAYS, context_hash, read_total, scramble, token_at

_BLOCK = constexpr(256)
_WARPS = 4


@implements
def store_outputs(
    runtime: Runtime,
    slots: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    store_tokens: Tensor,
    store_index: Tensor,
    store_total: Tensor,
) -> None:
    requests, (num_slots, max_len) = slots.shape[0], history.shape
    starts = runtime.empty(store_total.dtype, requests)
    outputs = {"slots": index(slots), "num_slots": num_slots, "prompt_lengths": prompt_lengths, "lengths": lengths}
    places = {"starts": starts, "store_total": store_total}
    runtime.launch(_reserve, 1, outputs, places, requests=requests, max_len=max_len, warps=_WARPS)
    ring = {"store_tokens": store_tokens, "capacity": store_tokens.shape[0]}
    cells = {"store_index": store_index, "cells": store_index.shape[0]}
    jobs = requests * (max_len // _BLOCK.value + 1)
    runtime.launch(_write, jobs, outputs, places, ring, cells, history=matrix(history), warps=_WARPS)


@triton.jit
def _output(slot: tensor, prompt_lengths: tensor, lengths: tensor, max_len: tensor) -> tuple[tensor, tensor]:
    """Where a slot's output begins, and how much of the store it takes with its gap."""
    first = clamp(tl.load(prompt_lengths + slot, mask=slot >= 0, other=0), max_len)
    count = clamp(tl.load(lengths + slot, mask=slot >= 0, other=0), max_len) - first
    return first, tl.where(count < 2, 0, count + 1)


@kernel()
def _reserve(
    jobs: tensor,
    requests: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    prompt_lengths: tensor,
    lengths: tensor,
    max_len: tensor,
    starts: tensor,
    store_total: tensor,
) -> None:
    total = read_total(store_total)
    for block in range(0, requests, _BLOCK):
        request = block + tl.arange(0, _BLOCK)
        slot = tl.where(request < requests, read_below(slots, slot_step, clamp(request, requests - 1), num_slots), -1)
        size = _output(slot, prompt_lengths, lengths, max_len)[1].to(tl.int64)
        tl.store(starts + request, total + tl.cumsum(size) - size, mask=request < requests)
        total += tl.sum(size)
    tl.debug_barrier()  # Every thread has read the old total.
    tl.store(store_total, total)


@kernel()
def _write(
    jobs: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    prompt_lengths: tensor,
    lengths: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    starts: tensor,
    store_tokens: tensor,
    capacity: tensor,
    store_index: tensor,
    cells: tensor,
    store_total: tensor,
) -> None:
    """No two jobs write the same token, and a maximum does not depend on the order, so every run gives one store."""
    blocks = max_len // _BLOCK + 1
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        request, block = job // blocks, job % blocks * _BLOCK
        slot = read_below(slots, slot_step, request, num_slots)
        first, size = _output(slot, prompt_lengths, lengths, max_len)
        if block < size:
            output, start = row_of(history, history_stride, slot) + first, tl.load(starts + request)
            offset = block + tl.arange(0, _BLOCK)
            position, inside = start + offset, offset < size - 1
            survives = (offset < size) & (position >= tl.load(store_total) - capacity)
            place = ((start % capacity).to(tl.int32) + offset) % capacity
            tl.store(store_tokens + place, token_at(output, offset, inside), mask=survives)

            level = tl.arange(0, LEVELS)[None, :]
            hashed = context_hash(output, offset[:, None], tl.where(inside, offset, 0)[:, None], level)
            way = scramble(position.to(tl.int32)[:, None] * LEVELS + level) % WAYS
            cell = store_index + scramble(hashed + way) % cells
            offered = tl.broadcast_to(position[:, None], cell.shape)
            indexed = tl.broadcast_to((inside & (offset > 0))[:, None], cell.shape)
            tl.atomic_max(cell, offered, mask=indexed, sem="relaxed")
