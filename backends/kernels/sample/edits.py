"""Masks, bias and penalties, applied in registers to logits on their way to the summary or the draw.

`cuda/edits.py` has a form of `edited` that issues fewer instructions. The two must give the same results.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..common.blocks import is_set, load_bits, load_block
from ..common.scalars import BANNED, MAX_INT, clean, row_of

_BIAS_LANES = constexpr(512)


class Edits(NamedTuple):
    """The edits as kernel arguments. An absent feature has dummy tensors, which are never read."""

    mask: Tensor
    mask_stride: int
    mask_words: int  # -1: no mask.
    mask_flagged: int  # 1: the word after each row's last says whether that row's mask applies.
    repetition: Tensor
    frequency: Tensor
    presence: Tensor
    seen: Tensor
    seen_stride: int
    counts: Tensor
    counts_stride: int
    penalties: int
    earlier: Tensor
    max_drafts: int
    bias_ids: Tensor
    bias_ids_stride: int
    bias_values: Tensor
    bias_values_stride: int
    num_bias: Tensor
    bias_capacity: int

    @classmethod
    def none(cls, scratch: Tensor, words: Tensor) -> "Edits":
        """`scratch` and `words` are any aligned float32 and int32 tensors."""
        mask, penalties = (words, 0, -1, 0), (scratch, scratch, scratch, words, 0, words, 0, 0)
        return cls._make((*mask, *penalties, words, 0, words, 0, scratch, 0, words, 0))

    def with_mask(self, mask: Tensor | None) -> "Edits":
        return self if mask is None else self._replace(mask=mask, mask_stride=mask.stride(0), mask_words=mask.shape[1])

    def with_merged(self, merged: Tensor) -> "Edits":
        """With masks that each end in their flag."""
        return self.with_mask(merged)._replace(mask_words=merged.shape[1] - 1, mask_flagged=1)

    @property
    def active(self) -> bool:
        return self.mask_words >= 0 or self.penalties > 0 or self.bias_capacity > 0


@triton.jit
def is_listed(token: tensor, first: tensor, last: tensor, ids: tensor, count: tensor) -> tensor:
    """Which tokens, all within [first, last], are among the first `count` ids."""
    found = tl.zeros(token.shape, tl.int32)
    for entry in range(count):
        listed = tl.load(ids + entry)
        if (listed >= first) & (listed <= last):
            found = tl.where(token == listed, 1, found)
    return found != 0


@triton.jit
def bit_of(token: tensor, group: tensor, GROUP: constexpr) -> tensor:
    """One token as its group's bit, which takes far fewer registers than comparing every id. -1 is in no group."""
    return tl.where(group == tl.where(token < 0, -1, token // GROUP), 1 << (token & (GROUP - 1)), 0)


@triton.jit
def add_bias(
    x: tensor,
    group: tensor,
    first: tensor,
    last: tensor,
    vocab: tensor,
    ids: tensor,
    values: tensor,
    count: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tensor:
    """Add a slot's biases. It compares many of the ids at once, and takes a step only for those in the block."""
    lane = tl.arange(0, _BIAS_LANES)
    for start in range(0, count, _BIAS_LANES):
        biased = tl.load(ids + start + lane, mask=start + lane < count, other=-1)
        # A key holds both the token and its place in the list, so that one reduction finds the two.
        keys = tl.where((biased >= first) & (biased <= last), (biased - first) * _BIAS_LANES + lane, MAX_INT)
        key = tl.min(keys)
        if key < MAX_INT:
            biases = tl.zeros(x.shape, tl.float32)  # Ascend's compiler crashes if the inner loop carries x itself.
            while key < MAX_INT:
                token, value = first + key // _BIAS_LANES, tl.load(values + start + (key & (_BIAS_LANES - 1)))
                biases = tl.where(is_set(bit_of(token, group, GROUP), GROUP, SIMT), value, biases)
                key = tl.min(tl.where(keys > key, keys, MAX_INT))
            x = clean(x + biases)
    return x


@triton.jit
def with_ids(bits: tensor, group: tensor, ids: tensor, count: tensor, GROUP: constexpr) -> tensor:
    """Each group's bits, plus those of the first `count` ids."""
    for entry in range(count):
        bits |= bit_of(tl.load(ids + entry), group, GROUP)
    return bits


@triton.jit
def _penalty(
    x: tensor,
    touched: tensor,
    count: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    DIV_RN: constexpr,
) -> tensor:
    reciprocal = 1.0 / repetition
    if DIV_RN:
        reciprocal = tl.where(repetition == 0, reciprocal, tl.div_rn(1.0, repetition))  # Intel's is wrong at 0.
    after = x * tl.where(x > 0, reciprocal, repetition) - frequency * count.to(tl.float32)
    after -= tl.where(count > 0, presence, presence * 0.0)
    return tl.where(touched & (x > BANNED), clean(after), x)


@triton.jit
def penalized(
    x: tensor,
    first: tensor,
    last: tensor,
    group: tensor,
    vocab: tensor,
    bits: tensor,
    counts: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    earlier: tensor,
    max_drafts: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
    DIV_RN: constexpr,
) -> tensor:
    """Clean logits after penalties. `counts` is the slot's row, and `bits` this block's part of its seen bits."""
    if not SIMT:  # A vector unit reads the whole block of counts, and the repetition penalty alone needs none of them.
        vocab = tl.where((frequency == 0) & (presence == 0), 0, vocab)
    counted = load_block(counts, vocab, first, group, bits != 0, 0, GROUP, SIMT)
    for step in range(max_drafts):
        draft = tl.load(earlier + step)
        if (draft >= first) & (draft <= last):
            bit = bit_of(draft, group, GROUP)
            counted = tl.where(is_set(bit, GROUP, SIMT), tl.where(is_set(bits, GROUP, SIMT), counted, 0) + 1, counted)
            bits |= bit
    return _penalty(x, is_set(bits, GROUP, SIMT), counted, repetition, frequency, presence, DIV_RN)


@triton.jit
def edited(
    x: tensor,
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
    bias_ids: tensor,
    bias_values: tensor,
    biased: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
    DIV_RN: constexpr,
) -> tuple[tensor, tensor]:
    """A loaded block of tokens in [first, last] after every edit, and whether its row has any.

    Bans commute with the rest, so they go last. The bias's ids and values are this row's, and `biased` is how
    many it has.
    """
    mask, masked = row_of(mask, mask_stride, row), mask_words >= 0
    if mask_flagged != 0:
        masked = tl.load(mask + mask_words) != 0
    r, f, p = 1.0, 0.0, 0.0
    if penalties != 0:
        r, f, p = tl.load(repetition + slot), tl.load(frequency + slot), tl.load(presence + slot)
    penalizing = ((r == 1) & (f == 0) & (p == 0)) == 0

    x, has_edits = clean(x), (masked | penalizing) | (biased > 0)
    if has_edits:
        # Both bitsets are requested before anything waits on one.
        allowed = load_bits(mask, tl.where(masked, mask_words, 0), first, group, GROUP, SIMT) | tl.where(masked, 0, -1)
        bits = load_bits(
            row_of(seen, seen_stride, slot), tl.where(penalizing, (vocab + 31) // 32, 0), first, group, GROUP, SIMT
        )
        x = add_bias(x, group, first, last, vocab, bias_ids, bias_values, biased, GROUP, SIMT)
        if penalizing:
            slot_counts, drafts = row_of(counts, counts_stride, slot), earlier + row * max_drafts
            x = penalized(
                x, first, last, group, vocab, bits, slot_counts, r, f, p, drafts, max_drafts, GROUP, SIMT, DIV_RN
            )
        x = tl.where(is_set(allowed, GROUP, SIMT), x, BANNED)
    return x, has_edits
