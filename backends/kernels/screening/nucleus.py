"""Screening the rows whose only cut is top-p, in a fixed number of launches.

Such a row is *open* from when it gets its level until its draw has been checked. The tokens above that level are
settled. The ordinary cut then finds the lowest and the highest threshold that top-p can have, and the row takes the
whole product unless every threshold between them gives the same token. "What gets computed" in docs/output-layer.md has
the proof. The level affects only the cost.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import stream

from ..common.blocks import open_tile, own_jobs
from ..common.launch import Runtime, kernel
from ..common.noise import exponential, read_key, uniform
from ..common.scalars import BANNED, LARGEST, TILE, clean, larger, read_below, read_temperature, row_of, smaller
from ..sample.draw import Cuts
from ..sample.picks import Draws
from ..sample.plans import INTERVALS, ONLY_CUT_ROWS
from ..sample.summary import Rows
from .candidates import NO_TOKEN, SPARE, tile_scores
from .products import BLOCK, ROWS, SCREENED, WHOLE, job_rows
from .ranges import PLAN, SHARE, TEMPERATURE, summarize_block, summary_at

_DRAW_STREAM, _LANES = constexpr(stream.DRAW_STREAM), constexpr(256)
#: Each share is moved outwards by this much of the row's mass, which covers the rounding of our cut and of `sample`'s.
_SHARE_SPARE = constexpr(2e-4)
#: Settling a token costs 1 / V of the whole product. Leaving it unsettled risks all of that product, with a chance near
#: the token's probability. So the level is where a token has at most this many times 1 / V.
_WORTH_SETTLING = constexpr(1.0)
#: The nucleus must lie above the level, so that number is also at most this many times 1 - p.
_TAIL_FACTOR = constexpr(16.0)
#: A row gives up at once if its cost and its risk may add up to this share of the whole product.
_TOO_FLAT = constexpr(0.8)


class OpenRows(NamedTuple):
    """An entry for each row, as kernel arguments. A row that is not open has -1 in the first two."""

    open_slots: Tensor
    #: The row's own number, which serves as its slot in the tables that follow.
    open_rows: Tensor
    cut_temperatures: Tensor
    draw_temperatures: Tensor
    #: A threshold that keeps every token, and one that keeps only settled ones.
    below_all: Tensor
    below_settled: Tensor

    @classmethod
    def empty(cls, runtime: Runtime, rows: int) -> "OpenRows":
        return cls._make(runtime.empty(dtype, rows) for dtype in 2 * [torch.int32] + 4 * [torch.float32])


def thresholds(runtime: Runtime, mixture: Tensor, opened: OpenRows, shares: dict[str, Tensor]) -> dict[str, Tensor]:
    """Top-p's threshold in each open row, for each of the two tables of shares."""
    rows = Rows.of(mixture, opened.open_rows, opened.cut_temperatures)
    summary, wanted = runtime.summarize(runtime, rows), INTERVALS.value | ONLY_CUT_ROWS.value
    lows, highs = (
        runtime.cut_and_draw(runtime, rows, summary, None, Cuts.of(rows, top_p=p), Draws.none(rows.slots), wanted).lows
        for p in (shares["most"], shares["least"])
    )
    return {"lows": lows, "highs": highs}


@triton.jit
def _best(tops: tensor, tiles: tensor) -> tensor:
    best = tl.full((), BANNED, tl.float32)
    for first in range(0, 2 * tiles, _LANES):
        at = first + tl.arange(0, _LANES)
        best = larger(best, tl.max(tl.load(tops + at, mask=at < 2 * tiles, other=BANNED)))
    return best


@triton.jit
def _mass(tops: tensor, tiles: tensor, best: tensor, temperature: tensor, most: tensor) -> tensor:
    """The mass at one end of a summary, relative to `best`. No tile counts for more than the exponential of `most`."""
    masses = tl.zeros((_LANES,), tl.float32)
    for first in range(0, tiles, _LANES):
        masses += tl.exp(tl.minimum(tile_scores(tops, tiles, first + tl.arange(0, _LANES), best, temperature), most))
    return tl.sum(masses)


@triton.jit
def _log(x: tensor) -> tensor:
    return tl.max(tl.log(tl.zeros((8,), tl.float32) + x))


@kernel()
def open_nuclei(
    jobs: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    routes: tensor,
    plans: tensor,
    summaries: tensor,
    levels: tensor,
    open_slots: tensor,
    open_rows: tensor,
    cut_temperatures: tensor,
    draw_temperatures: tensor,
    below_all: tensor,
    below_settled: tensor,
) -> None:
    """Replace the levels that `find_levels` gave these rows. It leaves nothing unsettled if no lower end is finite."""
    tiles = (vocab + (TILE - 1)) // TILE
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot, p = tl.full((), -1, tl.int32), tl.full((), 1.0, tl.float32)
        cut_at, draw_at, level = p, p, tl.full((), NO_TOKEN, tl.float32)
        if tl.load(routes + row) == SCREENED:
            p = tl.load(plans + row * PLAN + SHARE)
        if p < 1:
            uppers = row_of(summaries, 8 * tiles, row)
            best = _best(uppers + 4 * tiles, tiles)
            if best > BANNED:
                slot, cut_at = read_below(slots, slot_step, row, num_slots), tl.load(plans + row * PLAN + TEMPERATURE)
                draw_at, _ = read_temperature(temperature, slot, 0, False)
                worth = smaller((1 - p) * _TAIL_FACTOR, _WORTH_SETTLING)
                limit = worth * _mass(uppers + 4 * tiles, tiles, best, cut_at, LARGEST)
                depth = _log(limit / vocab)
                cost = _mass(uppers, tiles, best, cut_at, _log(limit * TILE / vocab))
                level = larger(best + smaller(depth, 0.0) * cut_at, -LARGEST)
                is_flat = cost >= _TOO_FLAT * limit
                slot, level = tl.where(is_flat, -1, slot), tl.where(is_flat, NO_TOKEN, level)
                tl.store(routes + row, tl.where(is_flat, WHOLE, SCREENED))
                own = row_of(levels, tiles, row)
                for first in range(0, tiles, _LANES):
                    tile = first + tl.arange(0, _LANES)
                    tl.store(own + tile, tl.zeros((_LANES,), tl.float32) + level, mask=tile < tiles)
        tl.store(open_slots + row, slot)
        tl.store(open_rows + row, tl.where(slot >= 0, row, -1))
        tl.store(cut_temperatures + row, cut_at)
        tl.store(draw_temperatures + row, draw_at)
        tl.store(below_all + row, BANNED)
        tl.store(below_settled + row, level)


@kernel("logits", "stride", "vocab", "uppers")
def copy_open_rows(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    num_rows: tensor,
    open_rows: tensor,
    uppers: tensor,
    LOOPS: constexpr,
) -> None:
    """Copy the mixture for the edits to change. The rows that share a job with an open one are copied too."""
    row = tl.arange(0, ROWS)
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        block, first_row, count = job_rows(job, num_rows)
        if tl.max(tl.load(open_rows + first_row + row, mask=row < count, other=-1)) >= 0:
            token = block * BLOCK + tl.arange(0, BLOCK)
            present = (row < count)[:, None] & (token < vocab)[None, :]
            x = tl.load(row_of(logits, stride, first_row + row[:, None]) + token[None, :], mask=present, other=BANNED)
            tl.store(row_of(uppers, vocab, first_row + row[:, None]) + token[None, :], x, mask=present)


@kernel("mixture", "stride", "vocab")
def weigh_above(
    jobs: tensor,
    mixture: tensor,
    stride: tensor,
    vocab: tensor,
    num_rows: tensor,
    open_rows: tensor,
    temperatures: tensor,
    lows: tensor,
    highs: tensor,
    summaries: tensor,
    masses: tensor,
    LOOPS: constexpr,
) -> None:
    """Fill `masses` like a summary. Its upper ends are the tokens above `lows`, and its lower ones those above `highs`.

    A block is read only if the `summaries` of the ranges show that it can reach the low threshold.
    """
    row = tl.arange(0, ROWS)
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        block, first_row, count = job_rows(job, num_rows)
        is_open = tl.load(open_rows + first_row + row, mask=row < count, other=-1) >= 0
        if tl.max(is_open.to(tl.int32)) != 0:
            low = tl.where(is_open, tl.load(lows + first_row + row, mask=row < count, other=0.0), NO_TOKEN)
            high = tl.where(is_open, tl.load(highs + first_row + row, mask=row < count, other=0.0), NO_TOKEN)
            temperature = tl.load(temperatures + first_row + row, mask=row < count, other=1.0)[:, None]
            tops, _ = summary_at(summaries, vocab, first_row + tl.minimum(row, count - 1), block)
            read = count * tl.max((tl.load(tops) > low).to(tl.int32))
            token = block * BLOCK + tl.arange(0, BLOCK)
            sources = row_of(mixture, stride, first_row + row[:, None]) + token[None, :]
            x = clean(tl.load(sources, mask=(row < read)[:, None] & (token < vocab)[None, :], other=BANNED))
            entries, plane = summary_at(masses, vocab, first_row + row, block)
            above_low, above_high = tl.where(x > low[:, None], x, BANNED), tl.where(x > high[:, None], x, BANNED)
            summarize_block(entries, plane, above_low, token < vocab, temperature, row < count)
            summarize_block(entries + 2 * plane, plane, above_high, token < vocab, temperature, row < count)


@kernel()
def find_shares(
    jobs: tensor,
    vocab: tensor,
    routes: tensor,
    plans: tensor,
    open_rows: tensor,
    masses: tensor,
    most: tensor,
    least: tensor,
) -> None:
    """Find the most and the least that top-p can keep, as shares of the mixture's mass.

    `masses` has all of the mixture, and its part above the level. If that part is too small to hold the nucleus, the
    row takes the whole product.
    """
    tiles = (vocab + (TILE - 1)) // TILE
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        p, settled = tl.full((), 0.0, tl.float32), tl.full((), 1.0, tl.float32)
        if tl.load(open_rows + row) >= 0:
            own, temperature = row_of(masses, 8 * tiles, row), tl.load(plans + row * PLAN + TEMPERATURE)
            best, p = larger(_best(own, tiles), -LARGEST), larger(tl.load(plans + row * PLAN + SHARE), 0.0)
            total = larger(_mass(own, tiles, best, temperature, LARGEST), 0.5)
            settled = smaller(_mass(own + 4 * tiles, tiles, best, temperature, LARGEST) / total, 1.0)
            holds_nucleus = settled > p + 2 * _SHARE_SPARE
            tl.store(routes + row, tl.where(holds_nucleus, SCREENED, WHOLE))
            p = tl.where(holds_nucleus, p, 0.0)
        tl.store(most + row, p + _SHARE_SPARE)
        tl.store(least + row, larger(p * settled - _SHARE_SPARE, 0.0))


@kernel()
def check_draws(
    jobs: tensor,
    mixture: tensor,
    stride: tensor,
    vocab: tensor,
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    routes: tensor,
    open_slots: tensor,
    draw_temperatures: tensor,
    lows: tensor,
    highs: tensor,
    masses: tensor,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> None:
    """Send a row to the whole product if a token between its two thresholds can change the tile or the token."""
    tiles = (vocab + (TILE - 1)) // TILE
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot = tl.load(open_slots + row)
        if slot >= 0:
            key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
            own, temperature = row_of(masses, 8 * tiles, row), tl.load(draw_temperatures + row)
            best, lead = larger(_best(own, tiles), -LARGEST), tl.full((), BANNED, tl.float32)
            contenders, winner = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
            # The first sweep finds the best score that is sure, and the second the tiles that can come near it.
            for sweep in range(2):
                for first in range(0, tiles, _LANES):
                    tile = first + tl.arange(0, _LANES)
                    u = uniform(key_low, key_high, position, _DRAW_STREAM, first, _LANES, UNSIGNED, JOIN)
                    scores = tile_scores(own + (1 - sweep) * 4 * tiles, tiles, tile, best, temperature)
                    scores -= tl.log(exponential(u))
                    lead = tl.where(sweep == 0, larger(lead, tl.max(scores)), lead)
                    is_near = tl.where((scores >= lead - SPARE) & (tile < tiles), sweep, 0)
                    contenders += tl.sum(is_near)
                    winner = larger(winner, tl.max(is_near * tile))
            x = open_tile(row_of(mixture, stride, row), vocab, winner)
            noise = uniform(key_low, key_high, position, _DRAW_STREAM + 1, winner * TILE, TILE, UNSIGNED, JOIN)
            races = (x - larger(tl.max(x), -LARGEST)) / temperature - tl.log(exponential(noise))
            is_sure = x > tl.load(highs + row)
            sure = tl.max(tl.where(is_sure, races, BANNED))
            doubtful = tl.max(tl.where(is_sure, BANNED, tl.where(x > tl.load(lows + row), races, BANNED)))
            if (contenders != 1) | ((sure - SPARE > doubtful) == 0):
                tl.store(routes + row, WHOLE)
