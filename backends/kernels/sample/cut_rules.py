"""The settings of top-n-sigma, typical-p, XTC and the temperature last, and the sums that two of them need.

The first pass adds those sums to the summary, for the rows that use the rule. A call with such a rule has four
summaries for each of its N rows, and summary i of a row is stored where row `i * N + row` would have its own:

0. The usual summary, at the draw's temperature.
1. The same at the cuts' temperature, if that differs.
2. For each tile, the number of logits that count towards the deviation, and their mean gap below the tile's maximum.
3. For each tile, a unit, and the sum of the squared distances from that mean in this unit.

Gaps are halved, so that none overflows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.stages import top_n_sigma, xtc

from ..common.blocks import by_tile
from ..common.noise import read_key, uniform_at
from ..common.scalars import BANNED, LARGEST, TILE, just_below, larger, read_temperature, smaller
from .cutoff import bits_of, threshold_at_depth

_XTC_STREAM = constexpr(xtc.XTC_STREAM)
_BFLOAT16_MASK = constexpr(top_n_sigma.BFLOAT16_MASK)
_FLOAT16_MASK = constexpr(top_n_sigma.FLOAT16_MASK)
# Within these bounds a unit has a normal reciprocal, and no square of a gap in that unit overflows or vanishes.
_LEAST_UNIT = constexpr(2.0**-100)
_GREATEST_UNIT = constexpr(2.0**100)

# The bits of `RuleTables.rules`.
_HAS_TOP_N_SIGMA = constexpr(1)
_HAS_CUT_TEMPERATURE = constexpr(2)
_HAS_TYPICAL_P = constexpr(4)
_HAS_XTC = constexpr(8)

#: What `read_xtc_threshold` gives for a row that XTC does not cut. No token is this likely.
NO_XTC = constexpr(3.0)


class RuleTables(NamedTuple):
    """The rules' settings as kernel arguments. An absent table is a dummy, which is never read."""

    top_n_sigma: Tensor
    cut_temperature: Tensor
    typical_p: Tensor
    xtc_probability: Tensor
    xtc_threshold: Tensor
    rules: int  # Which rules the call has.

    @classmethod
    def of(cls, floats: Tensor, **tables: Tensor | None) -> "RuleTables":
        """`floats` is any float32 tensor. The tables are named as the fields are."""
        bits = _HAS_TOP_N_SIGMA, _HAS_CUT_TEMPERATURE, _HAS_TYPICAL_P, _HAS_XTC
        present = bits_of({bit.value: tables.get(name) for bit, name in zip(bits, cls._fields, strict=False)})
        return cls._make(
            [*(floats if tables.get(name) is None else tables[name] for name in cls._fields[:-1]), present]
        )

    @property
    def has_typical_p(self) -> bool:
        return bool(self.rules & _HAS_TYPICAL_P.value)

    @property
    def summaries(self) -> int:
        """How many summaries each row needs."""
        return 4 if self.rules & _HAS_TOP_N_SIGMA.value else 2 if self.rules & _HAS_CUT_TEMPERATURE.value else 1


class RuleSums(NamedTuple):
    """What the first pass needs for the rules' summaries, as kernel arguments."""

    top_n_sigma: Tensor
    cut_temperature: Tensor
    rules: int
    num_rows: int

    @classmethod
    def of(cls, rules: RuleTables, num_rows: int) -> "RuleSums":
        return cls(rules.top_n_sigma, rules.cut_temperature, rules.rules, num_rows)


@triton.jit
def read_top_n_sigma(top_n_sigma: tensor, rules: tensor, slot: tensor) -> tensor:
    """n, which is 0 when off."""
    n = 0.0
    if (rules & _HAS_TOP_N_SIGMA) != 0:
        n = tl.load(top_n_sigma + slot)
    return tl.where(n > 0, smaller(n, LARGEST), 0.0)


@triton.jit
def read_cut_temperature(
    cut_temperature: tensor, rules: tensor, slot: tensor, temperature: tensor, greedy: tensor
) -> tuple[tensor, tensor, tensor]:
    """The cuts' temperature, whether they see a greedy row, and whether they have a summary of their own."""
    own, own_greedy = temperature, greedy
    if (rules & _HAS_CUT_TEMPERATURE) != 0:
        own, own_greedy = read_temperature(cut_temperature, slot, 0, False)
    return own, own_greedy, (own_greedy == 0) & ((own != temperature) | greedy)


@triton.jit
def read_typical_p(typical_p: tensor, rules: tensor, slot: tensor) -> tensor:
    """p, which is 1 when off."""
    p = 1.0
    if (rules & _HAS_TYPICAL_P) != 0:
        p = tl.load(typical_p + slot)
    return tl.where(p < 1, p, 1.0)


@triton.jit
def read_xtc_threshold(
    xtc_probability: tensor,
    xtc_threshold: tensor,
    rules: tensor,
    slot: tensor,
    seeds: tensor,
    positions: tensor,
    position_step: tensor,
    row: tensor,
    UNSIGNED: constexpr,
) -> tensor:
    """The probability that makes a token a top choice, or NO_XTC if the row's coin says that it is not cut."""
    probability, threshold = 0.0, tl.full((), NO_XTC, tl.float32)
    if (rules & _HAS_XTC) != 0:
        probability = tl.load(xtc_probability + slot)
    if probability > 0:
        key_low, key_high, position = read_key(seeds, slot, positions, position_step, row)
        coin = uniform_at(key_low, key_high, position, _XTC_STREAM, tl.zeros((), tl.int32), UNSIGNED)
        given = tl.load(xtc_threshold + slot)
        threshold = tl.where(coin < probability, tl.where(given < 2, given, 2.0), NO_XTC)
    return threshold


@triton.jit
def _as_unit(size: tensor) -> tensor:
    return tl.where(size > _LEAST_UNIT, tl.where(size < _GREATEST_UNIT, size, _GREATEST_UNIT), _LEAST_UNIT)


@triton.jit
def store_deviations(means: tensor, squares: tensor, tiles: tensor, first: tensor, x: tensor) -> None:
    """Store summaries 2 and 3 of a contiguous block."""
    x = by_tile(x)
    tile = first // TILE + tl.arange(0, x.shape[0])
    counted = (x > _BFLOAT16_MASK) & (x != _FLOAT16_MASK)
    gap = tl.where(counted, tl.max(x, axis=1)[:, None] * 0.5 - x * 0.5, 0.0)
    count, unit = tl.sum(tl.where(counted, 1.0, 0.0), axis=1), _as_unit(tl.max(gap, axis=1))
    gap *= (1.0 / unit)[:, None]
    mean = tl.sum(gap, axis=1) / tl.where(count > 0, count, 1.0)
    distance = tl.where(counted, gap - mean[:, None], 0.0)
    tl.store(means + tile, count, mask=tile < tiles)
    tl.store(means + tiles + tile, mean * unit, mask=tile < tiles)
    tl.store(squares + tile, unit, mask=tile < tiles)
    tl.store(squares + tiles + tile, tl.sum(distance * distance, axis=1), mask=tile < tiles)


@triton.jit
def top_n_sigma_threshold(
    summary: tensor, means: tensor, squares: tensor, tiles: tensor, best: tensor, n: tensor, CHUNK: constexpr
) -> tensor:
    """Merges the tiles' sums in three turns, which find a unit for the row, its mean, and its deviation."""
    unit, count, mean, variance = 1.0, 0.0, 0.0, 0.0
    for turn in range(3):
        largest, total = 0.0, 0.0
        for first in range(0, tiles, CHUNK):
            tile = first + tl.arange(0, CHUNK)
            counts = tl.load(means + tile, mask=tile < tiles, other=0.0)
            top = tl.load(summary + tile, mask=tile < tiles, other=BANNED)
            own_mean = tl.load(means + tiles + tile, mask=tile < tiles, other=0.0)
            gap = tl.where(counts > 0, (best * 0.5 - top * 0.5) + own_mean, 0.0)
            distance = gap / unit - mean
            if turn == 0:
                largest, count = larger(largest, tl.max(gap)), count + tl.sum(counts)
            elif turn == 1:
                total += tl.sum(counts * distance)
            else:
                ratio = tl.load(squares + tile, mask=tile < tiles, other=0.0) / unit
                within = tl.load(squares + tiles + tile, mask=tile < tiles, other=0.0) * ratio * ratio
                total += tl.sum(within + counts * distance * distance)
        variance = total / larger(count, 1.0)
        unit, mean = tl.where(turn == 0, _as_unit(largest), unit), tl.where(turn == 1, variance, mean)
    half_depth = n * (tl.sqrt(variance) * unit)
    # A depth can exceed the largest float, although its half does not.
    far = just_below((best * 0.5 - half_depth) * 2.0)
    return tl.where(half_depth < LARGEST * 0.5, threshold_at_depth(best, half_depth * 2.0), far)
