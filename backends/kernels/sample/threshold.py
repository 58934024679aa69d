"""Raising each row's floor to the exact threshold of its top-k and top-p."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..common.blocks import load_logits, needs_job_loop, own_jobs
from ..common.launch import Runtime, kernel, matrix
from ..common.scalars import BANNED, LARGEST, TILE, just_below, row_of
from . import plans as fields
from .cutoff import search
from .gather import Gathered
from .plans import GATHERED, IN_PLACE, PARTS, SETTLED, plan_of, read_int
from .summary import Rows, summary_of, tiles_in

# The maxima of this many blocks are held in registers. In a longer row, several blocks share a lane.
_BLOCK_LANES = constexpr(128)


def find_thresholds(
    runtime: Runtime, rows: Rows, summary: Tensor, plans: Tensor, gathered: Gathered
) -> tuple[Tensor, Tensor]:
    """Each row's threshold and its route. The route is SETTLED too if the token from the triage stands."""
    thresholds, routes = runtime.empty(torch.float32, rows.size), runtime.empty(torch.int32, rows.size)
    runtime.launch_rows(
        _cut,
        rows.size,
        logits=matrix(rows.logits),
        summaries=summary,
        plans=plans,
        buffers=gathered.buffers,
        buffer_stride=gathered.buffer_stride,
        masses_below=gathered.masses_below,
        thresholds=thresholds,
        routes=routes,
        GROUP=runtime.search_group,
        LOOPS=needs_job_loop(runtime, rows.size),
    )
    return thresholds, routes


@triton.jit
def _block_maxima(summary: tensor, tiles: tensor, ROW_TILES: constexpr) -> tensor:
    maxima = tl.full((_BLOCK_LANES,), BANNED, tl.float32)
    for first in range(0, tiles, _BLOCK_LANES * ROW_TILES):
        tile = first + tl.arange(0, _BLOCK_LANES * ROW_TILES)
        top = tl.load(summary + tile, mask=tile < tiles, other=BANNED)
        maxima = tl.maximum(maxima, tl.max(tl.reshape(top, (_BLOCK_LANES, ROW_TILES)), axis=1))
    return maxima


@triton.jit
def _load_if_above(
    source: tensor,
    size: tensor,
    maxima: tensor,
    block: tensor,
    low: tensor,
    ROW_TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tuple[tensor, tensor]:
    """A LOAD for `search` that skips a block whose maximum is not above `low`."""
    relevant = (
        tl.max(tl.where(tl.arange(0, _BLOCK_LANES) == tl.cast(block, tl.int32) % _BLOCK_LANES, maxima, BANNED)) > low
    )
    x = tl.full((ROW_TILES * TILE // GROUP, GROUP), BANNED, tl.float32)
    if relevant:
        x = load_logits(source, size, block * (ROW_TILES * TILE), ROW_TILES, GROUP, SIMT)
    return x, relevant


@triton.jit
def _load_held(
    held: tensor,
    size: tensor,
    unused: tensor,
    block: tensor,
    low: tensor,
    ROW_TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tuple[tensor, tensor]:
    """A LOAD for `search` whose only block is in registers already."""
    return held, size > 0


@triton.jit
def _hold_largest(buffer: tensor, size: tensor, ROW_TILES: constexpr, GROUP: constexpr) -> tuple[tensor, tensor]:
    """Fold a buffer into one block, in which each lane keeps the four largest values that pass through it.

    Also returns the largest value that was dropped. The block holds every value above that one.
    """
    lane = tl.arange(0, ROW_TILES * TILE // 4)
    a = tl.full(lane.shape, BANNED, tl.float32)
    b, c, d, dropped = a, a, a, a
    for first in range(0, size, ROW_TILES * TILE // 4):
        x = tl.load(buffer + first + lane, mask=first + lane < size, other=BANNED)
        a, x = tl.maximum(a, x), tl.minimum(a, x)
        b, x = tl.maximum(b, x), tl.minimum(b, x)
        c, x = tl.maximum(c, x), tl.minimum(c, x)
        d, x = tl.maximum(d, x), tl.minimum(d, x)
        dropped = tl.maximum(dropped, x)
    rank = tl.arange(0, 4)[:, None]
    held = tl.where(rank < 2, tl.where(rank == 0, a[None, :], b[None, :]), tl.where(rank == 2, c[None, :], d[None, :]))
    return tl.reshape(held, (ROW_TILES * TILE // GROUP, GROUP)), tl.max(dropped)


@kernel()
def _cut(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    summaries: tensor,
    plans: tensor,
    buffers: tensor,
    buffer_stride: tensor,
    masses_below: tensor,
    thresholds: tensor,
    routes: tensor,
    ROW_TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    LOOPS: constexpr,
) -> None:
    end, step = own_jobs(jobs, LOOPS)
    for row in range(tl.program_id(0), end, step):
        plan = plan_of(plans, row)
        route, threshold, total = read_int(plan, fields.ROUTE), tl.load(plan + fields.FLOOR), 0.0
        if route != SETTLED:
            total = tl.load(plan + fields.TOTAL)
        if total > 0:
            below = tl.sum(tl.load(masses_below + row * PARTS + tl.arange(0, PARTS)))
            route = tl.where(below > tl.load(plan + fields.EXCESS), SETTLED, route)
        if route != SETTLED:
            best, temperature = tl.load(plan + fields.BEST), tl.load(plan + fields.TEMPERATURE)
            k, p = read_int(plan, fields.TOP_K), tl.load(plan + fields.TOP_P)
            # No cut separates the logits that tie with the best one.
            searching = ((k > 0) | (p < 1)) & (threshold < just_below(best))
            buffer, size = row_of(buffers, buffer_stride, row), vocab
            if searching & (route == GATHERED):
                size = read_int(plan, fields.NUM_TILES) * TILE
                held, dropped = _hold_largest(buffer, size, ROW_TILES, GROUP)
                above_dropped = tl.sum(tl.sum(tl.where(held > dropped, 1.0, 0.0), axis=1))
                if (dropped <= threshold) | ((k > 0) & (above_dropped >= k)):
                    threshold = search(
                        _load_held, held, size, 0, 1, tl.maximum(threshold, dropped),
                        best, temperature, k, p, ROW_TILES, GROUP, SIMT, total,
                    )  # fmt: skip
                    searching = False
            if searching:
                maxima, blocks = tl.full((_BLOCK_LANES,), LARGEST, tl.float32), tl.cdiv(size, ROW_TILES * TILE)
                if route != GATHERED:
                    maxima = _block_maxima(summary_of(summaries, vocab, row), tiles_in(vocab), ROW_TILES)
                if route == IN_PLACE:
                    threshold = search(
                        _load_if_above, row_of(logits, stride, row), size, maxima, blocks, threshold,
                        best, temperature, k, p, ROW_TILES, GROUP, SIMT, total,
                    )  # fmt: skip
                else:
                    threshold = search(
                        _load_if_above, buffer, size, maxima, blocks, threshold,
                        best, temperature, k, p, ROW_TILES, GROUP, SIMT, total,
                    )  # fmt: skip
        tl.store(thresholds + row, threshold)
        tl.store(routes + row, route)
