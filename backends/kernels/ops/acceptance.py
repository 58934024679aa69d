"""Token-only drafts: accept them while they equal the draw."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ...collect import implements
from ..common.drafts import RUN, links, load_run, read_parent, request_of, request_rows
from ..common.launch import Runtime, index, index_matrix, kernel
from ..common.scalars import MAX_VOCAB, read_below, row_of


@implements
def accept_drafts(runtime: Runtime, sampled: Tensor, drafts: Tensor, row_starts: Tensor) -> tuple[Tensor, Tensor]:
    tokens, num_tokens = empty_runs(runtime, drafts)
    runtime.launch(
        _accept_equal,
        drafts.shape[0],
        sampled=index(sampled),
        num_rows=sampled.shape[0],
        drafts=index_matrix(drafts),
        starts=index(row_starts),
        tokens=tokens,
        num_tokens=num_tokens,
    )
    return tokens, num_tokens


@implements
def accept_tree(
    runtime: Runtime, sampled: Tensor, drafts: Tensor, row_starts: Tensor, parents: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, num_tokens = empty_runs(runtime, drafts)
    rows = runtime.empty(torch.int64, *tokens.shape)
    runtime.launch(
        _follow_draws,
        drafts.shape[0],
        links(parents),
        sampled=index(sampled),
        num_rows=sampled.shape[0],
        drafts=index_matrix(drafts),
        starts=index(row_starts),
        tokens=tokens,
        num_tokens=num_tokens,
        rows=rows,
    )
    return tokens, num_tokens, rows


def empty_runs(runtime: Runtime, drafts: Tensor) -> tuple[Tensor, Tensor]:
    requests, max_drafts = drafts.shape
    return runtime.empty(torch.int64, requests, max_drafts + 1), runtime.empty(torch.int32, requests)


@triton.jit
def store_run(
    tokens: tensor, num_tokens: tensor, request: tensor, max_drafts: tensor, run: tensor, accepted: tensor, last: tensor
) -> None:
    """A request's accepted drafts and then its last token, unless that is -1."""
    lane = tl.arange(0, RUN)
    emitted = tl.where(lane < accepted, run, tl.where(lane == accepted, last, -1))
    tl.store(tokens + request * (max_drafts + 1) + lane, emitted.to(tl.int64), mask=lane <= max_drafts)
    tl.store(num_tokens + request, accepted + tl.where(last >= 0, 1, 0))


@kernel()
def _accept_equal(
    jobs: tensor,
    sampled: tensor,
    sampled_step: tensor,
    num_rows: tensor,
    drafts: tensor,
    draft_step: tensor,
    draft_stride: tensor,
    max_drafts: tensor,
    starts: tensor,
    start_step: tensor,
    tokens: tensor,
    num_tokens: tensor,
) -> None:
    for request in range(tl.program_id(0), jobs, tl.num_programs(0)):
        start, owned = request_rows(starts, start_step, request, num_rows)
        run, lane = load_run(drafts, draft_step, draft_stride, max_drafts, request, MAX_VOCAB), tl.arange(0, RUN)
        accepted, last = 0, -1
        if owned > 0:
            drawn = read_below(sampled, sampled_step, start + tl.minimum(lane, owned - 1), MAX_VOCAB)
            accepted = tl.min(tl.where((run >= 0) & (run == drawn), owned - 1, tl.minimum(lane, owned - 1)))
            last = tl.max(tl.where(lane == accepted, drawn, -1))
        store_run(tokens, num_tokens, request, max_drafts, run, accepted, last)


@kernel()
def _follow_draws(
    jobs: tensor,
    sampled: tensor,
    sampled_step: tensor,
    num_rows: tensor,
    drafts: tensor,
    draft_step: tensor,
    draft_stride: tensor,
    max_drafts: tensor,
    parents: tensor,
    parent_step: tensor,
    parent_stride: tensor,
    starts: tensor,
    start_step: tensor,
    tokens: tensor,
    num_tokens: tensor,
    rows: tensor,
) -> None:
    for request in range(tl.program_id(0), jobs, tl.num_programs(0)):
        start, owned = request_rows(starts, start_step, request, num_rows)
        lane = tl.arange(0, RUN // 2)  # One for each draft.
        ids, above = tl.full(lane.shape, -1, tl.int32), tl.full(lane.shape, -2, tl.int32)
        if max_drafts > 0:
            at = tl.minimum(lane, max_drafts - 1)
            ids = read_below(row_of(drafts, draft_stride * draft_step, request), draft_step, at, MAX_VOCAB)
            above = read_parent(row_of(parents, parent_stride * parent_step, request), parent_step, at)
        ids = tl.where(lane < tl.minimum(owned - 1, max_drafts), ids, -1)

        first = request * (max_drafts + 1)
        count, node = 0, tl.where(owned > 0, 0, RUN)
        while node < RUN:
            token = read_below(sampled, sampled_step, start + node, MAX_VOCAB)
            if token >= 0:
                tl.store(tokens + first + count, token.to(tl.int64))
                tl.store(rows + first + count, (start + node).to(tl.int64))
                count += 1
            node = tl.min(tl.where((above == node - 1) & (ids == token) & (token >= 0), lane, RUN)) + 1
        place = tl.arange(0, RUN)
        unused = (place >= count) & (place <= max_drafts)
        tl.store(tokens + first + place, tl.full((RUN,), -1, tl.int64), mask=unused)
        tl.store(rows + first + place, tl.full((RUN,), -1, tl.int64), mask=unused)
        tl.store(num_tokens + request, count)


def tokens_by_row(runtime: Runtime, runs: Tensor, row_starts: Tensor, num_rows: int) -> Tensor:
    """Turn each request's run of tokens into the token that each row gave, or -1."""
    tokens, (requests, width) = runtime.empty(torch.int64, num_rows), runs.shape
    starts = {"starts": index(row_starts), "requests": requests}
    runtime.launch(_spread_runs, num_rows, starts, runs=runs, width=width, tokens=tokens)
    return tokens


@kernel()
def _spread_runs(
    jobs: tensor, starts: tensor, start_step: tensor, requests: tensor, runs: tensor, width: tensor, tokens: tensor
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        token = tl.full((), -1, tl.int64)
        if requests > 0:
            request = request_of(starts, start_step, requests, row)
            start, owned = request_rows(starts, start_step, request, jobs)
            if (row >= start) & (row - start < tl.minimum(owned, width)):
                token = tl.load(runs + request * width + (row - start))
        tl.store(tokens + row, token)
