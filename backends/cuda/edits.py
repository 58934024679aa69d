"""The mask, the biases and the penalties on a GPU, with the same results as the shared `edits.edited`.

A GPU's pass over the logits is limited by the instructions that it issues. This form cleans the logits only once, at
the end, and reads each group's bits as one byte.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..kernels.common import scalars
from ..kernels.common.blocks import is_set, load_block
from ..kernels.common.scalars import BANNED, LARGEST, row_of
from ..kernels.sample.edits import bit_of
from ..triton_builds import interpreting
from .biases import load_biases

#: A group is the tokens of one vector load, and of one byte of a bitset.
GROUP = constexpr(8)
SIMT = constexpr(True)
# NVIDIA's maximum ignores every NaN. AMD's may keep a signalling one, and Triton 3.6's interpreter keeps them all.
_MAXIMUM_IGNORES_NAN = constexpr(not torch.version.hip and not interpreting())


@triton.jit
def _as_float32(x: tensor) -> tensor:
    """The compiler's own conversion takes two instructions for every second bfloat16, and this takes one."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def clean(x: tensor) -> tensor:
    """As `scalars.clean`. On NVIDIA's GPUs it takes two instructions and no predicate."""
    return tl.minimum(tl.maximum(_as_float32(x), BANNED), LARGEST) if _MAXIMUM_IGNORES_NAN else scalars.clean(x)


@triton.jit
def _is_set(bits: tensor) -> tensor:
    """The form without shifts, which compiles to one test for each bit."""
    return is_set(bits, GROUP, False)


@triton.jit
def _load_bits(bitset: tensor, words: tensor, group: tensor, other: tensor) -> tensor:
    """Each group's byte of a bitset, or `other` past the last word."""
    return tl.load(bitset.to(tl.pointer_type(tl.uint8)) + group, mask=group < 4 * words, other=other).to(tl.int32)


@triton.jit
def _with_drafts(
    bits: tensor, counts: tensor, first: tensor, last: tensor, group: tensor, drafts: tensor, max_drafts: tensor
) -> tuple[tensor, tensor]:
    """The seen bits and the counts, once the drafts before this row are added."""
    for step in range(max_drafts):
        draft = tl.load(drafts + step)
        if (draft >= first) & (draft <= last):
            bit = bit_of(draft, group, GROUP)
            counts = tl.where(_is_set(bit), tl.where(_is_set(bits), counts, 0) + 1, counts)
            bits |= bit
    return bits, counts


@triton.jit
def _penalized(
    x: tensor, counts: tensor, repetition: tensor, reciprocal: tensor, frequency: tensor, presence: tensor
) -> tensor:
    x, counts = tl.minimum(x, LARGEST), counts.to(tl.float32)
    x = x * tl.where(x > 0, reciprocal, repetition) - frequency * counts
    return tl.fma(tl.clamp(counts, 0.0, 1.0), -presence, x)  # The factor is 0 or 1, so fusing changes nothing.


@triton.jit
def edited(
    loaded: tensor,
    first: tensor,
    last: tensor,
    group: tensor,
    vocab: tensor,
    row: tensor,
    slot: tensor,
    mask: tensor,
    mask_stride: tensor,
    mask_words: tensor,
    mask_flagged: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    seen: tensor,
    seen_stride: tensor,
    counts: tensor,
    counts_stride: tensor,
    penalties: tensor,
    earlier: tensor,
    max_drafts: tensor,
    bias_index: tensor,
    bias_values: tensor,
    biased: tensor,
) -> tensor:
    """Clean logits after every edit, for a block whose tokens lie in [first, last] and whose groups are `group`.

    The index and the values are this row's table of biases, and `biased` is how many biases it has.
    """
    mask, masked = row_of(mask, mask_stride, row), mask_words >= 0
    if mask_flagged != 0:
        masked = tl.load(mask + mask_words) != 0
    r, f, p = 1.0, 0.0, 0.0
    if penalties != 0:
        r, f, p = tl.load(repetition + slot), tl.load(frequency + slot), tl.load(presence + slot)

    allowed = _load_bits(mask, tl.where(masked, mask_words, 0), group, tl.where(masked, 0, 0xFF))
    x = _as_float32(loaded)
    if biased > 0:
        x = clean(x) + load_biases(bias_index, bias_values, vocab, group, GROUP)
    if ((r == 1) & (f == 0) & (p == 0)) == 0:
        bits = _load_bits(row_of(seen, seen_stride, slot), (vocab + 31) // 32, group, 0)
        reciprocal = tl.div_rn(1.0, r)  # A division branches, so it is kept apart from the work on the block.
        counted = load_block(row_of(counts, counts_stride, slot), vocab, first, group, bits != 0, 0, GROUP, SIMT)
        bits, counted = _with_drafts(bits, counted, first, last, group, earlier + row * max_drafts, max_drafts)
        x = tl.where(_is_set(bits) & (x > BANNED), _penalized(x, counted, r, reciprocal, f, p), x)
    return tl.where(_is_set(allowed), clean(x), BANNED)
