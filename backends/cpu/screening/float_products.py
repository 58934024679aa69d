"""The true logits. The order of a dot product's terms depends only on its own operands, never on the batch."""

from typing import Annotated, Any

from numba import types
from numba.core import cgutils

from ..native.formats import BFLOAT16_CODE, FLOAT16_CODE, FLOAT32_CODE
from ..native.functions import Float32, inlined, native, primitive
from ..native.structs import Struct, constructor
from ..native.vectors import FLOATS, LANES, Vector, lanes_of, load, multiply_add, prefetch, store, total, vector
from ..native.views import LOGIT_ROW, FloatMatrix, Floats, IntMatrix, Ints, LogitRow, Logits, with_code
from .byte_products import ROWS, register_lanes
from .pair_products import PAIR_LANES, add_pairs, has_pair_products

#: The tokens whose products are computed together.
TOKENS = 4
#: The room that each row has in `Product.dots`, for LANES results and a vector that is stored beyond them.
DOTS = 2 * LANES

Vectors = Annotated[Any, types.UniTuple(FLOATS, TOKENS)]
WeightRows = Annotated[Any, types.UniTuple(LOGIT_ROW, TOKENS)]


class Product(Struct):
    """The operands of `(hidden @ weight.T + bias) * scale`, and room for the dot products of ROWS more rows."""

    hidden: FloatMatrix
    #: What `pack_pairs` wrote for each hidden state.
    pairs: IntMatrix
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


@primitive(types.UniTuple(FLOATS, ROWS), *[types.UniTuple(FLOATS, TOKENS)] * ROWS)
def _totals(builder: Any, *rows: Any) -> Any:
    """For each row, a vector that starts with the `total` of each of its sums. They are added in the same order."""
    sums, half = [builder.extract_value(row, token) for row in rows for token in range(TOKENS)], LANES // 2
    while half:
        low = [lane for lane in range(2 * LANES) if not lane & half]
        sums = [
            builder.fadd(lanes_of(builder, x, y, low), lanes_of(builder, x, y, [lane + half for lane in low]))
            for x, y in zip(sums[::2], sums[1::2], strict=True)
        ]
        half //= 2
    rotations = ([(row * TOKENS + lane) % LANES for lane in range(LANES)] for row in range(ROWS))
    return cgutils.pack_array(builder, [lanes_of(builder, sums[0], sums[0], lanes) for lanes in rotations])


@inlined
def _store_rows(dots: Floats, a: Vectors, b: Vectors, c: Vectors, d: Vectors) -> None:
    at = 0
    for totals in _totals(a, b, c, d):
        store(dots, at, totals)
        at += DOTS


@inlined
def _store(dots: Floats, row: int, sums: Vectors) -> None:
    at = row * DOTS
    dots[at], dots[at + 1], dots[at + 2], dots[at + 3] = total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])


@inlined
def _add_whole_vectors(product: Product, tokens: Ints, rows: Ints, dots: Floats, code: int) -> None:
    hidden, end = product.hidden, product.hidden.width // LANES * LANES
    own, upcoming = _rows_of(product.weight, tokens, 0, code), _rows_of(product.weight, tokens, TOKENS, code)
    zeros = vector(0.0), vector(0.0), vector(0.0), vector(0.0)
    if len(rows) == ROWS and register_lanes() == LANES:  # Narrower registers cannot hold sixteen sums.
        first, second, third, fourth = hidden[rows[0]], hidden[rows[1]], hidden[rows[2]], hidden[rows[3]]
        a = b = c = d = zeros
        for at in range(0, end, LANES):
            weights = _load(own, upcoming, at)
            a, b = plus(a, weights, load(first, at)), plus(b, weights, load(second, at))
            c, d = plus(c, weights, load(third, at)), plus(d, weights, load(fourth, at))
        _store_rows(dots, a, b, c, d)
        return
    for row in range(len(rows)):
        state, sums = hidden[rows[row]], zeros
        for at in range(0, end, LANES):
            sums = plus(sums, _load(own, upcoming, at), load(state, at))
        _store(dots, row, sums)


@inlined
def _plus_pairs(sums: Vectors, weights: WeightRows, pairs: Ints, at: int) -> Vectors:
    return (
        add_pairs(sums[0], weights[0], pairs, at),
        add_pairs(sums[1], weights[1], pairs, at),
        add_pairs(sums[2], weights[2], pairs, at),
        add_pairs(sums[3], weights[3], pairs, at),
    )


@inlined
def _add_whole_pairs(product: Product, tokens: Ints, rows: Ints, dots: Floats) -> None:
    """As `_add_whole_vectors`. The last row stands in for any that are missing, unless it is the only one."""
    pairs, end, last = product.pairs, product.hidden.width // PAIR_LANES * PAIR_LANES, len(rows) - 1
    own = _rows_of(product.weight, tokens, 0, BFLOAT16_CODE)
    upcoming = _rows_of(product.weight, tokens, TOKENS, BFLOAT16_CODE)
    first, second, third, fourth = (
        pairs[rows[0]],
        pairs[rows[min(1, last)]],
        pairs[rows[min(2, last)]],
        pairs[rows[last]],
    )
    a = b = c = d = vector(0.0), vector(0.0), vector(0.0), vector(0.0)
    for at in range(0, end, PAIR_LANES):
        for row in upcoming:
            prefetch(row, at)
        a = _plus_pairs(a, own, first, at)
        if last:
            b, c, d = _plus_pairs(b, own, second, at), _plus_pairs(c, own, third, at), _plus_pairs(d, own, fourth, at)
    _store_rows(dots, a, b, c, d)


@inlined
def _takes_pairs(product: Product, row: int) -> bool:
    pairs = product.pairs[row]
    return bool(has_pair_products() and product.weight.code == BFLOAT16_CODE and pairs[len(pairs) - 1] != 0)


@native
def _multiply(product: Product, tokens: Ints, rows: Ints, dots: Floats) -> None:
    """Fill `dots[row * DOTS + token]` for a group of rows and the first TOKENS tokens, and prefetch the next."""
    weight, hidden, lanes = product.weight, product.hidden, LANES
    if _takes_pairs(product, rows[0]):
        _add_whole_pairs(product, tokens, rows, dots)
        lanes = PAIR_LANES
    elif weight.code == FLOAT32_CODE:
        _add_whole_vectors(product, tokens, rows, dots, FLOAT32_CODE)
    elif weight.code == BFLOAT16_CODE:
        _add_whole_vectors(product, tokens, rows, dots, BFLOAT16_CODE)
    else:
        _add_whole_vectors(product, tokens, rows, dots, FLOAT16_CODE)
    for at in range(hidden.width & -lanes, hidden.width):
        for row in range(len(rows)):
            for token in range(min(len(tokens), TOKENS)):
                dots[row * DOTS + token] += weight[tokens[token]][at] * hidden[rows[row]][at]


@native
def _first_group(product: Product, rows: Ints) -> Ints:
    """Up to ROWS rows that take the same instructions."""
    size = 1
    while size < min(len(rows), ROWS) and _takes_pairs(product, rows[size]) == _takes_pairs(product, rows[0]):
        size += 1
    return rows[:size]


@native
def _write(product: Product, tokens: Ints, rows: Ints, logits: FloatMatrix) -> None:
    """Turn the dot products of up to LANES tokens into logits."""
    bias, scale, dots, first = product.bias, product.scale, product.dots, tokens[0]
    is_run = len(tokens) == LANES
    for at in range(len(tokens)):
        is_run &= tokens[at] == first + at
    for row in range(len(rows)):
        own = logits[rows[row]]
        if is_run:
            prefetch(own, min(first + 2 * LANES, len(own) - 1))
            sums = load(dots, row * DOTS)
            store(own, first, (sums + load(bias, first) if bias.given else sums) * scale)
            continue
        for at in range(len(tokens)):
            dot = dots[row * DOTS + at]
            own[tokens[at]] = (dot + bias[tokens[at]] if bias.given else dot) * scale


@native
def fill_in(product: Product, tokens: Ints, rows: Ints, logits: FloatMatrix) -> None:
    """Write the true logits of these tokens in these rows."""
    for start in range(0, len(tokens), LANES):
        for first in range(start, min(start + LANES, len(tokens)), TOKENS):
            done = 0
            while done < len(rows):
                group = _first_group(product, rows[done:])
                _multiply(product, tokens[first:], group, product.dots[done * DOTS + first - start :])
                done += len(group)
        _write(product, tokens[start : start + LANES], rows, logits)


@native
def count_from(first: int, end: int, room: Ints) -> Ints:
    """The numbers from `first` up to `end`, as many as fit in `room`."""
    numbers = room[: end - first]
    for at in range(len(numbers)):
        numbers[at] = first + at
    return numbers
