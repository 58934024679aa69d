"""Appending to the store of earlier outputs, and to its index."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...collect import implements
from ..common.launch import Runtime, index, kernel, matrix
from ..common.scalars import clamp, read_below, row_of
from .suffix_index import LEVELS, WAYS, context_hash, read_total, scramble, token_at

_LANES, _MOST_BLOCKS = 64, 128
_REQUESTS = constexpr(256)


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
    requests = requests if num_slots else 0  # Padding reads the first slot.
    starts = runtime.empty(store_total.dtype, requests)
    outputs = {"slots": index(slots), "num_slots": num_slots, "prompt_lengths": prompt_lengths, "lengths": lengths}
    places = {"starts": starts, "store_total": store_total}
    runtime.launch(_reserve, 1, outputs, places, requests=requests, max_len=max_len, warps=runtime.block_warps)
    ring = {"store_tokens": store_tokens, "capacity": store_tokens.shape[0]}
    cells = {"store_index": store_index, "cells": store_index.shape[0]}
    # A vector unit has no int64 atomics. One job then takes the blocks in order, so that the newest position stays.
    lanes = _LANES if runtime.simt else _LANES // 4
    blocks = min(max_len // lanes + 1, _MOST_BLOCKS) if runtime.simt else 1
    jobs = requests * blocks if runtime.simt else min(requests, 1)
    shape = {"requests": requests, "blocks": blocks, "warps": runtime.block_warps, "LANES": lanes}
    runtime.launch(_write, jobs, outputs, places, ring, cells, history=matrix(history), **shape)


@triton.jit
def _output(slot: tensor, prompt_lengths: tensor, lengths: tensor, max_len: tensor) -> tuple[tensor, tensor]:
    """Where a slot's output begins, and how much of the store it takes with its gap."""
    first = clamp(tl.load(prompt_lengths + tl.maximum(slot, 0)), max_len)
    count = clamp(tl.load(lengths + tl.maximum(slot, 0)), max_len) - first
    return first, tl.where((count < 2) | (slot < 0), 0, count + 1)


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
    SIMT: constexpr,
) -> None:
    """Find where each output starts in the store, and the new total."""
    total = read_total(store_total)
    if SIMT:
        for block in range(0, requests, _REQUESTS):
            request = block + tl.arange(0, _REQUESTS)
            slot = read_below(slots, slot_step, clamp(request, requests - 1), num_slots)
            _, size = _output(tl.where(request < requests, slot, -1), prompt_lengths, lengths, max_len)
            tl.store(starts + request, total + tl.cumsum(size.to(tl.int64)) - size, mask=request < requests)
            total += tl.sum(size.to(tl.int64))
        tl.debug_barrier()  # Every thread has read the old total.
    else:
        for request in range(requests):
            _, size = _output(read_below(slots, slot_step, request, num_slots), prompt_lengths, lengths, max_len)
            tl.store(starts + request, total)
            total += size
    tl.store(store_total, total)


@triton.jit
def _index(
    output: tensor,
    size: tensor,
    start: tensor,
    block: tensor,
    store_index: tensor,
    cells: tensor,
    LANES: constexpr,
    SIMT: constexpr,
) -> None:
    """List a block of an output's positions under each of their contexts. The unused lanes repeat a used one."""
    lane = tl.arange(0, LANES * LEVELS)
    wanted, level = block + lane // LEVELS, lane & (LEVELS - 1)
    offset = tl.minimum(tl.maximum(wanted, 1), size - 2)
    way = scramble((start.to(tl.int32) + offset) * LEVELS + level) % WAYS
    cell = scramble(context_hash(output, offset, offset, level) + way) % cells
    if SIMT:  # A maximum does not depend on the order, so every run gives the same index.
        tl.atomic_max(store_index + cell, start + offset, mask=offset == wanted, sem="relaxed")
    else:  # Lanes that share a cell all store the newest of their positions.
        newest = tl.max(tl.where(cell[:, None] == cell[None, :], offset[None, :], 0), axis=1)
        # This job's earlier stores are older, so it does not matter whether the load sees them yet.
        held = tl.load(store_index + cell)
        tl.store(store_index + cell, tl.where(held > start + newest, held, start + newest))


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
    requests: tensor,
    blocks: tensor,
    LANES: constexpr,
    SIMT: constexpr,
) -> None:
    """Each job takes every `blocks`-th block of an output. No two jobs write the same token."""
    for job in range(tl.program_id(0), requests * blocks, tl.num_programs(0)):
        request = job // blocks
        slot = read_below(slots, slot_step, request, num_slots)
        first, size = _output(slot, prompt_lengths, lengths, max_len)
        for block in range((job - request * blocks) * LANES, size, blocks * LANES):
            output, start = row_of(history, history_stride, slot) + first, tl.load(starts + request)
            offset = block + tl.arange(0, LANES)

            # Ascend rewrites the unused lanes of a scatter, so they repeat a used one.
            oldest = tl.minimum(tl.maximum(tl.load(store_total) - capacity - start, 0), size).to(tl.int32)
            if oldest < tl.minimum(block + LANES, size):
                kept = tl.minimum(tl.maximum(offset, oldest), size - 1)
                place = ((start % capacity).to(tl.int32) + kept) % capacity
                tl.store(store_tokens + place, token_at(output, kept, kept < size - 1))

            if block < size - 1:
                _index(output, size, start, block, store_index, cells, LANES, SIMT)
