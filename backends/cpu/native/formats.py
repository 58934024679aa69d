"""Element formats, and the LLVM code that converts them to and from float32."""

from typing import Any, NamedTuple

import torch
from llvmlite import ir

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Format(NamedTuple):
    #: Names the format at run time. Its low four bits are an element's bytes.
    code: int
    dtype: torch.dtype
    stored: Any


FLOAT32 = Format(0x14, torch.float32, F32)
BFLOAT16 = Format(0x22, torch.bfloat16, I16)
FLOAT16 = Format(0x32, torch.float16, I16)
INT32 = Format(0x44, torch.int32, I32)
INT64 = Format(0x58, torch.int64, I64)
FLOAT32_CODE, BFLOAT16_CODE, FLOAT16_CODE = FLOAT32.code, BFLOAT16.code, FLOAT16.code  # Native code reads no `Format`.
CODES = {each.dtype: each.code for each in (FLOAT32, BFLOAT16, FLOAT16, INT32, INT64)}


def vector_of(element: Any, like: Any) -> Any:
    """A vector type with as many lanes as the value `like`."""
    return ir.VectorType(element, like.type.count)


def filled(like: Any, value: float) -> Any:
    """A constant of the same scalar or vector type as `like`."""
    return ir.Constant(like.type, [value] * like.type.count if isinstance(like.type, ir.VectorType) else value)


def widen(context: Any, builder: Any, stored: Any, source: Format) -> Any:
    """A vector of stored elements as float32."""
    floats = vector_of(F32, stored)
    if source is FLOAT32:
        return stored
    if source is INT32:
        return builder.sitofp(stored, floats)
    if source is FLOAT16 and _converts_float16(context):
        return builder.fpext(builder.bitcast(stored, vector_of(ir.HalfType(), stored)), floats)
    bits = builder.zext(stored, vector_of(I32, stored))
    if source is BFLOAT16:
        return builder.bitcast(builder.shl(bits, filled(bits, 16)), floats)
    return builder.bitcast(_float16_to_float32(builder, bits), floats)


def narrow(context: Any, builder: Any, floats: Any, target: Format) -> Any:
    """A float32 vector without NaN as stored elements, rounded to the nearest even."""
    if target is FLOAT32:
        return floats
    stored = vector_of(I16, floats)
    if target is FLOAT16 and _converts_float16(context):
        return builder.bitcast(builder.fptrunc(floats, vector_of(ir.HalfType(), floats)), stored)
    bits = builder.bitcast(floats, vector_of(I32, floats))
    rounded = _shift_rounding(builder, bits, 16) if target is BFLOAT16 else _float32_to_float16(builder, bits)
    return builder.trunc(rounded, stored)


def _converts_float16(context: Any) -> bool:
    """Without such instructions LLVM calls a runtime library, which Numba does not link."""
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(",")


def _shift_rounding(builder: Any, bits: Any, shift: int) -> Any:
    is_odd = builder.and_(builder.lshr(bits, filled(bits, shift)), filled(bits, 1))
    almost_half = filled(bits, (1 << shift - 1) - 1)
    return builder.lshr(builder.add(builder.add(bits, almost_half), is_odd), filled(bits, shift))


_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's.


def _float16_to_float32(builder: Any, bits: Any) -> Any:
    magnitude = builder.and_(bits, filled(bits, 0x7FFF))
    shifted = builder.shl(magnitude, filled(bits, 13))
    steps = builder.sitofp(magnitude, vector_of(F32, bits))
    subnormal = builder.bitcast(builder.fmul(steps, filled(steps, 2.0**-24)), bits.type)
    normal = builder.add(shifted, filled(bits, _REBIAS))
    not_finite = builder.or_(shifted, filled(bits, 0x7F800000))
    result = builder.select(builder.icmp_signed("<", magnitude, filled(bits, 0x0400)), subnormal, normal)
    result = builder.select(builder.icmp_signed("<", magnitude, filled(bits, 0x7C00)), result, not_finite)
    return builder.or_(result, builder.shl(builder.xor(bits, magnitude), filled(bits, 16)))


def _float32_to_float16(builder: Any, bits: Any) -> Any:
    magnitude = builder.and_(bits, filled(bits, 0x7FFFFFFF))
    value = builder.bitcast(magnitude, vector_of(F32, bits))
    # Beside 0.5 a float32's last place is 2^-24, which is a subnormal float16's, so the addition does the rounding.
    beside_half = builder.bitcast(builder.fadd(value, filled(value, 0.5)), bits.type)
    subnormal = builder.and_(beside_half, filled(bits, 0x7FF))
    normal = _shift_rounding(builder, builder.sub(magnitude, filled(bits, _REBIAS)), 13)
    result = builder.select(builder.fcmp_ordered("<", value, filled(value, 2.0**-14)), subnormal, normal)
    result = builder.select(builder.fcmp_ordered("<", value, filled(value, 2.0**16)), result, filled(bits, 0x7C00))
    return builder.or_(result, builder.lshr(builder.xor(bits, magnitude), filled(bits, 16)))
