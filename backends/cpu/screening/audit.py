"""Comparing the weights with the checksums that were taken when the 8-bit copy was made."""

from typing import Any

from llvmlite import ir
from numba import types

from portable_sampling.ops.coarse_copy import AUDIT_PARTS, LINEAR, QUADRATIC, SPOT_CHANNELS

from ..native.formats import I32, I64, filled
from ..native.functions import inlined, native, primitive
from ..native.vectors import (
    FLOATS,
    LANES,
    call_llvm,
    lane_numbers,
    load,
    prefetch,
    prefetch_ahead,
    spread,
    vector,
    where,
)
from ..native.views import Ints, LogitRow, Logits

_WORDS = ir.VectorType(I32, LANES)
#: The spot check fetches a row this many tokens before it reads it.
_TOKENS_AHEAD = 32
assert SPOT_CHANNELS == LANES


@primitive(types.int64, FLOATS, types.int64)
def _terms(builder: Any, weights: Any, first: Any) -> Any:
    """What the weights of the channels from `first` on add to their token's checksum."""

    def folded(words: Any) -> Any:
        return builder.xor(words, builder.lshr(words, filled(words, 16)))

    k = builder.add(spread(builder, builder.trunc(first, I32)), _WORDS(list(range(LANES))))
    factors = builder.mul(builder.add(builder.mul(k, filled(k, QUADRATIC)), filled(k, LINEAR)), k)
    terms = folded(builder.mul(folded(builder.bitcast(weights, _WORDS)), builder.or_(factors, filled(k, 1))))
    return builder.sext(call_llvm(builder, "llvm.vector.reduce.add.v16i32", I32, terms), I64)


@native
def _checksum(weights: LogitRow) -> int:
    """The low 32 bits are a checksum of `checksums_of`."""
    checksum, end = 0, len(weights) // LANES * LANES
    for at in range(0, end, LANES):
        prefetch_ahead(weights, at)
        checksum += _terms(load(weights, at), at)
    for at in range(end, len(weights)):
        checksum += _terms(where(lane_numbers() < 1.0, vector(weights[at]), 0.0), at)
    return checksum


@inlined
def _spot_checksum(weights: LogitRow) -> int:
    return _terms(load(weights, 0), 0) if len(weights) >= LANES else _checksum(weights)


@native
def spot_check(weight: Logits, checksums: Ints, first: int, end: int, stale: Ints) -> None:
    """Check the first SPOT_CHANNELS weights of the tokens from `first` up to `end`."""
    differences, last_token = 0, len(weight) - 1
    for token in range(first, min(end, len(weight))):
        prefetch(weight[min(token + _TOKENS_AHEAD, last_token)], 0)
        differences |= _spot_checksum(weight[token]) - checksums[token]
    if differences & 0xFFFFFFFF:
        stale[0] = 1


@native
def audit_next_part(weight: Logits, checksums: Ints, next_part: Ints, stale: Ints) -> None:
    size, part = -(-len(weight) // AUDIT_PARTS), next_part[0] % AUDIT_PARTS
    next_part[0] = (part + 1) % AUDIT_PARTS
    for token in range(part * size, min((part + 1) * size, len(weight))):
        if (_checksum(weight[token]) - checksums[token]) & 0xFFFFFFFF:
            stale[0] = 1
