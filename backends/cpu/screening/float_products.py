"""The true logits. Every dot product adds its terms in the same order, so a logit never depends on the batch."""

from typing import Annotated, Any

from numba import types

from ..native.formats import BFLOAT16_CODE, FLOAT16_CODE, FLOAT32_CODE
from ..native.functions import Float32, inlined, native
from ..native.structs import Struct, constructor
from ..native.vectors import FLOATS, LANES, Vector, load, multiply_add, prefetch, total, vector
from ..native.views import LOGIT_ROW, FloatMatrix, Floats, Ints, LogitRow, Logits, with_code
from .byte_products import ROWS, register_lanes

#: The tokens whose products are computed together.
TOKENS = 4

Vectors = Annotated[Any, types.UniTuple(FLOATS, TOKENS)]
WeightRows = Annotated[Any, types.UniTuple(LOGIT_ROW, TOKENS)]


class Product(Struct):
    """The operands of `(hidden @ weight.T + bias) * scale`, and room for ROWS x TOKENS dot products."""

    hidden: FloatMatrix
    weight: Logits
    bias: LogitRow
    scale: Float32
    dots: Floats


new_product = constructor(Product)


@inlined
def _rows_of(weight: Logits, tokens: Ints, first: int, code: int) -> WeightRows:
    """The last token stands in for any that are missing."""
    last = len(tokens) - 1
    return (
        with_code(weight[tokens[min(first, last)]], code),
        with_code(weight[tokens[min(first + 1, last)]], code),
        with_code(weight[tokens[min(first + 2, last)]], code),
        with_code(weight[tokens[min(first + 3, last)]], code),
    )


@inlined
def _load(rows: WeightRows, upcoming: WeightRows, at: int) -> Vectors:
    for row in upcoming:
        prefetch(row, at)
    return load(rows[0], at), load(rows[1], at), load(rows[2], at), load(rows[3], at)


@inlined
def plus(sums: Vectors, weights: Vectors, x: Vector) -> Vectors:
    return (
        multiply_add(weights[0], x, sums[0]),
        multiply_add(weights[1], x, sums[1]),
        multiply_add(weights[2], x, sums[2]),
        multiply_add(weights[3], x, sums[3]),
    )


@inlined
def _store(dots: Floats, row: int, sums: Vectors) -> None:
    at = row * TOKENS
    dots[at], dots[at + 1], dots[at + 2], dots[at + 3] = total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])


@inlined
def _add_whole_vectors(product: Product, tokens: Ints, rows: Ints, code: int) -> None:
    hidden, dots, end = product.hidden, product.dots, product.hidden.width // LANES * LANES
    own, upcoming = _rows_of(product.weight, tokens, 0, code), _rows_of(product.weight, tokens, TOKENS, code)
    zeros = vector(0.0), vector(0.0), vector(0.0), vector(0.0)
    if len(rows) == ROWS and register_lanes() == LANES:  # Narrower registers cannot hold sixteen sums.
        first, second, third, fourth = hidden[rows[0]], hidden[rows[1]], hidden[rows[2]], hidden[rows[3]]
        a = b = c = d = zeros
        for at in range(0, end, LANES):
            weights = _load(own, upcoming, at)
            a, b = plus(a, weights, load(first, at)), plus(b, weights, load(second, at))
            c, d = plus(c, weights, load(third, at)), plus(d, weights, load(fourth, at))
        _store(dots, 0, a)
        _store(dots, 1, b)
        _store(dots, 2, c)
        _store(dots, 3, d)
        return
    for row in range(len(rows)):
        state, sums = hidden[rows[row]], zeros
        for at in range(0, end, LANES):
            sums = plus(sums, _load(own, upcoming, at), load(state, at))
        _store(dots, row, sums)


@native
def multiply(product: Product, tokens: Ints, rows: Ints) -> None:
    """Fill `dots[row * TOKENS + token]` for up to ROWS rows and the first TOKENS tokens, and prefetch the next."""
    weight, hidden, dots = product.weight, product.hidden, product.dots
    if weight.code == FLOAT32_CODE:
        _add_whole_vectors(product, tokens, rows, FLOAT32_CODE)
    elif weight.code == BFLOAT16_CODE:
        _add_whole_vectors(product, tokens, rows, BFLOAT16_CODE)
    else:
        _add_whole_vectors(product, tokens, rows, FLOAT16_CODE)
    for at in range(hidden.width // LANES * LANES, hidden.width):
        for row in range(len(rows)):
            for token in range(min(len(tokens), TOKENS)):
                dots[row * TOKENS + token] += weight[tokens[token]][at] * hidden[rows[row]][at]


@native
def fill_in(product: Product, tokens: Ints, rows: Ints, logits: FloatMatrix) -> None:
    """Write the true logits of these tokens in these rows."""
    bias, scale, dots = product.bias, product.scale, product.dots
    for first in range(0, len(tokens), TOKENS):
        for first_row in range(0, len(rows), ROWS):
            own = rows[first_row : first_row + ROWS]
            multiply(product, tokens[first:], own)
            for at in range(min(len(tokens) - first, TOKENS)):
                token = tokens[first + at]
                for row in range(len(own)):
                    dot = dots[row * TOKENS + at]
                    logits[own[row]][token] = (dot + bias[token] if bias.given else dot) * scale


@native
def count_from(first: int, end: int, room: Ints) -> Ints:
    """The numbers from `first` up to `end`, as many as fit in `room`."""
    numbers = room[: end - first]
    for at in range(len(numbers)):
        numbers[at] = first + at
    return numbers
