"""A tile's maximum straight from the logits, which is where nearly all of a draw's time goes.

Sixteen-bit floats are compared as integers, twice as many at a time. If any is positive, the largest signed integer is
the maximum; and if none is, the smallest unsigned one.
"""

import sys
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types

from portable_sampling.ops.stream import TILE

from ..native import vectors
from ..native.formats import F32, FLOAT32, I16, I32, Format, filled, narrow, widen
from ..native.functions import Float32, builtin
from ..native.vectors import LANES, call_llvm, prefetch_beyond, spread
from ..native.views import INTS, LOGIT_ROW, Ints, LogitRow, access
from .bitsets import TILE_WORDS

_BANNED = ir.Constant(ir.VectorType(F32, LANES), [float("-inf")] * LANES)


def tile_maximum(logits: LogitRow, tile: int) -> Float32:
    """Of a whole tile. It may be +inf, and NaN means that a NaN was in the way."""


def maximum_among(logits: LogitRow, tile: int, words: Ints) -> Float32:
    """The same for the tokens whose bit is set."""


def _of_float32(builder: Any, parts: list[Any]) -> Any:
    def best_of(some: list[Any]) -> Any:
        return reduce(lambda best, part: vectors.maximum(builder, part, best), some, _BANNED)

    return vectors.largest(builder, vectors.maximum(builder, best_of(parts[::2]), best_of(parts[1::2])))


def _of_16_bits(context: Any, builder: Any, parts: list[Any], source: Format) -> Any:
    def extreme(name: str) -> Any:
        lanes = reduce(lambda x, y: call_llvm(builder, f"llvm.{name}.v16i16", x.type, x, y), parts)
        return call_llvm(builder, f"llvm.vector.reduce.{name}.v16i16", I16, lanes)

    signed = extreme("smax")
    bits = builder.select(builder.icmp_signed("<", signed, I16(0)), extreme("umin"), signed)
    return builder.extract_element(widen(context, builder, spread(builder, bits, 1), source), I32(0))


def _flags(builder: Any, words: Any, part: int, source: Format) -> Any:
    """Which of a part's tokens have their bit set, tested in lanes as wide as the logits."""
    if source is FLOAT32:
        word = builder.load(builder.gep(builder.bitcast(words, I32.as_pointer()), [I32(part // 2)]), align=4)
        tested = [1 << part % 2 * LANES + lane for lane in range(LANES)]
    else:
        half = part ^ (sys.byteorder == "big")
        word = builder.load(builder.gep(builder.bitcast(words, I16.as_pointer()), [I32(half)]), align=2)
        tested = [1 << lane for lane in range(LANES)]
    bits = builder.and_(spread(builder, word), ir.Constant(ir.VectorType(word.type, LANES), tested))
    return builder.icmp_unsigned("!=", bits, filled(bits, 0))


def _emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    logits, tile, *bitset = values
    words = None
    if bitset:
        first_word = builder.mul(tile, tile.type(TILE_WORDS))
        (words,) = access(context, builder, INTS, bitset[0], first_word, TILE_WORDS, lambda _, pointer: [pointer])

    def read(source: Format, pointer: Any) -> list[Any]:
        first = builder.bitcast(pointer, ir.VectorType(source.stored, LANES).as_pointer())
        parts = [builder.load(builder.gep(first, [I32(part)]), align=1) for part in range(TILE // LANES)]
        prefetch_beyond(builder, pointer, TILE * source.dtype.itemsize)
        if words is not None:
            banned = narrow(context, builder, _BANNED, source)
            parts = [builder.select(_flags(builder, words, at, source), part, banned) for at, part in enumerate(parts)]
        return [_of_float32(builder, parts) if source is FLOAT32 else _of_16_bits(context, builder, parts, source)]

    return access(context, builder, LOGIT_ROW, logits, builder.mul(tile, tile.type(TILE)), TILE, read)[0]


builtin(tile_maximum, lambda *given: types.float32(LOGIT_ROW, types.int64), _emit)
builtin(maximum_among, lambda *given: types.float32(LOGIT_ROW, types.int64, INTS), _emit)
