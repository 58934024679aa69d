"""Reading the store of earlier outputs, and the hashes of its index."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from portable_sampling.ops import suffix_store as definition

from ..common.scalars import MAX_VOCAB

GAP = constexpr(definition.GAP)
WAYS = constexpr(definition.WAYS)
LEVELS = constexpr(len(definition.CONTEXTS))
_CONTEXTS = constexpr(sum(length << 5 * level for level, length in enumerate(definition.CONTEXTS)))
_LONGEST_CONTEXT = constexpr(definition.CONTEXTS[-1])
_MAX_TOTAL = constexpr(definition.MAX_TOTAL)
_MASK = constexpr(definition.HASH_MASK)
_FIRST_FACTOR, _SECOND_FACTOR = map(constexpr, definition.HASH_FACTORS)


@triton.jit
def scramble(x: tensor) -> tensor:
    """Only the low 31 bits count, so int32 arithmetic that wraps gives what the definition's int64 does."""
    x = (x * _FIRST_FACTOR) & _MASK
    x = ((x ^ (x >> 15)) * _SECOND_FACTOR) & _MASK
    return x ^ (x >> 15)


@triton.jit
def token_at(text: tensor, at: tensor, present: tensor) -> tensor:
    """GAP where no token is present. Ascend reads every lane whatever the mask, so those lanes read entry 0."""
    return as_token(tl.load(text + tl.where(present, at, 0), mask=present, other=GAP))


@triton.jit
def as_token(token: tensor) -> tensor:
    return tl.where((token >= 0) & (token < MAX_VOCAB), token, GAP)


@triton.jit
def context_hash(text: tensor, end: tensor, readable: tensor, level: tensor) -> tensor:
    """The hash of the tokens before `end`, of which there are `readable`."""
    length, hashed = (tl.full(level.shape, _CONTEXTS, tl.int32) >> (level * 5)) & 31, (end + level) * 0
    for back in tl.static_range(_LONGEST_CONTEXT):
        term = scramble((token_at(text, end - 1 - back, readable > back) + 2) * WAYS + back)
        hashed += tl.where(length > back, term, 0)
    return hashed


@triton.jit
def read_total(store_total: tensor) -> tensor:
    return tl.minimum(tl.maximum(tl.load(store_total), 0), _MAX_TOTAL)
