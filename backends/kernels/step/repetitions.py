"""`find_repetitions`: one warp per request.

A lane stands for one pattern length. Two comparisons rule out nearly every length, and the warp then checks each
remaining length together.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.stages.repetition_stop import MAX_PATTERN, MAX_SPAN, limit_of

from ...collect import implements
from ..common.blocks import needs_job_loop, own_jobs
from ..common.drafts import request_rows
from ..common.launch import Runtime, index, index_matrix, kernel, matrix, optional_index
from ..common.scalars import MAX_INT, clamp, read_below, row_of
from .suffix_matching import run_length, token_at

_LANES = constexpr(128)


@implements
def find_repetitions(
    runtime: Runtime,
    slots: Tensor,
    tokens: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    vocab_size: int,
    shortest_pattern: Tensor,
    longest_pattern: Tensor,
    pattern_count: Tensor,
    repetition_min_lengths: Tensor,
    row_starts: Tensor | None = None,
    reach: int | None = None,
    longest: int | None = None,
) -> Tensor:
    found = runtime.empty(torch.int32, tokens.shape[0])
    runtime.launch(
        _find_repetitions,
        tokens.shape[0],
        slots=index(slots),
        num_rows=slots.shape[0],
        starts=optional_index(row_starts, lengths),
        runs=index_matrix(tokens),
        num_slots=history.shape[0],
        history=matrix(history),
        prompt_lengths=prompt_lengths,
        lengths=lengths,
        vocab=vocab_size,
        shortest_pattern=shortest_pattern,
        longest_pattern=longest_pattern,
        pattern_count=pattern_count,
        min_lengths=repetition_min_lengths,
        reach=limit_of(reach, MAX_SPAN),
        longest=limit_of(longest, MAX_PATTERN),
        found=found,
        LOOPS=needs_job_loop(runtime, tokens.shape[0]),
    )
    return found


@triton.jit
def _differences(
    past: tensor, length: tensor, run: tensor, step: tensor, width: tensor, last: tensor, size: tensor, span: tensor
) -> tensor:
    """0 if each of the `span` tokens up to position `last` equals the token `size` places before it."""
    differences, done = 0, 0
    while (done < span) & (differences == 0):
        position = last - tl.minimum(done + tl.arange(0, _LANES), span - 1)
        token, earlier = token_at(past, length, run, step, width, position), position - size
        differences = tl.sum(tl.where(token != token_at(past, length, run, step, width, earlier), 1, 0))
        done += _LANES
    return differences


@triton.jit
def _ends_in_repetition(
    past: tensor,
    length: tensor,
    run: tensor,
    step: tensor,
    width: tensor,
    last: tensor,
    shortest: tensor,
    longest: tensor,
    count: tensor,
) -> tensor:
    """1 if `count` copies of a pattern end at position `last`."""
    token, found = token_at(past, length, run, step, width, last), 0
    for first in range(shortest, longest + 1, _LANES):
        sizes = tl.minimum(first + tl.arange(0, _LANES), longest)
        in_previous_copy = token_at(past, length, run, step, width, last - sizes)
        in_first_copy = token_at(past, length, run, step, width, last - sizes * (count - 1))
        candidates = tl.where((in_previous_copy == token) & (in_first_copy == token), sizes, MAX_INT)
        size = tl.min(candidates)
        while (size < MAX_INT) & (found == 0):
            found = tl.where(_differences(past, length, run, step, width, last, size, size * (count - 1)) == 0, 1, 0)
            size = tl.min(tl.where(sizes > size, candidates, MAX_INT))
    return found


@kernel()
def _find_repetitions(
    jobs: tensor,
    slots: tensor,
    slot_step: tensor,
    num_rows: tensor,
    starts: tensor,
    start_step: tensor,
    runs: tensor,
    run_step: tensor,
    run_stride: tensor,
    width: tensor,
    num_slots: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    prompt_lengths: tensor,
    lengths: tensor,
    vocab: tensor,
    shortest_pattern: tensor,
    longest_pattern: tensor,
    pattern_count: tensor,
    min_lengths: tensor,
    reach: tensor,
    longest: tensor,
    found: tensor,
    LOOPS: constexpr,
) -> None:
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for request in range(tl.program_id(0), jobs_end, jobs_step):
        first, owned, slot, count, stop = request, num_rows - request, -1, 0, MAX_INT
        if start_step != 0:
            first, owned = request_rows(starts, start_step, request, num_rows)
        if owned > 0:
            slot = read_below(slots, slot_step, first, num_slots)
        if slot >= 0:
            count = tl.load(pattern_count + slot)
        if count >= 2:
            past, run = row_of(history, history_stride, slot), row_of(runs, run_stride * run_step, request)
            length, prompt_length = (
                clamp(tl.load(lengths + slot), max_len),
                tl.maximum(tl.load(prompt_lengths + slot), 0),
            )
            shortest = tl.maximum(tl.load(shortest_pattern + slot), 1)
            own_longest = tl.minimum(tl.load(longest_pattern + slot), longest)
            earliest = tl.maximum(tl.maximum(tl.load(min_lengths + slot), 0) - length, 1)
            for taken in range(earliest, run_length(run, run_step, width, vocab) + 1):
                most = tl.minimum(own_longest, clamp(length + taken - prompt_length, reach) // count)
                if (stop == MAX_INT) & (shortest <= most):
                    last = length + taken - 1
                    is_repeated = _ends_in_repetition(past, length, run, run_step, width, last, shortest, most, count)
                    stop = tl.where(is_repeated != 0, taken, stop)
        tl.store(found + request, tl.where(stop == MAX_INT, 0, stop))
