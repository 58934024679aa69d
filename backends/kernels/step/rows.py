"""What each row of a step is: its slot and position, and its input token or its forced one."""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops.step import Finish

from ...collect import implements
from ..common.blocks import needs_job_loop, own_jobs
from ..common.drafts import list_paths, request_rows
from ..common.launch import IndexMatrix, Runtime, index, index_matrix, kernel, matrix, optional_index
from ..common.scalars import clamp, read_below, read_index, row_of
from .suffix_matching import advance, markers, next_of_end, room_of, run_length

_SEARCH = constexpr(128)
_ERROR = constexpr(Finish.ERROR.value)


@implements
def gather_inputs(
    runtime: Runtime,
    slots: Tensor,
    history: Tensor,
    lengths: Tensor,
    max_lengths: Tensor,
    finish: Tensor,
    vocab_size: int,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    thinking = {"budgets": lengths, "opened_at": lengths, **markers(None, None, None, lengths)}
    live, positions, input_ids = _describe_rows(
        runtime, slots, history, lengths, max_lengths, finish, vocab_size, drafts, row_starts, parents, thinking, True
    )
    return input_ids, positions, live


@implements
def begin_step(
    runtime: Runtime,
    slots: Tensor,
    history: Tensor,
    lengths: Tensor,
    max_lengths: Tensor,
    finish: Tensor,
    vocab_size: int,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    thinking_budgets: Tensor | None = None,
    thinking_opened: Tensor | None = None,
    think_start: Tensor | None = None,
    think_end: Tensor | None = None,
    think_close: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    budgets, opened = (lengths, lengths) if thinking_budgets is None else (thinking_budgets, thinking_opened)
    thinking = {"budgets": budgets, "opened_at": opened, **markers(think_start, think_end, think_close, lengths)}
    return _describe_rows(
        runtime, slots, history, lengths, max_lengths, finish, vocab_size, drafts, row_starts, parents, thinking, False
    )


def _describe_rows(
    runtime: Runtime,
    slots: Tensor,
    history: Tensor,
    lengths: Tensor,
    max_lengths: Tensor,
    finish: Tensor,
    vocab_size: int,
    drafts: Tensor | None,
    row_starts: Tensor | None,
    parents: Tensor | None,
    thinking: Mapping[str, object],
    inputs: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    rows = slots.shape[0]
    live_slots, positions, tokens = (runtime.empty(torch.int64, rows) for _ in range(3))
    requests, is_tree = 0 if drafts is None else drafts.shape[0], False
    if parents is not None and parents.numel():
        assert drafts is not None and row_starts is not None
        drafts, is_tree = list_paths(runtime, rows, vocab_size, drafts, row_starts, parents), True
    runtime.launch(
        _describe,
        rows,
        thinking,
        slots=index(slots),
        drafts=IndexMatrix(lengths, 0, 0, 0) if drafts is None or drafts.numel() == 0 else index_matrix(drafts),
        starts=optional_index(row_starts, lengths),
        requests=requests,
        num_slots=history.shape[0],
        history=matrix(history),
        lengths=lengths,
        max_lengths=max_lengths,
        finish=finish,
        vocab=vocab_size,
        live_slots=live_slots,
        positions=positions,
        tokens=tokens,
        INPUTS=inputs,
        TREE=is_tree,
        LOOPS=needs_job_loop(runtime, rows),
    )
    return live_slots, positions, tokens


@triton.jit
def _owner(starts: tensor, start_step: tensor, requests: tensor, row: tensor) -> tensor:
    """The last request that starts at this row or before it, or -1."""
    begun = 0
    for first in range(0, requests, _SEARCH):
        at = first + tl.arange(0, _SEARCH)
        begun += tl.sum(
            tl.where((at < requests) & (read_index(starts, start_step, tl.minimum(at, requests)) <= row), 1, 0)
        )
    return begun - 1


@kernel()
def _describe(
    jobs: tensor,
    slots: tensor,
    slot_step: tensor,
    drafts: tensor,
    draft_step: tensor,
    draft_stride: tensor,
    max_drafts: tensor,
    starts: tensor,
    start_step: tensor,
    requests: tensor,
    num_slots: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    lengths: tensor,
    max_lengths: tensor,
    finish: tensor,
    vocab: tensor,
    budgets: tensor,
    opened_at: tensor,
    start: tensor,
    start_size: tensor,
    end: tensor,
    end_size: tensor,
    close: tensor,
    close_size: tensor,
    live_slots: tensor,
    positions: tensor,
    tokens: tensor,
    INPUTS: constexpr,
    TREE: constexpr,
    LOOPS: constexpr,
) -> None:
    """With TREE, `drafts` has a run for each row and not for each request: the drafts that lead to it."""
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for row in range(tl.program_id(0), jobs_end, jobs_step):
        slot, request, before = read_below(slots, slot_step, row, num_slots), 0, 0
        if start_step != 0:
            owner, usable = _owner(starts, start_step, requests, row), 0
            if owner >= 0:
                first, owned = request_rows(starts, start_step, owner, jobs)
                request = owner
                if TREE:
                    request = row
                drafted = run_length(row_of(drafts, draft_stride * draft_step, request), draft_step, max_drafts, vocab)
                usable = tl.minimum(drafted + 1, owned)
                usable = tl.where(read_index(slots, slot_step, tl.minimum(first, row)) == slot, usable, 0)
                before = row - first
                if TREE:  # A dead row has no drafts, so it is past them.
                    before = tl.where(drafted > 0, drafted, before)
            slot = tl.where((before >= 0) & (before < usable), slot, -1)

        live, position, token = -1, 0, -1
        if slot >= 0:
            past, length = row_of(history, history_stride, slot), tl.load(lengths + slot)
            runs = before < room_of(length, tl.load(max_lengths + slot), max_len)
            if INPUTS:
                last = tl.load(past + tl.maximum(clamp(length, max_len) - 1, 0))
                has_input = (length > 0) & ((last >= 0) & (last < vocab))
                # Without an input, only the request's first row touches `finish`, so its rows do not race.
                if (runs & (before == 0)) & (has_input == 0):  # noqa: SIM102  Triton would load for every row.
                    if tl.load(finish + slot) == 0:
                        tl.store(finish + slot, _ERROR)
                reason = -1
                if has_input:
                    reason = tl.load(finish + slot)
            else:
                reason = tl.load(finish + slot)
            if runs & (reason == 0):
                run = row_of(drafts, draft_stride * draft_step, request)
                live, position = slot, length + before
                if INPUTS:
                    position -= 1
                    token = tl.where(before > 0, tl.load(run + tl.maximum(before - 1, 0) * draft_step), last)
                elif end_size > 0:
                    budget, opened = tl.load(budgets + slot), tl.load(opened_at + slot)
                    if (budget >= 0) & (before > 0):
                        opened = advance(
                            past, length, run, draft_step, before, opened,
                            start, start_size, end, end_size, close, close_size,
                        )  # fmt: skip
                    if ((budget >= 0) & (opened >= 0)) & (position - opened >= budget):
                        token = next_of_end(past, length, run, draft_step, before, position - opened, end, end_size)
        if INPUTS:
            token = tl.where(live < 0, 0, token)
        tl.store(live_slots + row, tl.cast(live, tl.int64))
        tl.store(positions + row, tl.cast(position, tl.int64))
        tl.store(tokens + row, tl.cast(token, tl.int64))
