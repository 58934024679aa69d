"""The 32-bit MurmurHash3 of SGLang's watermark, for one value or for 32 tokens at a time."""

from typing import Any

from llvmlite import ir
from numba import types

from portable_sampling.ops.marks import FINISHERS, SCRAMBLERS, STATE_STEP

from ..native.formats import I32, filled
from ..native.functions import builtin, primitive
from ..native.vectors import spread
from ..native.views import INTS, access
from .noise import WORDS_AT_ONCE


def _rotated(builder: Any, word: Any, bits: int) -> Any:
    return builder.or_(builder.shl(word, filled(word, bits)), builder.lshr(word, filled(word, 32 - bits)))


def _mix(builder: Any, state: Any, word: Any) -> Any:
    scrambled = _rotated(builder, builder.mul(word, filled(word, SCRAMBLERS[0])), 15)
    state = _rotated(builder, builder.xor(state, builder.mul(scrambled, filled(word, SCRAMBLERS[1]))), 13)
    return builder.add(builder.mul(state, filled(word, 5)), filled(word, STATE_STEP))


def _finish(builder: Any, state: Any, num_words: Any) -> Any:
    state = builder.xor(state, builder.mul(num_words, filled(state, 4)))
    for bits, multiplier in zip((16, 13, 16), (*FINISHERS, 1), strict=True):
        state = builder.mul(builder.xor(state, builder.lshr(state, filled(state, bits))), filled(state, multiplier))
    return state


@primitive(types.uint32, types.uint32, types.uint32)
def murmur_mix(builder: Any, state: Any, word: Any) -> Any:
    """The state after one more word. It starts at 0."""
    return _mix(builder, state, word)


@primitive(types.uint32, types.uint32, types.uint32)
def murmur_finish(builder: Any, state: Any, num_words: Any) -> Any:
    return _finish(builder, state, num_words)


def murmur_words(words: Any, state: int, first: int) -> None:
    """Write 32 hashes to `words`. Each is of the three words in `state`, and of one token from `first` on."""


def _emit_words(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    words, state, first = values[0], *(spread(builder, value, WORDS_AT_ONCE) for value in values[1:])
    tokens = builder.add(first, ir.Constant(ir.VectorType(I32, WORDS_AT_ONCE), list(range(WORDS_AT_ONCE))))
    hashes = _finish(builder, _mix(builder, state, tokens), filled(tokens, 4))

    def write(_: Any, pointer: Any) -> None:
        builder.store(hashes, pointer, align=1)

    access(context, builder, INTS, words, context.get_constant(types.int64, 0), WORDS_AT_ONCE, write)
    return context.get_dummy_value()


builtin(murmur_words, lambda *given: types.none(INTS, types.uint32, types.uint32), _emit_words)
