"""The random stream. `tl.rand` is no use: its key, counter and conversion differ, and on Ascend it is not Philox."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# Philox4x32's constants, read as int32.
_MULTIPLIER_0 = constexpr(0xD2511F53 - 2**32)
_MULTIPLIER_1 = constexpr(0xCD9E8D57 - 2**32)
_KEY_STEP_0 = constexpr(0x9E3779B9 - 2**32)
_KEY_STEP_1 = constexpr(0xBB67AE85 - 2**32)


@triton.jit
def _high_word(a: tensor, MULTIPLIER: constexpr) -> tensor:
    """The upper half of the unsigned product, in signed 16-bit pieces. A shift copies the sign, so mask each."""
    a_low, a_high = a & 0xFFFF, (a >> 16) & 0xFFFF
    inner = a_high * (MULTIPLIER & 0xFFFF) + (((a_low * (MULTIPLIER & 0xFFFF)) >> 16) & 0xFFFF)
    outer = a_low * ((MULTIPLIER >> 16) & 0xFFFF) + (inner & 0xFFFF)
    return a_high * ((MULTIPLIER >> 16) & 0xFFFF) + ((inner >> 16) & 0xFFFF) + ((outer >> 16) & 0xFFFF)


@triton.jit
def _round(
    c0: tensor, c1: tensor, c2: tensor, c3: tensor, low: tensor, high: tensor, index: tensor, UNSIGNED: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    if UNSIGNED:
        high_0 = tl.umulhi(c0.to(tl.uint32, bitcast=True), _MULTIPLIER_0 + 2**32).to(tl.int32, bitcast=True)
        high_1 = tl.umulhi(c2.to(tl.uint32, bitcast=True), _MULTIPLIER_1 + 2**32).to(tl.int32, bitcast=True)
    else:
        high_0, high_1 = _high_word(c0, _MULTIPLIER_0), _high_word(c2, _MULTIPLIER_1)
    low, high = low + tl.cast(index, tl.int32) * _KEY_STEP_0, high + tl.cast(index, tl.int32) * _KEY_STEP_1
    return high_1 ^ c1 ^ low, c2 * _MULTIPLIER_1, high_0 ^ c3 ^ high, c0 * _MULTIPLIER_0


@triton.jit
def philox(
    c0: tensor, c1: tensor, c2: tensor, c3: tensor, key_low: tensor, key_high: tensor, UNSIGNED: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """Philox4x32-10 on int32 vectors. UNSIGNED says that `tl.umulhi` can be trusted."""
    # A real loop. Triton is slow to compile unrolled rounds, and Ascend's compiler takes time exponential in them.
    for index in range(10):
        c0, c1, c2, c3 = _round(c0, c1, c2, c3, key_low, key_high, index, UNSIGNED)
    return c0, c1, c2, c3


@triton.jit
def read_key(
    seeds: tensor, slot: tensor, positions: tensor, position_step: tensor, row: tensor
) -> tuple[tensor, tensor, tensor]:
    """The halves of the seed and the low word of the position."""
    return tl.load(seeds + 2 * slot), tl.load(seeds + 2 * slot + 1), tl.load(positions + row * position_step)


@triton.jit
def words_from(
    key_low: tensor,
    key_high: tensor,
    first: tensor,
    c1: tensor,
    c2: tensor,
    c3: tensor,
    COUNT: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> tensor:
    """The words at `first`, a multiple of 4, and on. Word i is number `i % 4` of the counter (i // 4, c1, c2, c3)."""
    if JOIN:
        counter = first // 4 + tl.arange(0, COUNT // 4)
        zero = tl.zeros(counter.shape, tl.int32)
        w0, w1, w2, w3 = philox(counter, zero + c1, zero + c2, zero + c3, key_low, key_high, UNSIGNED)
        words = tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), (COUNT,))
    else:
        words = _words_at(key_low, key_high, first + tl.arange(0, COUNT), c1, c2, c3, UNSIGNED)
    return words


@triton.jit
def _words_at(
    key_low: tensor, key_high: tensor, at: tensor, c1: tensor, c2: tensor, c3: tensor, UNSIGNED: constexpr
) -> tensor:
    """Each lane computes four words and keeps its own."""
    zero = tl.zeros(at.shape, tl.int32)
    w0, w1, w2, w3 = philox(at >> 2, zero + c1, zero + c2, zero + c3, key_low, key_high, UNSIGNED)
    return tl.where((at & 2) == 0, tl.where((at & 1) == 0, w0, w1), tl.where((at & 1) == 0, w2, w3))


@triton.jit
def uniform(
    key_low: tensor,
    key_high: tensor,
    position: tensor,
    stream: tensor,
    first: tensor,
    COUNT: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> tensor:
    """The stream's values at `first`, a multiple of 4, and on."""
    return _as_uniform(words_from(key_low, key_high, first, position, stream, 0, COUNT, UNSIGNED, JOIN))


@triton.jit
def uniform_at(
    key_low: tensor, key_high: tensor, position: tensor, stream: tensor, at: tensor, UNSIGNED: constexpr
) -> tensor:
    """The stream's values at any indices."""
    return _as_uniform(_words_at(key_low, key_high, at, position, stream, 0, UNSIGNED))


@triton.jit
def _as_uniform(word: tensor) -> tensor:
    return tl.minimum(((word & 0x7FFFFFFF).to(tl.float32) + 0.5) * (1.0 / 2147483648.0), 1.0 - 1.0 / 16777216.0)


@triton.jit
def exponential(u: tensor) -> tensor:
    """`-ln(1 - u)`. Weight / this is largest where log weight + Gumbel noise is, so small values must be accurate."""
    series = u * (1.0 + u * (1.0 / 2 + u * (1.0 / 3 + u * (1.0 / 4 + u * (1.0 / 5 + u * (1.0 / 6))))))
    return tl.where(u < 0.0625, series, -tl.log(1.0 - u))
