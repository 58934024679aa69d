"""Comparing the weights with the checksums that were taken when the 8-bit copy was made."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from portable_sampling.ops import coarse_copy

from ..common.launch import kernel
from ..common.scalars import row_of

AUDIT_PARTS, _LINEAR, _QUADRATIC = map(constexpr, (coarse_copy.AUDIT_PARTS, coarse_copy.LINEAR, coarse_copy.QUADRATIC))
_SPOT_CHANNELS, _SPOT_TOKENS, _LANES = map(constexpr, (coarse_copy.SPOT_CHANNELS, 64, 1024))


@triton.jit
def _folded(words: tensor) -> tensor:
    return words ^ (words >> 16) & 0xFFFF


@triton.jit
def _terms(weights: tensor, k: tensor) -> tensor:
    """What the weights of channels `k` add to their token's checksum."""
    bits = weights.to(tl.float32).to(tl.int32, bitcast=True)
    return _folded(_folded(bits) * ((k * _QUADRATIC + _LINEAR) * k | 1))


@kernel("weight", "weight_stride", "width")
def audit(
    jobs: tensor,
    vocab: tensor,
    weight: tensor,
    weight_stride: tensor,
    width: tensor,
    checksums: tensor,
    checksum_stride: tensor,
    next_part: tensor,
    stale: tensor,
) -> None:
    """A job spot-checks AUDIT_PARTS tokens, and audits one token of the part. `find_levels` moves `next_part` on."""
    first_of_part = (tl.load(next_part) & (AUDIT_PARTS - 1)) * jobs
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        changed, channel = tl.zeros((_SPOT_TOKENS,), tl.int32), tl.arange(0, _SPOT_CHANNELS)[None, :]
        for first in range(0, AUDIT_PARTS, _SPOT_TOKENS):
            token = job * AUDIT_PARTS + first + tl.arange(0, _SPOT_TOKENS)
            is_read = (token < vocab)[:, None] & (channel < width)
            weights = tl.load(row_of(weight, weight_stride, token[:, None]) + channel, mask=is_read, other=0.0)
            expected = tl.load(checksums + token, mask=token < vocab, other=0)
            changed += (tl.sum(_terms(weights, channel), axis=1) != expected).to(tl.int32)
        audited = tl.minimum(first_of_part + job, vocab - 1)
        sums, own = tl.zeros((_LANES,), tl.int32), row_of(weight, weight_stride, audited)
        for first in range(0, width, _LANES):
            k = first + tl.arange(0, _LANES)
            sums += _terms(tl.load(own + k, mask=k < width, other=0.0), k)
        if (tl.sum(changed) != 0) | (tl.sum(sums) != tl.load(checksums + checksum_stride + audited)):
            tl.atomic_max(stale, 1)
