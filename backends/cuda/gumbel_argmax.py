"""The race that every draw comes down to: the largest weight over noise wins."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common.noise import uniform_at
from ..kernels.common.scalars import MAX_INT

_ROOT_OF_HALF = constexpr(0x3F3504F3)  # As the bits of a float32.
_LN2 = constexpr(0.6931471805599453)


class Key(NamedTuple):
    """What decides one row's noise."""

    low: tensor
    high: tensor
    position: tensor
    stream: tensor


@triton.jit
def over_noise(weights: tensor, u: tensor) -> tensor:
    """Weights over `noise.exponential(u)`, as accurately and in half the instructions.

    With 1 - u = 2^-n (1 - f) and f small, -ln(1 - u) is n ln 2 + 2 atanh(f / (2 - f)). Where n is 0, f is u itself.
    """
    bits = (1.0 - u).to(tl.int32, bitcast=True)
    exponent = (bits - _ROOT_OF_HALF) & -(1 << 23)
    f = tl.where(exponent == 0, u, 1.0 - (bits - exponent).to(tl.float32, bitcast=True))
    s = f / (2.0 - f)
    square = s * s
    series = tl.fma(tl.fma(tl.fma(tl.fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return weights / tl.fma(exponent.to(tl.float32), -_LN2 / (1 << 23), s * series)


@triton.jit
def highest(scores: tensor, ids: tensor) -> tuple[tensor, tensor]:
    """The best score, which must not be negative, and the lowest id that has it. One reduction finds both."""
    found = tl.max((scores.to(tl.int32, bitcast=True).to(tl.int64) << 32) | (ids ^ MAX_INT).to(tl.int64))
    return (found >> 32).to(tl.int32).to(tl.float32, bitcast=True), found.to(tl.int32) ^ MAX_INT


@triton.jit
def winner_of(weights: tensor, ids: tensor, key: Key, LEVEL: constexpr) -> tensor:
    """The id that wins: at LEVEL 0 among tiles, and at 1 among tokens."""
    u = uniform_at(key.low, key.high, key.position, key.stream + LEVEL, ids, True)
    return highest(over_noise(weights, u), ids)[1]
