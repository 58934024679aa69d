"""Copying the tiles that reach above a row's floor to a compact buffer, with their edits applied.

The same read checks a token that the triage drew under top-p, by adding up the mass at or below its needed logit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops.tensors import MAX_ROWS

from ..common.blocks import groups_from, needs_job_loop, own_jobs, store_block
from ..common.launch import Runtime, kernel
from ..common.scalars import BANNED, MAX_INT, TILE, read_index, row_of, weight
from . import plans as fields
from .edits import Edits, load_edited, row_edits
from .plans import COPIED, GATHERED, GATHERED_SHARE, PARTS, SETTLED, plan_of, read_int
from .summary import Rows, summary_length, summary_of, tiles_in

_LANES = constexpr(128)  # How many of a part's tile maxima are read at once.


class Gathered(NamedTuple):
    """What the gathering writes for each row, as kernel arguments."""

    buffers: Tensor
    buffer_stride: int
    tile_lists: Tensor  # The tile that each place of the buffer holds.
    tile_list_stride: int
    masses_below: Tensor  # The mass at or below the needed logit that each part found.


def gather(runtime: Runtime, rows: Rows, summary: Tensor, edits: Edits, plans: Tensor) -> Gathered:
    tiles, jobs = summary_length(rows.vocab), rows.size * PARTS.value
    most_gathered = tiles // GATHERED_SHARE.value
    buffer_length = (tiles if edits.active else most_gathered) * TILE.value
    gathered = Gathered(
        buffers=runtime.empty(torch.float32, rows.size, buffer_length),
        buffer_stride=buffer_length,
        tile_lists=runtime.empty(torch.int32, rows.size, most_gathered),
        tile_list_stride=most_gathered,
        masses_below=runtime.empty(torch.float32, rows.size, PARTS.value),
    )
    runtime.launch(
        _gather,
        jobs,
        rows.logits_and_slots,
        edits,
        gathered,
        summaries=summary,
        plans=plans,
        warps=runtime.block_warps,
        LOOPS=needs_job_loop(runtime, MAX_ROWS * PARTS.value),
    )
    return gathered


@triton.jit
def _mass_below(x: tensor, needed: tensor, best: tensor, temperature: tensor) -> tensor:
    return tl.sum(tl.sum(tl.where(x > needed, 0.0, weight(x, best, temperature)), axis=1))


@kernel()
def _gather(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    summaries: tensor,
    plans: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    counts_stride: tensor,
    buffers: tensor,
    buffer_stride: tensor,
    tile_lists: tensor,
    tile_list_stride: tensor,
    masses_below: tensor,
    TILES: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    LOOPS: constexpr,
) -> None:
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        row = job // PARTS
        part, plan = job - row * PARTS, plan_of(plans, row)
        route = read_int(plan, fields.ROUTE)
        if route != SETTLED:
            source, buffer = row_of(logits, stride, row), row_of(buffers, buffer_stride, row)
            slot = read_index(slots, slot_step, row)
            edited, record, row_mask, row_seen, row_counts, r, inverse, f, presence = row_edits(
                records, record_stride, mask, seen, counts, counts_stride, row, slot
            )

            checking, below = tl.load(plan + fields.TOTAL) > 0, 0.0
            needed, best, temperature = 0.0, 0.0, 1.0
            if checking:
                needed, best = tl.load(plan + fields.NEEDED), tl.load(plan + fields.BEST)
                temperature = tl.load(plan + fields.TEMPERATURE)

            if route == GATHERED:
                floor, place = tl.load(plan + fields.FLOOR), read_int(plan, fields.PLACES + part)
                maxima, own_tiles = summary_of(summaries, vocab, row) + part, tl.cdiv(tiles_in(vocab) - part, PARTS)
                for start in range(0, own_tiles, _LANES):
                    lane = start + tl.arange(0, _LANES)
                    above = tl.load(maxima + lane * PARTS, mask=lane < own_tiles, other=BANNED) > floor
                    waiting = tl.where(above, lane, MAX_INT)
                    current = tl.min(waiting)
                    while current < MAX_INT:
                        tile = current * PARTS + part
                        first = tile * TILE
                        group = groups_from(first, 1, GROUP)
                        x = load_edited(
                            source, vocab, first, group,
                            edited, record, row_mask, row_seen, row_counts, r, inverse, f, presence, GROUP, SIMT,
                        )  # fmt: skip
                        tl.store(buffer + place * TILE + tl.arange(0, TILE), tl.reshape(x, (TILE,)))
                        tl.store(row_of(tile_lists, tile_list_stride, row) + place, tile)
                        if checking:
                            below += _mass_below(x, needed, best, temperature)
                        place += 1
                        current = tl.min(tl.where(lane > current, waiting, MAX_INT))
            else:
                # A part that copies nothing stops once it has found twice its share of the excess. If the parts fall
                # short together, the search decides.
                enough, start = -1.0, part * (TILES * TILE)
                if checking:
                    enough = 2 * tl.load(plan + fields.EXCESS) / tl.minimum(tl.cdiv(vocab, TILES * TILE), PARTS)
                while (start < vocab) & ((route == COPIED) | (below <= enough)):
                    groups = groups_from(start, TILES, GROUP)
                    block = load_edited(
                        source, vocab, start, groups,
                        edited, record, row_mask, row_seen, row_counts, r, inverse, f, presence, GROUP, SIMT,
                    )  # fmt: skip
                    if route == COPIED:
                        store_block(buffer, vocab, start, groups, True, block, GROUP, SIMT)
                    if checking:
                        below += _mass_below(block, needed, best, temperature)
                    start += PARTS * TILES * TILE
            tl.store(masses_below + job, below)
