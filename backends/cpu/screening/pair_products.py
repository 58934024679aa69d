"""`vdpbf16ps`, which multiplies pairs of bfloat16 numbers and adds them in float32, at twice the rate of float32.

It serves bfloat16 weights and a hidden state whose values are all bfloat16 numbers, as a bfloat16 model's are. It reads
a subnormal number as 0. A state therefore does not qualify if it has one, or if it is so large that a subnormal weight
could matter.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ..native.formats import I16, I64
from ..native.functions import builtin, inlined, native, primitive
from ..native.vectors import FLOATS, LANES, call_llvm
from ..native.views import INTS, LOGIT_ROW, Floats, Ints, access

#: The channels that one instruction takes.
PAIR_LANES = 2 * LANES
#: The float32 bits of the smallest normal number, and of 2 ** 24.
_SMALLEST, _LARGEST = 0x00800000, 0x4B800000


class _Bfloat16(ir.Type):  # type: ignore[misc]
    """llvmlite has no such type."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat16)

    def __hash__(self) -> int:
        return hash(_Bfloat16)


def _has_instruction(context: Any) -> bool:
    return "+avx512bf16" in context.codegen().magic_tuple()[2].split(",")


def has_pair_products() -> Any:
    """Whether the processor for which the code is being compiled has the instruction."""


def add_pairs(sums: Any, weights: Any, pairs: Any, at: int) -> Any:
    """`sums` plus the products of the PAIR_LANES channels from `at` on. `pairs` is what `pack_pairs` wrote."""


def _lower_add_pairs(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    sums, weights, pairs, at = values
    if not _has_instruction(context):
        return sums

    def read(_: Any, pointer: Any) -> list[Any]:
        halves = builder.load(builder.bitcast(pointer, ir.VectorType(I16, PAIR_LANES).as_pointer()), align=1)
        return [builder.bitcast(halves, ir.VectorType(_Bfloat16(), PAIR_LANES))]

    left = access(context, builder, LOGIT_ROW, weights, at, PAIR_LANES, read)
    right = access(context, builder, INTS, pairs, builder.lshr(at, I64(1)), LANES, read)
    return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *left, *right)


builtin(has_pair_products, types.boolean, lambda context, *_: ir.IntType(1)(_has_instruction(context)))
builtin(add_pairs, lambda *_: FLOATS(FLOATS, LOGIT_ROW, INTS, types.int64), _lower_add_pairs)


@primitive(types.int64, types.float32)
def _bits(builder: Any, value: Any) -> Any:
    return builder.zext(builder.bitcast(value, ir.IntType(32)), I64)


@inlined
def _qualifies(bits: int) -> bool:
    magnitude = bits & 0x7FFFFFFF
    return (bits & 0xFFFF == 0) & ((magnitude == 0) | ((magnitude >= _SMALLEST) & (magnitude <= _LARGEST)))


@native
def pack_pairs(state: Floats, pairs: Ints) -> None:
    """Write a state as bfloat16, two channels to a word. The last word says whether the state qualifies."""
    qualifies = True
    for word in range(len(state) // 2):
        low, high = _bits(state[2 * word]), _bits(state[2 * word + 1])
        pairs[word], qualifies = high | low >> 16, qualifies & _qualifies(low) & _qualifies(high)
    pairs[len(pairs) - 1] = qualifies
