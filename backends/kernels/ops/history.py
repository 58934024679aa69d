"""A slot's history, seen bits and counts."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops.tensors import MAX_VOCAB

from ...collect import implements
from ..common.blocks import groups_from, job_block, load_block, store_bits, store_block
from ..common.launch import Matrix, Runtime, index, index_matrix, kernel, matrix
from ..common.scalars import clamp, read_below, read_index, row_of

_TOKENS_PER_JOB = constexpr(1024)
_LANES = constexpr(32)


@implements
def bincount(
    runtime: Runtime,
    slots: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    seen: Tensor,
    counts: Tensor,
) -> None:
    requests, vocab = slots.shape[0], counts.shape[1]
    tables = {
        "slots": index(slots),
        "num_slots": history.shape[0],
        "seen": seen,
        "seen_stride": seen.stride(0),
        "counts": matrix(counts),
    }

    def clear(mark_counted: bool) -> None:
        runtime.launch_blocks(_clear, requests, vocab, tables, mark_counted=int(mark_counted))

    def count(prompt_too: bool) -> None:
        jobs = requests * -(-history.shape[1] // _TOKENS_PER_JOB.value)
        runtime.launch(
            _count,
            jobs,
            tables,
            history=matrix(history),
            prompt_lengths=prompt_lengths,
            lengths=lengths,
            prompt_too=int(prompt_too),
            warps=runtime.block_warps,
            MARK=runtime.atomic_or,
        )

    clear(mark_counted=False)
    if not runtime.atomic_or:  # Then the bits come from a count of every token.
        count(prompt_too=True)
        clear(mark_counted=True)
    count(prompt_too=False)


@implements
def post_update(
    runtime: Runtime,
    slots: Tensor,
    tokens: Tensor,
    num_tokens: Tensor,
    history: Tensor,
    lengths: Tensor,
    seen: Tensor | None = None,
    counts: Tensor | None = None,
) -> None:
    tables = {"seen": history, "seen_stride": 0, "counts": Matrix(history, 0, MAX_VOCAB), "counting": 0}
    if seen is not None and counts is not None:
        tables = {"seen": seen, "seen_stride": seen.stride(0), "counts": matrix(counts), "counting": 1}
    runtime.launch(
        _append,
        slots.shape[0],
        tables,
        slots=index(slots),
        num_slots=history.shape[0],
        tokens=index_matrix(tokens),
        num_tokens=index(num_tokens),
        history=matrix(history),
        lengths=lengths,
    )


@kernel("counts", "counts_stride", "vocab")
def _clear(
    jobs: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    seen: tensor,
    seen_stride: tensor,
    counts: tensor,
    counts_stride: tensor,
    vocab: tensor,
    mark_counted: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        request, first = job_block(job, vocab, TILES)
        slot = read_below(slots, slot_step, request, num_slots)
        if slot >= 0:
            slot_counts, group = row_of(counts, counts_stride, slot), groups_from(first, TILES, GROUP)
            count = load_block(slot_counts, tl.where(mark_counted != 0, vocab, 0), first, group, True, 0, GROUP, SIMT)
            store_bits(row_of(seen, seen_stride, slot), vocab, first, count > 0)
            # Zeros computed from the counts, so that no thread can write them before another has read.
            store_block(slot_counts, vocab, first, group, True, tl.minimum(count, 0), GROUP, SIMT)


@kernel()
def _count(
    jobs: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    seen: tensor,
    seen_stride: tensor,
    counts: tensor,
    counts_stride: tensor,
    vocab: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    prompt_lengths: tensor,
    lengths: tensor,
    prompt_too: tensor,
    MARK: constexpr,
) -> None:
    blocks = tl.cdiv(max_len, _TOKENS_PER_JOB)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot, first = read_below(slots, slot_step, job // blocks, num_slots), job % blocks * _TOKENS_PER_JOB
        if slot >= 0:
            length = clamp(tl.load(lengths + slot), max_len)
            if first < length:
                at = first + tl.arange(0, _TOKENS_PER_JOB)
                token = tl.load(row_of(history, history_stride, slot) + at, mask=at < length, other=-1)
                valid, token = (token >= 0) & (token < vocab), clamp(token, vocab - 1)
                counted = valid & (at >= tl.where(prompt_too != 0, 0, tl.load(prompt_lengths + slot)))
                slot_counts = row_of(counts, counts_stride, slot)
                tl.atomic_add(slot_counts + token, counted.to(tl.int32), mask=counted, sem="relaxed")
                if MARK:
                    word = row_of(seen, seen_stride, slot) + (token >> 5)
                    tl.atomic_or(word, 1 << (token & 31), mask=valid, sem="relaxed")


@kernel()
def _append(
    jobs: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    tokens: tensor,
    token_step: tensor,
    token_stride: tensor,
    width: tensor,
    num_tokens: tensor,
    num_step: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    lengths: tensor,
    seen: tensor,
    seen_stride: tensor,
    counts: tensor,
    counts_stride: tensor,
    vocab: tensor,
    counting: tensor,
) -> None:
    for request in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot = read_below(slots, slot_step, request, num_slots)
        if slot >= 0:
            run, length = row_of(tokens, token_stride * token_step, request), tl.load(lengths + slot)
            room = tl.where(length < 0, 0, tl.maximum(max_len - length, 0))
            offered = clamp(read_index(num_tokens, num_step, request), tl.minimum(width, room))
            taken = offered
            for start in range(0, offered, _LANES):
                lane = tl.minimum(start + tl.arange(0, _LANES), offered - 1)
                taken = tl.minimum(taken, tl.min(tl.where(read_below(run, token_step, lane, vocab) < 0, lane, taken)))
            for first in range(0, taken, _LANES):
                at = first + tl.arange(0, _LANES)
                token, live = tl.load(run + tl.minimum(at, taken - 1) * token_step), at < taken
                tl.store(row_of(history, history_stride, slot) + length + at, token, mask=live)
                if counting != 0:
                    # A bit is added once, by its token's first lane, so adding does what `atomic_or` would.
                    word, bit = row_of(seen, seen_stride, slot) + (token >> 5), 1 << (token & 31)
                    missing = tl.where(live, bit & ~tl.load(word), 0)
                    for before in range(tl.minimum(first + _LANES, taken) - 1):
                        missing = tl.where((at > before) & (token == tl.load(run + before * token_step)), 0, missing)
                    tl.atomic_add(word, missing, mask=live, sem="relaxed")
                    slot_counts = row_of(counts, counts_stride, slot)
                    tl.atomic_add(slot_counts + token, live.to(tl.int32), mask=live, sem="relaxed")
            tl.store(lengths + slot, length + taken)
