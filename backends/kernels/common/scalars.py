"""Guarded reads of indices and settings, and the float rules that every kernel shares."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from portable_sampling.ops import rows, stream, tensors

TILE = constexpr(stream.TILE)
BANNED = constexpr(rows.BANNED)
LARGEST = constexpr(rows.LARGEST)
GREEDY_BELOW = constexpr(rows.GREEDY_BELOW)
MAX_TEMPERATURE = constexpr(rows.MAX_TEMPERATURE)
MAX_VOCAB = constexpr(tensors.MAX_VOCAB)
MAX_INT = constexpr(2**31 - 1)
SMALLEST = constexpr(2.0**-126)
LOG2E = constexpr(1.4426950408889634)


@triton.jit
def read_index(words: tensor, step: tensor, at: tensor) -> tensor:
    """Entry `at` of a `launch.index`, as int32. An int64 that does not fit saturates rather than wraps."""
    low, high = tl.load(words + at * step), tl.load(words + at * step + (step - 1))
    fits = (step == 1) | (high == tl.where(low < 0, -1, 0))
    return tl.where(fits, low, tl.where(high < 0, -1, MAX_INT))


@triton.jit
def read_below(words: tensor, step: tensor, at: tensor, limit: tensor) -> tensor:
    """A slot, row or token: the entry if it is in [0, limit), else -1."""
    value = read_index(words, step, at)
    return tl.where((value >= 0) & (value < limit), value, -1)


@triton.jit
def larger(a: tensor, b: tensor) -> tensor:
    """`tl.maximum` without NaN. Ascend computes that one on its vector unit, even for scalars, in several buffers."""
    return tl.where(a > b, a, b)


@triton.jit
def smaller(a: tensor, b: tensor) -> tensor:
    return tl.where(a < b, a, b)


@triton.jit
def clamp(value: tensor, limit: tensor) -> tensor:
    return tl.minimum(tl.maximum(value, 0), limit)


@triton.jit
def list_length(lengths: tensor, slot: tensor, capacity: tensor) -> tensor:
    """How many entries of a slot's list are in use. A table of width 0 stands for an absent feature."""
    length = 0
    if capacity > 0:
        length = clamp(tl.load(lengths + slot), capacity)
    return length


@triton.jit
def row_of(table: tensor, stride: tensor, row: tensor) -> tensor:
    return table + tl.cast(row, tl.int64) * stride


@triton.jit
def at_most(x: tensor, limit: constexpr, MIN_MAX: constexpr) -> tensor:
    """The smaller of the two. MIN_MAX is the chip's `min_max`."""
    return tl.minimum(x, limit) if MIN_MAX else tl.where(x < limit, x, limit)


@triton.jit
def as_float32(x: tensor, SIMT: constexpr) -> tensor:
    """A GPU's own conversion takes two instructions for every second bfloat16, and this takes one."""
    if SIMT:  # noqa: SIM102  Both conditions are known at compile time, which Triton 3.2's `and` does not keep.
        if x.dtype == tl.bfloat16:
            x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def clean(x: tensor, MIN_MAX: constexpr = True) -> tensor:
    """As float32, with NaN as -inf and +inf as the largest finite value. Vendors' `maximum` differ on NaN."""
    x = x.to(tl.float32)
    return tl.where(x > BANNED, at_most(x, LARGEST, MIN_MAX), BANNED)


@triton.jit
def rounded(x: tensor, dtype: constexpr) -> tensor:
    """float32 values, none NaN, to the nearest of a logit dtype. The interpreter's own cast to bfloat16 truncates."""
    if dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def just_below(x: tensor) -> tensor:
    """The next float32 down, stepping over denormals, which some devices read as 0."""
    bits = x.to(tl.int32, bitcast=True)
    below = (bits + tl.where(bits < 0, 1, -1)).to(tl.float32, bitcast=True)
    return tl.where((x >= -SMALLEST) & (x <= SMALLEST), x - SMALLEST, tl.where(x > BANNED, below, x))


@triton.jit
def read_temperature(
    temperature: tensor, slot: tensor, scaled: tensor, MIN_MAX: constexpr = True
) -> tuple[tensor, tensor]:
    """What the logits are divided by, and whether the row is greedy."""
    value = tl.load(temperature + slot)
    random = value >= GREEDY_BELOW
    return tl.where(random & (scaled == 0), at_most(value, MAX_TEMPERATURE, MIN_MAX), 1.0), random == 0


@triton.jit
def weight(x: tensor, best: tensor, temperature: tensor) -> tensor:
    """`exp((x - best) / temperature)`. `best` must be finite."""
    return tl.exp2((x - best) * (LOG2E / temperature))


@triton.jit
def banned_like(x: tensor) -> tensor:
    return tl.full(x.shape, BANNED, tl.float32).to(x.dtype)


@triton.jit
def count_bits(word: tensor) -> tensor:
    """The number of set bits, written in the form that GPU compilers turn into one instruction."""
    word = word.to(tl.uint32, bitcast=True)
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
