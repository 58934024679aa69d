"""What a logit and a temperature count as."""

from typing import Any

from numba import types

from portable_sampling.ops import rows

from ..native.formats import F32, I32, I64
from ..native.functions import Float32, float32, native, primitive
from ..native.vectors import LANES, Vector, maximum, minimum, store
from ..native.views import LogitRow

BANNED, LARGEST = float32(rows.BANNED), float32(rows.LARGEST)
#: As a cutoff, this keeps every token that is not banned.
LOWEST = -LARGEST


@native
def clean(value: Float32) -> Float32:
    return min(value, LARGEST) if value > BANNED else BANNED


@native
def clean_lanes(values: Vector) -> Vector:
    return minimum(maximum(values, BANNED), LARGEST)


@native
def lowered(logit: Float32, penalty: Float32) -> Float32:
    """Subtract from a clean logit, but never ban it."""
    return max(logit - penalty, LOWEST) if logit > BANNED else BANNED


@native
def is_greedy(temperature: Float32) -> bool:
    return not temperature >= rows.GREEDY_BELOW


def _reflect(builder: Any, bits: Any) -> Any:
    """Sign and magnitude to two's complement, or back. The two zeros meet."""
    return builder.select(builder.icmp_signed("<", bits, I32(0)), builder.sub(I32(-(2**31)), bits), bits)


@primitive(types.int64, types.float32)
def sort_key(builder: Any, value: Any) -> Any:
    """Neighbouring floats have neighbouring keys."""
    return builder.sext(_reflect(builder, builder.bitcast(value, I32)), I64)


@primitive(types.float32, types.int64)
def value_of(builder: Any, key: Any) -> Any:
    return builder.bitcast(_reflect(builder, builder.trunc(key, I32)), F32)


@native
def just_above(value: Float32) -> Float32:
    return value_of(sort_key(value) + 1)


@native
def ban_all(logits: LogitRow) -> None:
    whole = len(logits) // LANES * LANES
    for at in range(0, whole, LANES):
        store(logits, at, BANNED)
    for at in range(whole, len(logits)):
        logits[at] = BANNED
