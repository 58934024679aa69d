"""Dividing by the temperature, in place. Only a row with a huge logit is read twice."""

import torch

from portable_sampling.ops.cuts import largest_quotient
from portable_sampling.ops.rows import MAX_TEMPERATURE
from portable_sampling.ops.stream import TILE

from ..native.entry import Jobs
from ..native.formats import BFLOAT16_CODE, FLOAT16_CODE, FLOAT32_CODE
from ..native.functions import Float32, float32, inlined, native
from ..native.kernels import kernel
from ..native.vectors import LANES, largest, load, maximum, store
from ..native.views import Floats, Indices, LogitRow, Logits, with_code
from ..rows.requests import NONE, slot_of
from ..rows.tile_maximum import tile_maximum
from ..rows.values import BANNED, clean, clean_lanes, is_greedy
from .launch_specs import by_row_without_scratch

_FLOAT16_LIMIT = float32(largest_quotient(torch.float16))
_BFLOAT16_LIMIT = float32(largest_quotient(torch.bfloat16))
_FLOAT32_LIMIT = float32(largest_quotient(torch.float32))
# A quotient within this share of the limit can be multiplied back and shifted: its rounding is small beside the shift.
_SAFE_SHARE = float32(1 / 16)
_ONE, _ZERO = float32(1), float32(0)


@native
def _exceeds(top: Float32, bound: Float32) -> bool:
    return bool(abs(top) > bound and top > BANNED)


@native
def _best(logits: LogitRow) -> Float32:
    best, whole = BANNED, len(logits) // LANES * LANES
    if whole:
        lanes = clean_lanes(load(logits, 0))
        for at in range(LANES, whole, LANES):
            lanes = maximum(lanes, clean_lanes(load(logits, at)))
        best = largest(lanes)
    for at in range(whole, len(logits)):
        best = max(best, clean(logits[at]))
    return best


@native
def _transform(logits: LogitRow, undo: Float32, shift: Float32, factor: Float32) -> None:
    whole = len(logits) // LANES * LANES
    for at in range(0, whole, LANES):
        store(logits, at, (clean_lanes(load(logits, at)) * undo - shift) * factor)
    for at in range(whole, len(logits)):
        logits[at] = (clean(logits[at]) * undo - shift) * factor


@inlined
def _multiply_while_safe(logits: LogitRow, factor: Float32, safe: Float32) -> tuple[int, bool]:
    """Whole tiles, up to one whose maximum is huge. Returns their length, and whether any is not banned."""
    any_left = False
    for tile in range(len(logits) // TILE):
        top = tile_maximum(logits, tile)
        if not (abs(top) <= safe or top == BANNED):  # A NaN ends it too.
            return tile * TILE, any_left
        any_left |= top > BANNED
        for at in range(tile * TILE, (tile + 1) * TILE, LANES):
            store(logits, at, clean_lanes(load(logits, at)) * factor)
    return len(logits) // TILE * TILE, any_left


@native
def _divide(logits: LogitRow, temperature: Float32) -> None:
    code, factor = logits.code, float32(1 / temperature)
    limit = _FLOAT16_LIMIT if code == FLOAT16_CODE else _BFLOAT16_LIMIT if code == BFLOAT16_CODE else _FLOAT32_LIMIT
    safe = min(temperature * (limit * _SAFE_SHARE), _FLOAT32_LIMIT)
    if code == FLOAT32_CODE:  # With no branch on the format in its loop, this is bound by memory.
        done, any_left = _multiply_while_safe(with_code(logits, FLOAT32_CODE), factor, safe)
    else:
        done, any_left = _multiply_while_safe(logits, factor, safe)
    best, shift = _best(logits[done:]), _ZERO
    if _exceeds(best, temperature * limit) and (best > 0 or not any_left):
        shift = best
        _transform(logits[:done], temperature, shift, factor)
    _transform(logits[done:], _ONE, shift, factor)


@kernel(by_row_without_scratch)
def apply_temperature(jobs: Jobs, logits: Logits, slots: Indices, temperature: Floats) -> None:
    for at in jobs:
        slot = slot_of(slots, at, len(temperature))
        if slot != NONE and not is_greedy(temperature[slot]) and temperature[slot] != 1:
            _divide(logits[at], float32(min(temperature[slot], MAX_TEMPERATURE)))
