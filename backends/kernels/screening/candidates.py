"""Choosing each row's route, finding the tokens that can matter, and computing their true logits.

A token is a candidate if its edited upper end reaches its tile's *level*. "What gets computed" in docs/output-layer.md
shows why the others cannot change the draw.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import coarse_copy, cuts, stream
from portable_sampling.stages import screening

from ..common.blocks import own_jobs
from ..common.launch import Index, kernel
from ..common.noise import exponential, read_key, uniform
from ..common.scalars import (
    BANNED,
    GREEDY_BELOW,
    LARGEST,
    MAX_TEMPERATURE,
    TILE,
    count_bits,
    list_length,
    read_below,
    read_index,
    read_temperature,
    row_of,
    weight,
)
from ..ops.masks import mask_of
from .products import BLOCK, FEW, PADDING, ROWS, SCREENED, TOKENS, WHOLE, dots, job_rows, plane_of, with_bias
from .ranges import NORM, PLAN, SHARE, SIZE, TEMPERATURE, radius_of, summary_at

_LIMIT, _TINY = constexpr(coarse_copy.LIMIT), constexpr(coarse_copy.TINY)
_KEPT, _EVERYTHING, _FEW_ALLOWED = map(constexpr, (screening.KEPT, screening.EVERYTHING, screening.FEW_ALLOWED))
_OVER_TOP_K, _OVER_ALL, _DRAW_STREAM = map(constexpr, (cuts.OVER_TOP_K, cuts.OVER_ALL, stream.DRAW_STREAM))
_LANES, _BISECTIONS = constexpr(512), constexpr(12)
#: In nats. A decision must hold with this much to spare, which is far more than any backend's `sample` rounds by.
SPARE = constexpr(1e-3)
NO_TOKEN = constexpr(float("inf"))


class Settings(NamedTuple):
    """The rows' slots and their tables, as kernel arguments. An absent table is a dummy that its flag turns off."""

    slots: Index
    num_slots: int
    temperature: Tensor
    cut_temperature: Tensor
    top_k: Index
    top_p: Tensor
    has_top_p: int
    min_p: Tensor
    has_min_p: int
    top_p_over: Index


@triton.jit
def _read_cuts(
    slot: tensor,
    vocab: tensor,
    temperature: tensor,
    cut_temperature: tensor,
    top_k: tensor,
    top_k_step: tensor,
    top_p: tensor,
    has_top_p: tensor,
    min_p: tensor,
    has_min_p: tensor,
    top_p_over: tensor,
    over_step: tensor,
) -> tuple[tensor, tensor, tensor, tensor]:
    """How many of the best tokens can matter, and how far below the best they can be, with 0 and -inf for no limit.

    The third result says whether top-p takes its share of the whole row. The fourth is top-p if it is the only cut,
    and otherwise 1.
    """
    k, over = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    p, share = tl.full((), 1.0, tl.float32), tl.full((), 0.0, tl.float32)
    at = tl.load(cut_temperature + slot)
    if at >= GREEDY_BELOW:
        if top_k_step != 0:
            k = read_index(top_k, top_k_step, slot)
        if has_top_p != 0:
            p = tl.load(top_p + slot)
        if has_min_p != 0:
            share = tl.load(min_p + slot)
        if over_step != 0:
            over = tl.load(top_p_over + slot)
    k = tl.where(tl.load(temperature + slot) >= GREEDY_BELOW, tl.where((k > 0) & (k < vocab), k, 0), 1)
    has_share = (share > 0) & (((p < 1) & (over == _OVER_TOP_K)) == 0)
    depth = (tl.log(tl.where(has_share & (share < 1), share, 1.0)) - SPARE) * tl.minimum(at, MAX_TEMPERATURE)
    needs_mass = (p < 1) & (k != 1) & ((over == _OVER_ALL) | ((k == 0) & (has_share == 0)))
    only_p = tl.where((p < 1) & (k == 0) & ((share > 0) == 0), p, 1.0)
    return k, tl.where(has_share & (k != 1), depth, BANNED), needs_mass, only_p


@triton.jit
def _count_allowed(words: tensor, count: tensor) -> tensor:
    counts = tl.zeros((_LANES,), tl.int32)
    for first in range(0, count, _LANES):
        word = first + tl.arange(0, _LANES)
        counts += count_bits(tl.load(words + word, mask=word < count, other=0))
    return tl.sum(counts)


@triton.jit
def _norm_and_size(y: tensor, state: tensor, channel_scales: tensor, width: tensor) -> tuple[tensor, tensor]:
    squares, sizes, length = tl.zeros((_LANES,), tl.float32), tl.zeros((_LANES,), tl.float32), 4 * plane_of(width)
    for first in range(0, length, _LANES):
        at = first + tl.arange(0, _LANES)
        part, x = tl.load(y + at, mask=at < length, other=0.0), tl.load(state + at, mask=at < width, other=0.0)
        squares += part * part
        sizes += tl.abs(x) * tl.load(channel_scales + at, mask=at < width, other=0.0)
    return tl.max(tl.sqrt(tl.zeros((8,), tl.float32) + tl.sum(squares))) + _TINY, tl.sum(sizes)


@kernel()
def choose_routes(
    jobs: tensor,
    vocab: tensor,
    hidden: tensor,
    hidden_stride: tensor,
    width: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    cut_temperature: tensor,
    top_k: tensor,
    top_k_step: tensor,
    top_p: tensor,
    has_top_p: tensor,
    min_p: tensor,
    has_min_p: tensor,
    top_p_over: tensor,
    over_step: tensor,
    needs: tensor,
    need_step: tensor,
    num_allowed: tensor,
    most_allowed: tensor,
    mask: tensor,
    mask_stride: tensor,
    mask_words: tensor,
    num_masks: tensor,
    mask_rows: tensor,
    mask_row_step: tensor,
    channel_scales: tensor,
    stale: tensor,
    has_copy: tensor,
    coordinates: tensor,
    routes: tensor,
    plans: tensor,
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot = read_below(slots, slot_step, row, num_slots)
        route = tl.where(slot >= 0, WHOLE, PADDING)
        if (slot >= 0) & (has_copy != 0):
            need = tl.full((), 0, tl.int32)
            if need_step != 0:
                need = tl.load(needs + slot)
            allowed = list_length(num_allowed, slot, most_allowed)
            allowed = tl.where(allowed > 0, allowed, vocab)
            found, _ = mask_of(row, num_masks, mask_words, mask_rows, mask_row_step)
            if found >= 0:
                own = row_of(mask, mask_stride, found)
                allowed = tl.minimum(allowed, _count_allowed(own, tl.minimum(mask_words, (vocab + 31) // 32)))
            k, depth, needs_mass, only_p = _read_cuts(
                slot, vocab, temperature, cut_temperature, top_k, top_k_step, top_p, has_top_p, min_p, has_min_p,
                top_p_over, over_step,
            )  # fmt: skip
            y = row_of(coordinates, 4 * plane_of(width) + TOKENS, row)
            norm, size = _norm_and_size(y, row_of(hidden, hidden_stride, row), channel_scales, width)
            has_level = (k > 0) | (depth > BANNED)
            can_screen = ((needs_mass == 0) | (only_p < 1)) & (has_level | (need != _KEPT))
            route = tl.where(allowed <= vocab // _FEW_ALLOWED, FEW, tl.where(can_screen, SCREENED, WHOLE))
            is_bounded = (size >= 1 / _LIMIT) & (size <= _LIMIT) & (tl.load(stale) == 0)
            route = tl.where(is_bounded & (need < _EVERYTHING), route, WHOLE)
            row_temperature, _ = read_temperature(temperature, slot, 0)
            cut_at, _ = read_temperature(cut_temperature, slot, 0)
            tl.store(plans + row * PLAN + NORM, norm)
            tl.store(plans + row * PLAN + SIZE, size)
            tl.store(plans + row * PLAN + TEMPERATURE, tl.where(only_p < 1, cut_at, row_temperature))
            tl.store(plans + row * PLAN + SHARE, only_p)
        tl.store(routes + row, route)


@triton.jit
def _kth_best(tops: tensor, count: tensor, k: tensor, low: tensor, high: tensor) -> tensor:
    """A number that at least k of the maxima reach, or else -inf. The finite maxima lie from `low` to `high`."""
    found, pivot = tl.full((), BANNED, tl.float32), low
    for _ in range(_BISECTIONS):
        counts = tl.zeros((_LANES,), tl.int32)
        for first in range(0, count, _LANES):
            at = first + tl.arange(0, _LANES)
            counts += (tl.load(tops + at, mask=at < count, other=BANNED) >= pivot).to(tl.int32)
        is_reached = tl.sum(counts) >= k
        found, low = tl.where(is_reached, pivot, found), tl.where(is_reached, pivot, low)
        high = tl.where(is_reached, high, pivot)
        pivot = 0.5 * low + 0.5 * high
    return found


@triton.jit
def tile_scores(tops: tensor, tiles: tensor, tile: tensor, best: tensor, temperature: tensor) -> tensor:
    """The logarithm of each tile's mass at one end of its ranges. `tops` is that end's first plane."""
    first, second = (
        tl.load(tops + tile, mask=tile < tiles, other=BANNED),
        tl.load(tops + tiles + tile, mask=tile < tiles, other=BANNED),
    )
    top = tl.maximum(tl.maximum(first, second), -LARGEST)
    mass = tl.load(tops + 2 * tiles + tile, mask=tile < tiles, other=0.0) * weight(first, top, temperature)
    mass += tl.load(tops + 3 * tiles + tile, mask=tile < tiles, other=0.0) * weight(second, top, temperature)
    return tl.where(mass > 0, tl.log(tl.maximum(mass, 0.5)) + (top - best) / temperature, BANNED)


@kernel()
def find_levels(
    jobs: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    temperature: tensor,
    cut_temperature: tensor,
    top_k: tensor,
    top_k_step: tensor,
    top_p: tensor,
    has_top_p: tensor,
    min_p: tensor,
    has_min_p: tensor,
    top_p_over: tensor,
    over_step: tensor,
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    routes: tensor,
    plans: tensor,
    summaries: tensor,
    levels: tensor,
    next_part: tensor,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> None:
    """Give each tile its level, and move the audit on to its next part."""
    if tl.program_id(0) == 0:
        tl.atomic_add(next_part, 1)
    tiles = (vocab + (TILE - 1)) // TILE
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        route, own = tl.load(routes + row), row_of(levels, tiles, row)
        uppers = row_of(summaries, 8 * tiles, row)
        level, is_race = tl.where(route == FEW, -LARGEST, NO_TOKEN), 0
        if route == SCREENED:
            slot, lowers = read_below(slots, slot_step, row, num_slots), uppers + 4 * tiles
            key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
            k, depth, _, _ = _read_cuts(
                slot, vocab, temperature, cut_temperature, top_k, top_k_step, top_p, has_top_p, min_p, has_min_p,
                top_p_over, over_step,
            )  # fmt: skip
            best, worst = tl.full((), BANNED, tl.float32), tl.full((), LARGEST, tl.float32)
            for first in range(0, 2 * tiles, _LANES):
                at = first + tl.arange(0, _LANES)
                tops = tl.load(lowers + at, mask=at < 2 * tiles, other=BANNED)
                best = tl.maximum(best, tl.max(tops))
                worst = tl.minimum(worst, tl.min(tl.where(tops > BANNED, tops, LARGEST)))
            level = tl.where(k == 1, best, best + depth - tl.abs(best) * 2.0**-22)
            if k > 1:
                level = tl.maximum(level, _kth_best(lowers, 2 * tiles, k, worst, best))
            level = tl.maximum(level, -LARGEST)
            if ((k == 0) & (depth == BANNED)) & (best > BANNED):
                # The first sweep finds the best score of the lower ends, and the second what can still beat it.
                is_race, row_temperature = 1, tl.load(plans + row * PLAN + TEMPERATURE)
                lead = tl.full((), BANNED, tl.float32)
                for sweep in range(2):
                    for first in range(0, tiles, _LANES):
                        tile = first + tl.arange(0, _LANES)
                        u = uniform(key_low, key_high, position, _DRAW_STREAM, first, _LANES, UNSIGNED, JOIN)
                        scores = tile_scores(lowers - sweep * 4 * tiles, tiles, tile, best, row_temperature)
                        scores -= tl.log(exponential(u))
                        if sweep == 0:
                            lead = tl.maximum(lead, tl.max(scores))
                        else:
                            wanted = tl.where(scores >= lead - SPARE, -LARGEST, NO_TOKEN)
                            tl.store(own + tile, wanted, mask=tile < tiles)
        if is_race == 0:
            for first in range(0, tiles, _LANES):
                tile = first + tl.arange(0, _LANES)
                tl.store(own + tile, tl.zeros((_LANES,), tl.float32) + level, mask=tile < tiles)


@kernel("hidden", "hidden_stride", "width", "weight", "weight_stride")
def settle(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    num_rows: tensor,
    hidden: tensor,
    hidden_stride: tensor,
    width: tensor,
    weight: tensor,
    weight_stride: tensor,
    bias: tensor,
    has_bias: tensor,
    scale: tensor,
    terms: tensor,
    term_stride: tensor,
    stale: tensor,
    routes: tensor,
    plans: tensor,
    summaries: tensor,
    levels: tensor,
    uppers: tensor,
    upper_stride: tensor,
    SIMT: constexpr,
    CHANNELS: constexpr,
    LOOPS: constexpr,
) -> None:
    """Replace the candidates' upper ends with true logits. Most jobs find no candidate, and end at once."""
    tiles, row, lane = (vocab + (TILE - 1)) // TILE, tl.arange(0, ROWS), tl.arange(0, TOKENS)
    end, step = own_jobs(jobs, LOOPS)
    for job in range(tl.program_id(0), end, step):
        block, first_row, count = job_rows(job, num_rows)
        any_row = first_row + tl.minimum(row, count - 1)
        level = tl.where(row < count, tl.load(row_of(levels, tiles, any_row) + (block >> 1)), NO_TOKEN)
        entries, _ = summary_at(summaries, vocab, any_row, block)
        is_open = (level < NO_TOKEN) & (tl.load(entries) >= level)
        if tl.max(is_open.to(tl.int32)) != 0:
            is_screened = tl.load(routes + first_row + row, mask=row < count, other=PADDING) == SCREENED
            for first in range(block * BLOCK, tl.minimum(block * BLOCK + BLOCK, vocab), TOKENS):
                token = first + lane
                present = (row < count)[:, None] & (token < vocab)[None, :]
                edited = row_of(uppers, upper_stride, first_row + row[:, None]) + token[None, :]
                wanted = is_open[:, None] & (tl.load(edited, mask=present, other=BANNED) >= level[:, None])
                wanted &= present
                is_read = tl.max(wanted.to(tl.int32), axis=0)
                if tl.max(is_read) != 0:
                    weights, states = row_of(weight, weight_stride, first), row_of(hidden, hidden_stride, first_row)
                    read = is_read != 0 if SIMT else token < vocab
                    x = dots(weights, weight_stride, read, states, hidden_stride, count, width, CHANNELS)
                    x = with_bias(x, bias, has_bias, scale, token, vocab)
                    targets = row_of(logits, stride, first_row + row[:, None]) + token[None, :]
                    upper = tl.load(targets, mask=present, other=BANNED)
                    own_terms = row_of(terms, term_stride, block) + (first - block * BLOCK)
                    span = radius_of(own_terms, lane, plans, first_row, row, count) * (2.125 * scale)
                    fits = (x <= upper) & (x >= upper - span - tl.abs(upper) * 2.0**-20)
                    is_checked = wanted & is_screened[:, None] & (tl.abs(upper) <= LARGEST)
                    if tl.max((is_checked & (fits == 0)).to(tl.int32)) != 0:
                        tl.atomic_max(stale, 1)
                    tl.store(targets, tl.where(wanted, x, upper), mask=present)
