"""Sixteen float32 lanes, which LLVM makes one AVX-512 register, two of AVX2 or four of NEON.

The width is the same everywhere, and so is the order of every sum. Arithmetic and comparisons are operators, a scalar
stands for a vector of its copies, and a comparison with NaN is false.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import lower_cast, models, register_model

from portable_sampling.ops.stream import TILE

from .formats import BFLOAT16, F32, I16, I32, I64, INT32, Format, filled, narrow, widen
from .functions import builtin, primitive
from .views import View, access

LANES = 16
_FLOATS, _INTS, _BITS = (ir.VectorType(element, LANES) for element in (F32, I32, ir.IntType(1)))


class _Vector(types.Type):  # type: ignore[misc]
    def can_convert_from(self, typing_context: Any, other: Any) -> Any:
        return Conversion.safe if self == FLOATS and isinstance(other, types.Float) else None


FLOATS, FLAGS = _Vector("Vector"), _Vector("Flags")
Vector = Annotated[Any, FLOATS]
Flags = Annotated[Any, FLAGS]


@register_model(_Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, _FLOATS if kind == FLOATS else _BITS)


def spread(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(I32, lanes), None))


def lanes_of(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


@lower_cast(types.Float, _Vector)
def _from_scalar(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return spread(builder, context.cast(builder, value, source, types.float32))


def _operator(function: Any, result: Any, operand: Any, emit: Callable[..., Any]) -> None:
    builtin(
        function,
        lambda left, right: result(operand, operand) if operand in (left, right) else None,
        lambda context, builder, signature, values: emit(builder, *values),
        operand,
        operand,
    )


_operator(operator.add, FLOATS, FLOATS, ir.IRBuilder.fadd)
_operator(operator.iadd, FLOATS, FLOATS, ir.IRBuilder.fadd)
_operator(operator.sub, FLOATS, FLOATS, ir.IRBuilder.fsub)
_operator(operator.mul, FLOATS, FLOATS, ir.IRBuilder.fmul)
_operator(operator.truediv, FLOATS, FLOATS, ir.IRBuilder.fdiv)
_operator(operator.and_, FLAGS, FLAGS, ir.IRBuilder.and_)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "!=": operator.ne}
for _symbol, _function in _COMPARISONS.items():
    _operator(_function, FLAGS, FLOATS, lambda builder, x, y, symbol=_symbol: builder.fcmp_ordered(symbol, x, y))


@primitive(FLOATS, FLOATS)
def vector(builder: Any, value: Any) -> Any:
    return value


@primitive(FLOATS, FLAGS, FLOATS, FLOATS)
def where(builder: Any, flags: Any, x: Any, y: Any) -> Any:
    return builder.select(flags, x, y)


@primitive(FLOATS, FLOATS, FLOATS, FLOATS)
def multiply_add(builder: Any, x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, in one instruction where the processor has one."""
    return call_llvm(builder, "llvm.fmuladd.v16f32", _FLOATS, x, y, z)


@primitive(FLOATS)
def lane_numbers(builder: Any) -> Any:
    return ir.Constant(_FLOATS, list(map(float, range(LANES))))


@primitive(FLOATS, FLOATS, FLOATS)
def maximum(builder: Any, x: Any, y: Any) -> Any:
    """y where x is NaN, which on x86 is one instruction."""
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@primitive(FLOATS, FLOATS, FLOATS)
def minimum(builder: Any, x: Any, y: Any) -> Any:
    """y where x is NaN."""
    return builder.select(builder.fcmp_ordered("<", x, y), x, y)


def _reduction(combine: Callable[..., Any]) -> Any:
    @primitive(types.float32, FLOATS)
    def reduce(builder: Any, x: Any) -> Any:
        while (half := x.type.count // 2) > 0:
            x = combine(builder, *(lanes_of(builder, x, x, list(range(start, start + half))) for start in (0, half)))
        return builder.extract_element(x, I32(0))

    return reduce


largest, smallest, total = _reduction(maximum), _reduction(minimum), _reduction(ir.IRBuilder.fadd)


@primitive(types.int64, FLAGS)
def bits_of(builder: Any, flags: Any) -> Any:
    """Bit i is lane i."""
    return builder.zext(builder.bitcast(flags, I16), I64)


@primitive(FLAGS, types.int64, types.int64)
def flags_of(builder: Any, word: Any, first: Any) -> Any:
    """Lane i is bit `first + i` of a 32-bit word."""
    lanes = ir.Constant(_INTS, [1 << lane for lane in range(LANES)])
    tested = builder.shl(lanes, spread(builder, builder.trunc(first, I32)))
    return builder.icmp_signed("!=", builder.and_(spread(builder, builder.trunc(word, I32)), tested), filled(lanes, 0))


@primitive(types.int64, types.int64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.false_bit)


LOWEST_POWER = -100.0  # Far above the subnormals, on which arithmetic is slow.
_ROUNDER = 1.5 * 2**23  # Adding it rounds to a whole number, and leaves that in the low bits.
# 2^x on [-1/2, 1/2] with the least relative error, 1e-7, among the quintics that give 1 at 0.
_EXP2 = (1.0, 0.69314700365, 0.24022242427, 0.05550733581, 0.00967151299, 0.00132647273)


@primitive(FLOATS, FLOATS)
def exp2(builder: Any, power: Any) -> Any:
    """For powers up to 0. Those below -100 count as -100, and so does NaN."""
    power = maximum(builder, power, filled(power, LOWEST_POWER))
    shifted = builder.fadd(power, filled(power, _ROUNDER))
    fraction = builder.fsub(power, builder.fsub(shifted, filled(power, _ROUNDER)))
    value = filled(power, _EXP2[-1])
    for coefficient in _EXP2[-2::-1]:
        value = multiply_add(builder, value, fraction, filled(power, coefficient))
    whole = builder.bitcast(shifted, _INTS)
    return builder.bitcast(builder.add(builder.bitcast(value, _INTS), builder.shl(whole, filled(whole, 23))), _FLOATS)


#: `rough_exp2` is from 1 to this many times the true value.
ROUGHNESS = 1.0616


@primitive(FLOATS, FLOATS)
def rough_exp2(builder: Any, power: Any) -> Any:
    """As `exp2`, by straight lines between whole powers, which is how a float's bits count."""
    power = maximum(builder, power, filled(power, LOWEST_POWER))
    one = filled(power, 127 * 2**23 + 256)  # A little more than 1's bits, so that rounding never goes below.
    bits = multiply_add(builder, power, filled(power, 2**23), one)
    return builder.bitcast(builder.fptosi(bits, _INTS), _FLOATS)


def _on_views(result: Any, *operands: Any) -> Callable[[Callable[..., Any]], Any]:
    """`f(view, first, *operands)` on the elements from `first` on, written as `emit(context, builder, access, ...)`."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def each_format(count: int, body: Callable[[Format, Any], Any]) -> list[Any]:
                return access(context, builder, signature.args[0], values[0], values[1], count, body)

            value = emit(context, builder, each_format, *values[2:])
            return context.get_dummy_value() if value is None else value

        builtin(emit, lambda kind, *_: result(kind, types.int64, *operands) if isinstance(kind, View) else None, lower)
        return emit

    return define


@_on_views(FLOATS)
def load(context: Any, builder: Any, each_format: Any) -> Any:
    return each_format(LANES, lambda source, at: [widen(context, builder, builder.load(at, align=1), source)])[0]


def _unordered_load(vectors: int) -> Any:
    """Makes a load of several vectors' elements in any order, which spares bfloat16 its shuffles."""

    @_on_views(types.UniTuple(FLOATS, vectors))
    def load_vectors(context: Any, builder: Any, each_format: Any) -> Any:
        def read(source: Format, pointer: Any) -> list[Any]:
            part = _INTS if source is BFLOAT16 else ir.VectorType(source.stored, LANES)
            first, count = builder.bitcast(pointer, part.as_pointer()), vectors // 2 if source is BFLOAT16 else vectors
            parts = [builder.load(builder.gep(first, [I32(at)]), align=1) for at in range(count)]
            if source is not BFLOAT16:
                return [widen(context, builder, each, source) for each in parts]
            halves = ((builder.shl(x, filled(x, 16)), builder.and_(x, filled(x, -(1 << 16)))) for x in parts)
            return [builder.bitcast(half, _FLOATS) for both in halves for half in both]

        return cgutils.pack_array(builder, each_format(vectors * LANES, read))

    return load_vectors


#: These load two vectors and a whole tile. The elements come in any order.
load_unordered, load_tile = _unordered_load(2), _unordered_load(TILE // LANES)


@_on_views(types.none, FLOATS)
def store(context: Any, builder: Any, each_format: Any, values: Any) -> None:
    """The values must not be NaN."""

    def write(target: Format, pointer: Any) -> None:
        assert target is not INT32
        builder.store(narrow(context, builder, values, target), pointer, align=1)

    each_format(LANES, write)


@_on_views(types.int64, FLAGS, FLOATS)
def store_packed(context: Any, builder: Any, each_format: Any, flags: Any, values: Any) -> Any:
    """Write the flagged lanes side by side, and return their number. It may overwrite a whole float32 vector."""
    bits = bits_of(builder, flags)

    def write(_: Format, pointer: Any) -> None:
        others = ir.Constant(_FLOATS, ir.Undefined)
        packed = call_llvm(builder, "llvm.experimental.vector.compress.v16f32", _FLOATS, values, flags, others)
        builder.store(packed, pointer, align=1)

    # Only AVX-512 has an instruction for this. Elsewhere a branch is cheaper, since most vectors have no flag.
    has_instruction = "+avx512f" in context.codegen().magic_tuple()[2].split(",")
    with builder.if_then(cgutils.true_bit if has_instruction else cgutils.is_not_null(builder, bits)):
        each_format(LANES, write)
    return builder.ctpop(bits)


@_on_views(types.none, FLAGS)
def keep_only(context: Any, builder: Any, each_format: Any, kept: Any) -> None:
    """Write -inf to the other lanes. Those kept keep their bits."""

    def write(target: Format, pointer: Any) -> None:
        banned = narrow(context, builder, ir.Constant(_FLOATS, [float("-inf")] * LANES), target)
        builder.store(builder.select(kept, builder.load(pointer, align=1), banned), pointer, align=1)

    each_format(LANES, write)


_PREFETCH_BYTES, _CACHE_LINE = 2048, 64


def _prefetch(builder: Any, pointer: Any, ahead: int) -> None:
    address = builder.gep(builder.bitcast(pointer, ir.IntType(8).as_pointer()), [I32(ahead)])  # Any is harmless.
    for_reading, keep_near, is_data = I32(0), I32(3), I32(1)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, keep_near, is_data)


def prefetch_beyond(builder: Any, pointer: Any, size: int) -> None:
    """For a pass that reads `size` bytes at a time: the processor's own prefetcher stops at the end of each page."""
    for ahead in range(_PREFETCH_BYTES, _PREFETCH_BYTES + size, _CACHE_LINE):
        _prefetch(builder, pointer, ahead)


@_on_views(types.none)
def prefetch_ahead(context: Any, builder: Any, each_format: Any) -> None:
    """For a pass that is about to load this vector."""
    each_format(LANES, lambda source, pointer: prefetch_beyond(builder, pointer, 1))


@_on_views(types.none)
def prefetch_beyond_tile(context: Any, builder: Any, each_format: Any) -> None:
    """For a pass that is about to load this tile."""
    each_format(TILE, lambda source, pointer: prefetch_beyond(builder, pointer, TILE * source.dtype.itemsize))


@_on_views(types.none)
def prefetch(context: Any, builder: Any, each_format: Any) -> None:
    """One element."""
    each_format(1, lambda source, pointer: _prefetch(builder, pointer, 0))
