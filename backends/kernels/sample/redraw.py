"""The draw among the tokens above the exact threshold, for the rows that the triage did not settle."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..common.blocks import by_tile, needs_job_loop, open_tile, own_jobs
from ..common.launch import Runtime, kernel
from ..common.noise import exponential, read_key, uniform_at
from ..common.scalars import BANNED, LARGEST, MAX_INT, TILE, read_index, row_of, weight
from . import plans as fields
from .gather import Gathered
from .picks import Draws, leading_tile, pick_in_tile
from .plans import GATHERED, IN_PLACE, SETTLED, plan_of, read_int
from .summary import Rows, summary_of, tiles_in


def redraw(
    runtime: Runtime,
    rows: Rows,
    summary: Tensor,
    plans: Tensor,
    gathered: Gathered,
    thresholds: Tensor,
    routes: Tensor,
    draws: Draws,
    tokens: Tensor,
) -> None:
    """Replaces the entries of `tokens` for the rows that are not settled."""
    runtime.launch_rows(
        _draw,
        rows.size,
        rows.logits_and_slots,
        summaries=summary,
        plans=plans,
        buffers=gathered.buffers,
        buffer_stride=gathered.buffer_stride,
        tile_lists=gathered.tile_lists,
        tile_list_stride=gathered.tile_list_stride,
        thresholds=thresholds,
        routes=routes,
        seeds=draws.seeds,
        positions=draws.positions,
        position_step=draws.position_step,
        stream=draws.stream,
        tokens=tokens,
        LOOPS=needs_job_loop(runtime, rows.size),
    )


@triton.jit
def _pick_gathered_tile(
    buffer: tensor,
    tile_list: tensor,
    count: tensor,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    key_low: tensor,
    key_high: tensor,
    position: tensor,
    stream: tensor,
    ROW_TILES: constexpr,
    UNSIGNED: constexpr,
) -> tuple[tensor, tensor]:
    """The winning tile and its logits, found by weighing every tile of a compact buffer."""
    winner, lead = 0, 0.0
    for first in range(0, count, ROW_TILES):
        place, at = first + tl.arange(0, ROW_TILES), first * TILE + tl.arange(0, ROW_TILES * TILE)
        x = by_tile(tl.load(buffer + at, mask=at < count * TILE, other=BANNED))
        tile = tl.load(tile_list + place, mask=place < count, other=0)
        mass = tl.sum(tl.where(x > threshold, weight(x, best, temperature), 0.0), axis=1)
        score = mass / exponential(uniform_at(key_low, key_high, position, stream, tile, UNSIGNED))
        highest = tl.max(score)
        winner = tl.where(highest > lead, tl.min(tl.where(score == highest, place, MAX_INT)), winner)
        lead = tl.maximum(lead, highest)
    return tl.load(tile_list + winner), tl.load(buffer + winner * TILE + tl.arange(0, TILE))


@triton.jit
def _pick_tile_by_bounds(
    row: tensor,
    copy: tensor,
    in_place: tensor,
    vocab: tensor,
    summary: tensor,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    key_low: tensor,
    key_high: tensor,
    position: tensor,
    stream: tensor,
    CHUNK: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> tuple[tensor, tensor]:
    """The winning tile and its logits, from a whole row or its copy.

    A cut only takes mass away, so the summary bounds each tile's score from above. Tiles are opened in the order of
    their bounds, until one beats the next bound.
    """
    winner, x, score = 0, tl.full((TILE,), BANNED, tl.float32), 0.0
    tile, bound, runner_up = -1, tl.full((), LARGEST, tl.float32), 1.0
    while runner_up > score:
        # This changes nothing, but Ascend's compiler crashes on a loop that carries a value only for its condition.
        bound = tl.maximum(bound, runner_up)
        tile, bound, runner_up = leading_tile(
            summary, tiles_in(vocab), threshold, best, temperature, bound, tile,
            key_low, key_high, position, stream, CHUNK, UNSIGNED, JOIN,
        )  # fmt: skip
        if in_place:  # noqa: SIM108  The two have different dtypes, and only one may be read.
            opened = open_tile(row, vocab, tile)
        else:
            opened = open_tile(copy, vocab, tile)
        weights = weight(opened, best, temperature)
        tile_noise = tl.sum(weights) / bound
        actual = tl.sum(tl.where(opened > threshold, weights, 0.0)) / tile_noise
        wins = actual > score
        winner, x, score = tl.where(wins, tile, winner), tl.where(wins, opened, x), tl.maximum(score, actual)
    return winner, x


@kernel()
def _draw(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    summaries: tensor,
    plans: tensor,
    buffers: tensor,
    buffer_stride: tensor,
    tile_lists: tensor,
    tile_list_stride: tensor,
    thresholds: tensor,
    routes: tensor,
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    stream: tensor,
    tokens: tensor,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
    LOOPS: constexpr,
) -> None:
    end, step = own_jobs(jobs, LOOPS)
    for row in range(tl.program_id(0), end, step):
        route = tl.load(routes + row)
        if route != SETTLED:
            plan, buffer = plan_of(plans, row), row_of(buffers, buffer_stride, row)
            best, temperature = tl.load(plan + fields.BEST), tl.load(plan + fields.TEMPERATURE)
            threshold = tl.load(thresholds + row)
            low, high, position = read_key(seeds, read_index(slots, slot_step, row), positions, position_step, row)
            if route == GATHERED:
                tile, x = _pick_gathered_tile(
                    buffer, row_of(tile_lists, tile_list_stride, row), read_int(plan, fields.NUM_TILES),
                    threshold, best, temperature, low, high, position, stream, ROW_TILES, UNSIGNED,
                )  # fmt: skip
            else:
                tile, x = _pick_tile_by_bounds(
                    row_of(logits, stride, row), buffer, route == IN_PLACE, vocab, summary_of(summaries, vocab, row),
                    threshold, best, temperature, low, high, position, stream, CHUNK, UNSIGNED, JOIN,
                )  # fmt: skip
            weights = tl.where(x > threshold, weight(x, best, temperature), 0.0)
            token = pick_in_tile(weights, tile, low, high, position, stream, UNSIGNED, JOIN)
            tl.store(tokens + row, token.to(tl.int64))
