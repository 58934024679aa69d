"""Which drafts come before each row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import tensors

from .launch import Plan, index, index_matrix, kernel
from .scalars import clamp, read_below, read_index, row_of

# Lanes enough for a request's drafts and one token more.
RUN = constexpr(triton.next_power_of_2(tensors.MAX_DRAFTS + 1))
_SEARCH = constexpr(256)


class Earlier(NamedTuple):
    """The drafts before each row, as kernel arguments: int32 [N, S] padded with -1, and S."""

    earlier: Tensor
    max_drafts: int


def earlier_drafts(
    plan: Plan, logits: Tensor, drafts: Tensor | None, row_starts: Tensor | None, dummy: Tensor
) -> Earlier:
    """With no drafts, the int32 dummy and 0."""
    if drafts is None or row_starts is None or drafts.numel() == 0:
        return Earlier(dummy, 0)
    (rows, vocab), (requests, max_drafts) = logits.shape, drafts.shape
    earlier = plan.empty(torch.int32, rows, max_drafts)
    plan.launch(
        _list_earlier,
        rows,
        vocab=vocab,
        drafts=index_matrix(drafts),
        starts=index(row_starts),
        requests=requests,
        earlier=earlier,
    )
    return Earlier(earlier, max_drafts)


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
        begun = 0
        for first in range(0, requests, _SEARCH):
            at = first + tl.arange(0, _SEARCH)
            begins = read_index(starts, start_step, tl.minimum(at, requests))
            begun += tl.sum(((at < requests) & (begins <= row)).to(tl.int32))
        request = tl.maximum(begun - 1, 0)
        start, owned = request_rows(starts, start_step, request, jobs)
        run, lane = load_run(drafts, draft_step, draft_stride, max_drafts, request, vocab), tl.arange(0, RUN)
        before = tl.where(row < start + owned, row - start, 0)
        tl.store(earlier + row * max_drafts + lane, tl.where(lane < before, run, -1), mask=lane < max_drafts)
