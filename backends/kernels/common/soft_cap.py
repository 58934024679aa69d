"""The soft cap of a block of logits, by the formula that `portable_sampling.batched.soft_cap` explains."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from portable_sampling.batched import soft_cap as formula

from .scalars import BANNED, as_float32, larger, smaller

_LEAST_CAP, _MOST_CAP, _MASK_LEVEL = map(constexpr, (formula.LEAST_CAP, formula.MOST_CAP, formula.MASK_LEVEL))
_C6, _C5, _C4, _C3, _C2, _C1, _C0 = map(constexpr, formula.EXPM1)
_DOUBLINGS = constexpr(formula.DOUBLINGS)
# Between these, nothing is subnormal or infinite. Beyond them, the result is within 1e-30 of 0, or is the cap itself.
_LEAST_M, _MOST_M = constexpr(1e-34), constexpr(1e30)


@triton.jit
def read_soft_cap(soft_cap: tensor, slot: tensor) -> tensor:
    """A padding row has no cap."""
    cap = 0.0
    if slot >= 0:
        cap = tl.load(soft_cap + larger(slot, 0))  # Intel's CPU runtime may load it for a padding row too.
    return cap


@triton.jit
def _multiply_add(x: tensor, y: tensor, z: constexpr, SIMT: constexpr) -> tensor:
    return tl.fma(x, y, tl.full(x.shape, z, tl.float32)) if SIMT else x * y + z


@triton.jit
def _reciprocal(x: tensor) -> tensor:
    """A GPU's division is approximate, and need not be monotone.

    After one Newton step, the error before the last rounding is far below the gap between neighbouring results.
    """
    guess = 1.0 / x
    return tl.fma(guess, _multiply_add(x * -1.0, guess, 1.0, True), guess)


@triton.jit
def soft_capped(loaded: tensor, given_cap: tensor, SIMT: constexpr) -> tensor:
    """The logits after their row's cap, as float32. The cap may be off. A NaN stays a NaN."""
    x, cap = as_float32(loaded, SIMT), smaller(larger(given_cap, _LEAST_CAP), _MOST_CAP)
    u = tl.abs(x) * (0.5 / cap)
    m = _multiply_add(u, tl.full(u.shape, _C6, tl.float32), _C5, SIMT)
    m = _multiply_add(m, u, _C4, SIMT)
    m = _multiply_add(m, u, _C3, SIMT)
    m = _multiply_add(m, u, _C2, SIMT)
    m = _multiply_add(m, u, _C1, SIMT)
    m = _multiply_add(m, u, _C0, SIMT) * u
    for _ in tl.static_range(_DOUBLINGS):
        m = m * (m + 2.0)
    if SIMT:
        inverse = _reciprocal(tl.minimum(tl.maximum(m, _LEAST_M), _MOST_M))
        size = cap * _reciprocal(_multiply_add(inverse, tl.full(m.shape, 2.0, tl.float32), 1.0, SIMT))
        size = tl.where(x == 0, 0.0, size)
    else:
        size = cap / (1.0 + 2.0 / m)
    return tl.where(x > tl.where(given_cap > 0, _MASK_LEVEL, -BANNED), tl.where(x < 0, -size, size), x)
