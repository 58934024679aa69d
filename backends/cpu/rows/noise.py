"""The random stream, 32 numbers at a time."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from ..native.formats import I32, I64, filled
from ..native.functions import builtin, native
from ..native.vectors import lanes_of, spread
from ..native.views import INTS, Ints, access

_BLOCKS = 8
WORDS_AT_ONCE = 4 * _BLOCKS
#: A word's uniform is `(word + 0.5) * UNIT`.
UNIT = 2.0**-31


def random_words(words: Any, at: int, seed: int, position: int, stream: int, index: int) -> None:
    """Write the 31-bit words of the stream's numbers from `index`, a multiple of 4, to `words[at : at + 32]`."""


def _philox(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Philox4x32-10 with a block in each 64-bit lane. Only a lane's low half counts."""
    words, at, seed, position, stream, index = values
    first_block, k0, k1, c1, c2, c3 = (
        spread(builder, value, _BLOCKS)
        for value in (builder.lshr(index, I64(2)), seed, builder.lshr(seed, I64(32)), position, stream, I64(0))
    )
    c0 = builder.add(first_block, ir.Constant(first_block.type, list(range(_BLOCKS))))

    def product(word: Any, multiplier: int) -> Any:
        return builder.mul(builder.and_(word, filled(word, 0xFFFFFFFF)), filled(word, multiplier))

    def mixed(product: Any, word: Any, key: Any) -> Any:
        return builder.xor(builder.lshr(product, filled(product, 32)), builder.xor(word, key))

    for _ in range(10):
        first, second = product(c0, 0xD2511F53), product(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = mixed(second, c1, k0), second, mixed(first, c3, k1), first
        k0, k1 = builder.add(k0, filled(k0, 0x9E3779B9)), builder.add(k1, filled(k1, 0xBB67AE85))

    c0, c1, c2, c3 = (builder.trunc(word, ir.VectorType(I32, _BLOCKS)) for word in (c0, c1, c2, c3))
    both = list(range(2 * _BLOCKS))
    by_block = [block + word * _BLOCKS for block in range(_BLOCKS) for word in range(4)]
    output = lanes_of(builder, lanes_of(builder, c0, c1, both), lanes_of(builder, c2, c3, both), by_block)
    output = builder.and_(output, filled(output, 0x7FFFFFFF))

    def write(_: Any, pointer: Any) -> None:
        builder.store(output, pointer, align=1)

    access(context, builder, INTS, words, at, WORDS_AT_ONCE, write)
    return context.get_dummy_value()


builtin(random_words, lambda *given: types.none(INTS, *[types.int64] * 5), _philox)


@native
def uniform(word: int) -> float:
    return min((word + 0.5) * UNIT, 1 - 2.0**-24)


@native
def first_uniform(words: Ints, seed: int, position: int, stream: int) -> float:
    """A stream's first number. `words` is scratch for `random_words`."""
    random_words(words, 0, seed, position, stream, 0)
    return uniform(words[0])


@native
def exponential(word: int) -> float:
    """The largest weight over this is the largest log weight plus Gumbel noise. It is never below its uniform."""
    return -math.log1p(-uniform(word))
