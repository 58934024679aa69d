"""The random stream, 32 numbers at a time."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from ..native.formats import I32, I64, filled
from ..native.functions import builtin, inlined, native
from ..native.vectors import lanes_of, spread
from ..native.views import INTS, Ints, access

_BLOCKS = 8
WORDS_AT_ONCE = 4 * _BLOCKS
#: A word's uniform is `(word + 0.5) * UNIT`.
UNIT = 2.0**-31


def philox_words(words: Any, at: int, key: int, c0: int, c1: int, c2: int, c3: int, mask: int) -> None:
    """Write the results of the eight counters from `c0` on to `words[at : at + 32]`, with only the bits of `mask`."""


def _philox(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Philox4x32-10 with a block in each 64-bit lane. Only a lane's low half counts."""
    words, at, key, *counter, mask = values
    k0, k1, first_block, c1, c2, c3 = (
        spread(builder, value, _BLOCKS) for value in (key, builder.lshr(key, I64(32)), *counter)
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
    output = builder.and_(output, spread(builder, builder.trunc(mask, I32), WORDS_AT_ONCE))

    def write(_: Any, pointer: Any) -> None:
        builder.store(output, pointer, align=1)

    access(context, builder, INTS, words, at, WORDS_AT_ONCE, write)
    return context.get_dummy_value()


builtin(philox_words, lambda *given: types.none(INTS, *[types.int64] * 7), _philox)


@inlined
def random_words(words: Ints, at: int, seed: int, position: int, stream: int, index: int) -> None:
    """Write the 31-bit words of the stream's numbers from `index`, a multiple of 4, to `words[at : at + 32]`."""
    philox_words(words, at, seed, index >> 2, position, stream, 0, 0x7FFFFFFF)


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
