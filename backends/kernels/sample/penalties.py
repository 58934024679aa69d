"""The arithmetic of the penalties and of DRY, which rounds exactly as the references do."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..common.blocks import is_set, load_block
from ..common.scalars import BANNED, LARGEST, at_most


@triton.jit
def is_neutral(repetition: tensor, frequency: tensor, presence: tensor) -> tensor:
    return (repetition == 1) & (frequency == 0) & (presence == 0)


@triton.jit
def inverse_of(repetition: tensor, DIV_RN: constexpr) -> tensor:
    if DIV_RN:  # Intel's is wrong at 0, whose inverse is the infinity with the same sign.
        infinite = (tl.cast(repetition, tl.float32).to(tl.int32, bitcast=True) | 0x7F800000).to(
            tl.float32, bitcast=True
        )
        inverse = tl.where(repetition == 0, infinite, tl.div_rn(1.0, repetition))
    else:
        inverse = 1.0 / repetition
    return inverse


@triton.jit
def penalized(
    x: tensor,
    touched: tensor,
    count: tensor,
    repetition: tensor,
    inverse: tensor,
    frequency: tensor,
    presence: tensor,
    SIMT: constexpr,
) -> tensor:
    """The float32 logits, with the three penalties on the touched ones. Neither they nor the result need be clean."""
    count, finite = count.to(tl.float32), at_most(x, LARGEST, SIMT)
    after = finite * tl.where(finite > 0, inverse, repetition) - frequency * count
    if SIMT:  # This takes one instruction fewer. The factor is 0 or 1, so fusing changes nothing.
        after = tl.fma(tl.clamp(count, 0.0, 1.0), -presence, after)
    else:
        after -= tl.where(count > 0, presence, presence * 0.0)
    return tl.where(touched & (x > BANNED), after, x)


@triton.jit
def bit_of(token: tensor, group: tensor, GROUP: constexpr) -> tensor:
    """One token as its group's bit, which takes far fewer registers than comparing every id. -1 is in no group."""
    return tl.where(group == tl.where(token < 0, -1, token // GROUP), 1 << (token & (GROUP - 1)), 0)


@triton.jit
def penalized_block(
    x: tensor,
    vocab: tensor,
    first: tensor,
    group: tensor,
    bits: tensor,
    counts: tensor,
    repetition: tensor,
    inverse: tensor,
    frequency: tensor,
    presence: tensor,
    drafts: tensor,
    num_drafts: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
    CONTIGUOUS: constexpr,
) -> tensor:
    """A block after the penalties. `counts` is the slot's row, and `bits` is this block's part of its seen bits."""
    if not SIMT:
        # A vector unit cannot skip groups, so it stops after the last seen one. Repetition alone needs no counts.
        groups = first // GROUP + tl.arange(0, group.shape[0])
        seen_end = tl.max(tl.where(tl.reshape(bits, (group.shape[0],)) != 0, groups + 1, 0)) * GROUP
        vocab = tl.where((frequency == 0) & (presence == 0), 0, tl.minimum(vocab, seen_end))
    counted = load_block(counts, vocab, first, group, bits != 0, 0, GROUP, SIMT)
    for step in range(num_drafts):
        draft = tl.load(drafts + step)
        if ((draft >= first) & (draft < first + x.numel)) if CONTIGUOUS else (draft >= 0):
            bit = bit_of(draft, group, GROUP)
            counted = tl.where(is_set(bit, GROUP, False), tl.where(is_set(bits, GROUP, False), counted, 0) + 1, counted)
            bits |= bit
    return penalized(x, is_set(bits, GROUP, False), counted, repetition, inverse, frequency, presence, SIMT)


@triton.jit
def with_dry(x: tensor, exponent: tensor, most: tensor, multiplier: tensor, base: tensor) -> tensor:
    """Clean logits, less DRY's penalty where the exponent is not negative. No exponent is above `most`."""
    power, rest = tl.full(x.shape, 1.0, tl.float32), tl.maximum(exponent, 0)
    while most > 0:
        power = tl.where((rest & 1) != 0, power * base, power)
        base, rest, most = base * base, rest >> 1, most >> 1
    after = tl.maximum(x - tl.minimum(multiplier * power, LARGEST), -LARGEST)
    return tl.where((exponent >= 0) & (x > BANNED), after, x)
