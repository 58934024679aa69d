"""The draw with a watermark's noise. It follows the usual draw, and replaces the token of each marked row.

This noise belongs to single tokens, so every tile that reaches into the row's interval is opened, unless it is too
light to win with any noise. One job races the tiles of each block, a span at a time. A second kernel compares the
blocks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import marks as definition

from ..common.blocks import groups_from, job_block, needs_job_loop, own_jobs
from ..common.launch import Kernel, Runtime, as_words, kernel, tile_count
from ..common.marks import race, read_mark
from ..common.scalars import BANNED, LARGEST, TILE, larger, read_below, read_temperature, row_of, smaller, weight
from .processed import Processed, load_processed, read_interval
from .summary import Rows, summary_of, tiles_in

#: The tiles of a job, and of a span.
BLOCK, SPAN = constexpr(32), constexpr(8)
# The longest row has this many blocks.
_MOST_BLOCKS = constexpr(256)
_NOISE_RANGE = constexpr(definition.NOISE_RANGE)


def empty_leaders(runtime: Runtime, races: int, vocab: int) -> Tensor:
    """For each race and block: the three results of `race`."""
    return runtime.empty(torch.float32, races, 3, -(-tile_count(vocab) // BLOCK.value))


def launch_race(runtime: Runtime, each_block: Kernel, leaders: Tensor, *groups: object, **named: object) -> None:
    jobs, warps = leaders.shape[0] * leaders.shape[2], runtime.block_warps
    runtime.roomy().launch(
        each_block, jobs, *groups, leaders=leaders, warps=warps, LOOPS=needs_job_loop(runtime, jobs), **named
    )


def draw_marked(
    runtime: Runtime, rows: Rows, summary: Tensor, processed: Processed, marks: Tensor, tokens: Tensor
) -> None:
    """`tokens` holds the usual draws. The intervals in `processed` must be exact."""
    leaders, own = empty_leaders(runtime, rows.size, rows.vocab), {"marks": marks, "mark_stride": marks.stride(0)}
    launch_race(runtime, _race_block, leaders, rows, processed, own, summaries=summary, sampled=as_words(tokens))
    runtime.launch_rows(
        _take_winners,
        rows.size,
        leaders=leaders,
        vocab=rows.vocab,
        slots=rows.slots,
        slot_step=rows.slot_step,
        num_slots=rows.num_slots,
        temperature=rows.temperature,
        scaled=rows.scaled,
        tokens=tokens,
    )


@triton.jit
def next_span(waiting: tensor, start: tensor, vocab: tensor) -> tuple[tensor, tensor, tensor]:
    """For the span from the tile `start` on: its first token, the end of its last waiting tile, and the next start.

    `waiting` holds the numbers of the block's tiles that must be opened, as floats, and LARGEST for the others.
    """
    is_inside = waiting < start + SPAN
    end = (tl.max(tl.where(is_inside, waiting, 0.0)).to(tl.int32) + 1) * TILE
    return start.to(tl.int32) * TILE, smaller(end, vocab), tl.min(tl.where(is_inside, LARGEST, waiting))


@triton.jit
def store_leader(
    leaders: tensor, vocab: tensor, number: tensor, first: tensor, maximum: tensor, lead: tensor, winner: tensor
) -> None:
    blocks = tl.cdiv(vocab, BLOCK * TILE)
    own = row_of(leaders, 3 * blocks, number) + first // (BLOCK * TILE)
    tl.store(own, maximum)
    tl.store(own + blocks, lead)
    tl.store(own + 2 * blocks, winner)


@triton.jit
def winner_of(leaders: tensor, vocab: tensor, number: tensor, temperature: tensor) -> tensor:
    """The token that beats the leaders of all other blocks, or -1 if no block has one."""
    blocks, block = tl.cdiv(vocab, BLOCK * TILE), tl.arange(0, _MOST_BLOCKS)
    own = row_of(leaders, 3 * blocks, number) + block
    maxima, leads = (
        tl.load(own, mask=block < blocks, other=-LARGEST),
        tl.load(own + blocks, mask=block < blocks, other=0.0),
    )
    winners = tl.load(own + 2 * blocks, mask=block < blocks, other=-1.0)
    scores = leads * weight(maxima, tl.max(maxima), temperature)
    return tl.min(tl.where(scores == tl.max(scores), winners, LARGEST)).to(tl.int32)


@kernel()
def _race_block(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    scaled: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    counts_stride: tensor,
    lows: tensor,
    highs: tensor,
    only_tokens: tensor,
    marks: tensor,
    mark_stride: tensor,
    summaries: tensor,
    sampled: tensor,
    leaders: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
    LOOPS: constexpr,
) -> None:
    jobs_end, jobs_step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), jobs_end, jobs_step):
        row, first = job_block(job, vocab, BLOCK)
        slot, usual = read_below(slots, slot_step, row, num_slots), tl.load(sampled + 2 * row)
        is_marked, is_vllm, key_low, key_high, c0, c1, c2 = read_mark(row_of(marks, mark_stride, row))
        low, high, only = read_interval(lows, highs, only_tokens, row, True)
        maximum, lead, winner = tl.full((), -LARGEST, tl.float32), 0.0, -1.0
        if is_marked & (usual >= 0) & (only < 0):
            row_temperature, _ = read_temperature(temperature, larger(slot, 0), scaled, False)
            summary, tile = summary_of(summaries, vocab, row), first // TILE + tl.arange(0, BLOCK)
            top = tl.load(summary + tile, mask=tile < tiles_in(vocab), other=BANNED)
            # The best logit in the usual token's tile is kept, unless it is above the interval.
            kept = tl.load(summary + larger(usual, 0) // TILE)
            floor = tl.where(kept <= high, kept - row_temperature * _NOISE_RANGE, BANNED)
            waiting = tl.where((top > low) & (top >= floor), tile.to(tl.float32), LARGEST)
            start = tl.min(waiting)
            while start < LARGEST:
                begin, end, start = next_span(waiting, start, vocab)
                x = load_processed(
                    row_of(logits, stride, row), end, begin, groups_from(begin, SPAN, GROUP), records, record_stride,
                    mask, seen, counts, counts_stride, row, slot, low, high, only, True, GROUP, SIMT, CAPPED,
                )  # fmt: skip
                maximum, lead, winner = race(
                    tl.reshape(x, (SPAN * TILE,)), begin, row_temperature, maximum, lead, winner,
                    is_vllm, key_low, key_high, c0, c1, c2, UNSIGNED, JOIN,
                )  # fmt: skip
        store_leader(leaders, vocab, row, first, maximum, lead, winner)


@kernel()
def _take_winners(
    jobs: tensor,
    leaders: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    scaled: tensor,
    tokens: tensor,
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            row_temperature, _ = read_temperature(temperature, larger(slot, 0), scaled, False)
            token = winner_of(leaders, vocab, row, row_temperature)
            if token >= 0:
                tl.store(tokens + row, token.to(tl.int64))
