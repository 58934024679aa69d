"""The range of each logit, from the 8-bit copy. "The bound" in docs/output-layer.md derives it."""

import math

from portable_sampling.ops.coarse_copy import BLOCK, ERROR, LEADING, LENGTH, LIMIT, SLACK, STEP, TERMS, TINY

from ..native.functions import Float32, float32, inlined, native
from ..native.structs import Struct, constructor
from ..native.vectors import LANES, largest, load, maximum, multiply_add, prefetch, store, total, vector
from ..native.views import FloatMatrix, Floats, IntMatrix, Ints
from .byte_products import MOST_ROWS, ROWS, block_sums, code_offset, levels
from .float_products import Product, Vectors, plus

_ROUNDER = float32(1.5 * 2**23)  # Adding it rounds to a whole number.


class Ranges(Struct):
    """The copy, and what has been worked out from each hidden state for it."""

    codes: IntMatrix
    token_terms: FloatMatrix
    channel_scales: Floats
    #: A row's products with the basis, which `round_state` replaces with the factor of each term.
    factors: FloatMatrix
    #: A row's whitened coordinates as bytes, and then one word for `block_sums`.
    words: IntMatrix
    #: Scratch for MOST_ROWS x BLOCK sums.
    sums: Floats


new_ranges = constructor(Ranges)
#: A row's factors are followed by its product with the mean token.
_MEAN = TERMS


def factor_words(width: int) -> int:
    """How many entries a row of `Ranges.factors` needs."""
    return width + LEADING + 2 * LANES


@native
def _size_of(state: Floats, channel_scales: Floats) -> Float32:
    sums, end = vector(0.0), len(state) // LANES * LANES
    for at in range(0, end, LANES):
        x = load(state, at)
        sums += maximum(vector(0.0) - x, x) * load(channel_scales, at)
    size = total(sums)
    for at in range(end, len(state)):
        size += abs(state[at]) * channel_scales[at]
    return size


@native
def round_state(ranges: Ranges, state: Floats, row: int) -> bool:
    """Fill in a row's words and factors. Returns False if the bound does not hold for this hidden state."""
    size = _size_of(state, ranges.channel_scales)
    if not 1 / LIMIT <= size <= LIMIT:
        return False
    width, factors, words, kept = len(state), ranges.factors[row], ranges.words[row], ranges.sums
    for at in range(LEADING + 1):
        kept[at] = factors[width + at]
    store(factors, width, 0.0)
    tops = squares = errors = vector(0.0)
    for at in range(0, width, LANES):
        y = load(factors, at)
        tops, squares = maximum(maximum(vector(0.0) - y, y), tops), multiply_add(y, y, squares)
    step = max(largest(tops), float32(TINY)) / float32(levels())
    for at in range(0, width, LANES):
        y = load(factors, at)
        rounded = y / step + _ROUNDER - _ROUNDER
        error = y - rounded * step
        errors = multiply_add(error, error, errors)
        store(factors, at, rounded)
    count, whole = -(-width // 4), 0
    for word in range(count):
        packed = 0
        for byte in range(4):
            level = int(factors[4 * word + byte])
            packed, whole = packed | (level & 255) << 8 * byte, whole + level
        words[word] = packed
    words[count] = code_offset() * whole
    for at in range(LEADING):
        factors[at] = kept[at]
    factors[STEP], factors[SLACK], factors[_MEAN] = step, size, kept[LEADING]
    factors[ERROR], factors[LENGTH] = math.sqrt(total(squares)) + TINY, math.sqrt(total(errors)) + TINY
    return True


@inlined
def _four_vectors(values: Floats, at: int) -> Vectors:
    return load(values, at), load(values, at + LANES), load(values, at + 2 * LANES), load(values, at + 3 * LANES)


@inlined
def _upper_bounds(terms: Floats, factors: Floats, sums: Floats) -> Vectors:
    """For one row and the four vectors of a block."""
    mean, (a, b, c, d), steps = vector(factors[_MEAN]), _four_vectors(sums, 0), _four_vectors(terms, STEP * BLOCK)
    bounds = plus((mean, mean, mean, mean), (a * steps[0], b * steps[1], c * steps[2], d * steps[3]), factors[STEP])
    for term in range(TERMS):
        if term != STEP:
            bounds = plus(bounds, _four_vectors(terms, term * BLOCK), factors[term])
    return bounds


@native
def _write_bounds(ranges: Ranges, product: Product, block: int, rows: Ints, logits: FloatMatrix) -> None:
    """The bias and the scale are applied exactly as they are to a true logit, so rounding keeps the order."""
    terms, factors, bias, scale = ranges.token_terms[block], ranges.factors, product.bias, product.scale
    first, all_sums = block * BLOCK, ranges.sums
    for row in range(len(rows)):
        sums, own, at = all_sums[row * BLOCK :], logits[rows[row]], 0
        for bounds in _upper_bounds(terms, factors[rows[row]], sums):
            if first + BLOCK <= len(own):
                prefetch(own, min(first + BLOCK + at, len(own) - 1))
                store(own, first + at, (bounds + load(bias, first + at) if bias.given else bounds) * scale)
            else:
                store(sums, at, bounds)
            at += LANES
        for token in range(first, len(own) if first + BLOCK > len(own) else first):
            own[token] = (sums[token - first] + bias[token] if bias.given else sums[token - first]) * scale


@native
def bound_block(ranges: Ranges, product: Product, block: int, rows: Ints, logits: FloatMatrix) -> None:
    """Write the upper bounds of one block's tokens in these rows."""
    codes, words, sums = ranges.codes[block], ranges.words, ranges.sums
    upcoming = ranges.token_terms[min(block + 1, len(ranges.codes) - 1)]
    for at in range(0, len(upcoming), LANES):
        prefetch(upcoming, at)
    # The passes over this block share out the prefetching of the next, so that memory and arithmetic overlap.
    passes = len(rows) // MOST_ROWS + len(rows) % MOST_ROWS // ROWS + len(rows) % ROWS
    ahead, step, first = len(codes), -(-BLOCK // passes), 0
    while first < len(rows):
        left = len(rows) - first
        own = rows[first : first + (MOST_ROWS if left >= MOST_ROWS else ROWS if left >= ROWS else 1)]
        if len(own) == MOST_ROWS:
            a, b, c, d = words[own[0]], words[own[1]], words[own[2]], words[own[3]]
            block_sums(sums, codes, ahead, step, a, b, c, d, words[own[4]], words[own[5]], words[own[6]], words[own[7]])
        elif len(own) == ROWS:
            block_sums(sums, codes, ahead, step, words[own[0]], words[own[1]], words[own[2]], words[own[3]])
        else:
            block_sums(sums, codes, ahead, step, words[own[0]])
        _write_bounds(ranges, product, block, own, logits)
        ahead, first = ahead + len(codes) // passes, first + len(own)


@native
def is_in_range(ranges: Ranges, row: int, token: int, scale: Float32, upper: Float32, logit: Float32) -> bool:
    """Whether a true logit fits the upper bound that it replaces. A bias that is not finite hides the answer."""
    terms, factors, radius = ranges.token_terms[token // BLOCK][token % BLOCK :], ranges.factors[row], 0.0
    for term in range(ERROR, TERMS):
        radius += terms[term * BLOCK] * factors[term]
    return bool(upper - 2.125 * radius * scale - 2.0**-20 * abs(upper) <= logit <= upper or not math.isfinite(upper))
