"""The minimum length."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...collect import implements
from ..common.blocks import is_set, load_logits
from ..common.launch import Runtime, index, kernel, matrix
from ..common.scalars import BANNED, TILE, clamp, list_length, read_below, read_index, row_of
from ..sample.bitsets import bits_of_list
from ..sample.summary import SlotRows

LANES = constexpr(128)
_PROBED_TILES = constexpr(8)


@implements
def apply_min_tokens(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    min_lengths: Tensor,
    stop_ids: Tensor,
    num_stop_ids: Tensor,
) -> None:
    runtime.launch_rows(
        _ban_stops,
        logits.shape[0],
        SlotRows.of(logits, slots, min_lengths),
        positions=index(positions),
        min_lengths=min_lengths,
        stop_ids=matrix(stop_ids),
        num_stop_ids=num_stop_ids,
    )


@triton.jit
def stops_to_ban(
    row: tensor,
    slot: tensor,
    positions: tensor,
    position_step: tensor,
    min_lengths: tensor,
    num_stop_ids: tensor,
    capacity: tensor,
) -> tensor:
    count = list_length(num_stop_ids, slot, capacity)
    if count > 0:
        count = tl.where(read_index(positions, position_step, row) < tl.load(min_lengths + slot), count, 0)
    return count


@triton.jit
def ban_ids(row: tensor, vocab: tensor, token: tensor) -> None:
    banned = tl.full(token.shape, BANNED, tl.float32).to(row.dtype.element_ty)
    tl.store(row + clamp(token, vocab - 1), banned, mask=(token >= 0) & (token < vocab))


@kernel()
def _ban_stops(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    positions: tensor,
    position_step: tensor,
    min_lengths: tensor,
    stop_ids: tensor,
    stop_stride: tensor,
    stop_capacity: tensor,
    num_stop_ids: tensor,
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            count = stops_to_ban(row, slot, positions, position_step, min_lengths, num_stop_ids, stop_capacity)
            source, stops = row_of(logits, stride, row), row_of(stop_ids, stop_stride, slot)
            # The ban needs one other live token, which is nearly always in the first block.
            other = tl.full((), BANNED, tl.float32)
            for first in range(0, tl.where(count > 0, vocab, 0), _PROBED_TILES * TILE):
                if other == BANNED:
                    x = load_logits(source, vocab, first, _PROBED_TILES, 32, False)
                    is_stop = is_set(bits_of_list(stops, count, vocab, first // 32, x.shape[0])[:, None], 32, False)
                    other = tl.max(tl.max(tl.where(is_stop, BANNED, x), 1))
            for start in range(0, tl.where(other > BANNED, count, 0), LANES):
                entry = start + tl.arange(0, LANES)
                ban_ids(source, vocab, tl.load(stops + entry, mask=entry < count, other=-1))
