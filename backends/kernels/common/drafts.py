"""Which drafts come before each row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import tensors

from .launch import Runtime, index, index_matrix, kernel
from .scalars import clamp, read_below, read_index, row_of

# Lanes enough for a request's drafts and one token more.
RUN = constexpr(triton.next_power_of_2(tensors.MAX_DRAFTS + 1))
_SEARCH = constexpr(256)


class Earlier(NamedTuple):
    """The drafts before each row, as kernel arguments: int32 [N, S] padded with -1, and S."""

    earlier: Tensor
    max_drafts: int


def earlier_drafts(
    runtime: Runtime,
    logits: Tensor,
    drafts: Tensor | None,
    row_starts: Tensor | None,
    parents: Tensor | None,
    dummy: Tensor,
) -> Earlier:
    """With no drafts, the int32 dummy and 0."""
    if drafts is None or row_starts is None or drafts.numel() == 0:
        return Earlier(dummy, 0)
    rows, vocab = logits.shape
    return Earlier(list_paths(runtime, rows, vocab, drafts, row_starts, parents), drafts.shape[1])


def list_paths(
    runtime: Runtime, rows: int, vocab: int, drafts: Tensor, row_starts: Tensor, parents: Tensor | None
) -> Tensor:
    """The table of `Earlier`. There must be drafts."""
    earlier = runtime.empty(torch.int32, rows, drafts.shape[1])
    runtime.launch(
        _list_earlier if parents is None else _list_ancestors,
        rows,
        {} if parents is None else links(parents),
        vocab=vocab,
        drafts=index_matrix(drafts),
        starts=index(row_starts),
        requests=drafts.shape[0],
        earlier=earlier,
    )
    return earlier


def links(parents: Tensor) -> dict[str, object]:
    """`parents` as kernel arguments."""
    return {"parents": index(parents), "parent_stride": parents.stride(0)}


@triton.jit
def request_rows(starts: tensor, start_step: tensor, request: tensor, num_rows: tensor) -> tuple[tensor, tensor]:
    """A request's first row and how many it owns."""
    start = clamp(read_index(starts, start_step, request), num_rows)
    return start, tl.maximum(clamp(read_index(starts, start_step, request + 1), num_rows) - start, 0)


@triton.jit
def load_run(
    drafts: tensor, step: tensor, stride: tensor, max_drafts: tensor, request: tensor, vocab: tensor
) -> tensor:
    """A request's drafts over RUN lanes, with -1 from the first one outside the vocabulary on."""
    lane, run = tl.arange(0, RUN), tl.full((RUN,), -1, tl.int32)
    if max_drafts > 0:
        run = read_below(row_of(drafts, stride * step, request), step, tl.minimum(lane, max_drafts - 1), vocab)
    return tl.where(lane < tl.min(tl.where(run < 0, lane, max_drafts)), run, -1)


@triton.jit
def read_parent(parents: tensor, step: tensor, at: tensor) -> tensor:
    """The parent of draft `at`: -1 for the root, and below that if it is invalid."""
    low, high = tl.load(parents + at * step), tl.load(parents + at * step + (step - 1))
    fits = (step == 1) | (high == tl.where(low < 0, -1, 0))
    return tl.where(fits & (low < at), low, -2)


@triton.jit
def request_of(starts: tensor, start_step: tensor, requests: tensor, row: tensor) -> tensor:
    """The last request that starts at this row or before it, or else the first."""
    begun = 0
    for first in range(0, requests, _SEARCH):
        at = first + tl.arange(0, _SEARCH)
        begins = read_index(starts, start_step, tl.minimum(at, requests))
        begun += tl.sum(((at < requests) & (begins <= row)).to(tl.int32))
    return tl.maximum(begun - 1, 0)


@kernel()
def _list_earlier(
    jobs: tensor,
    vocab: tensor,
    drafts: tensor,
    draft_step: tensor,
    draft_stride: tensor,
    max_drafts: tensor,
    starts: tensor,
    start_step: tensor,
    requests: tensor,
    earlier: tensor,
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        request = request_of(starts, start_step, requests, row)
        start, owned = request_rows(starts, start_step, request, jobs)
        run, lane = load_run(drafts, draft_step, draft_stride, max_drafts, request, vocab), tl.arange(0, RUN)
        before = tl.where(row < start + owned, row - start, 0)
        tl.store(earlier + row * max_drafts + lane, tl.where(lane < before, run, -1), mask=lane < max_drafts)


@kernel()
def _list_ancestors(
    jobs: tensor,
    vocab: tensor,
    drafts: tensor,
    draft_step: tensor,
    draft_stride: tensor,
    max_drafts: tensor,
    parents: tensor,
    parent_step: tensor,
    parent_stride: tensor,
    starts: tensor,
    start_step: tensor,
    requests: tensor,
    earlier: tensor,
) -> None:
    """A row walks up to its root twice: to learn its depth, and to put each draft in its place."""
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        request = request_of(starts, start_step, requests, row)
        start, owned = request_rows(starts, start_step, request, jobs)
        ids = row_of(drafts, draft_stride * draft_step, request)
        above = row_of(parents, parent_stride * parent_step, request)
        own = tl.where(row - start < tl.minimum(owned, max_drafts + 1), row - start - 1, -1)

        at, depth = own, 0
        while at >= 0:
            parent = read_parent(above, parent_step, at)
            alive = (parent >= -1) & (read_below(ids, draft_step, at, vocab) >= 0)
            at, depth = tl.where(alive, parent, -1), tl.where(alive, depth + 1, 0)

        lane, path, at = tl.arange(0, RUN), tl.full((RUN,), -1, tl.int32), own
        for up in range(depth):
            path = tl.where(lane == depth - 1 - up, tl.load(ids + at * draft_step), path)
            at = tl.load(above + at * parent_step)
        tl.store(earlier + row * max_drafts + lane, path, mask=lane < max_drafts)
