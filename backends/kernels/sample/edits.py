"""Masks, bias and penalties, applied in registers to logits on their way to the summary or the draw."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..common.blocks import is_set, load_bits, load_block
from ..common.scalars import BANNED, clean, list_length, row_of


class Edits(NamedTuple):
    """The arguments of `edited`, in order. An absent feature has stand-in tensors, which are never read."""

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
    x: tensor, group: tensor, first: tensor, last: tensor, ids: tensor, values: tensor, count: tensor, GROUP: constexpr
) -> tensor:
    for entry in range(count):
        biased, value = tl.load(ids + entry), tl.load(values + entry)
        if (biased >= first) & (biased <= last):
            x = tl.where(is_set(bit_of(biased, group, GROUP), GROUP), clean(x + value), x)
    return x


@triton.jit
def with_ids(bits: tensor, group: tensor, ids: tensor, count: tensor, GROUP: constexpr) -> tensor:
    """Each group's bits, plus those of the first `count` ids."""
    for entry in range(count):
        bits |= bit_of(tl.load(ids + entry), group, GROUP)
    return bits


@triton.jit
def _penalty(
    x: tensor, touched: tensor, count: tensor, repetition: tensor, frequency: tensor, presence: tensor
) -> tensor:
    reciprocal = 1.0 / repetition
    if x.shape[1] != 32:  # Not for Ascend's groups: it has one division, and scalar `div_rn` crashes its compiler.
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
    seen: tensor,
    counts: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    earlier: tensor,
    max_drafts: tensor,
    GROUP: constexpr,
) -> tensor:
    """Clean logits after penalties. `seen` and `counts` are the slot's rows, and `bits` this block's part of `seen`."""
    # A drafted token is penalized on its own, at its first mention, and left out of the rest.
    for step in range(max_drafts):
        draft = tl.load(earlier + step)
        if (draft >= first) & (draft <= last):
            count = tl.where((tl.load(seen + (draft >> 5)) & (1 << (draft & 31))) != 0, tl.load(counts + draft), 0)
            mentions = 0
            for other in range(max_drafts):
                same = tl.load(earlier + other) == draft
                count += tl.where(same, 1, 0)
                mentions += tl.where(same & (other < step), 1, 0)
            bit = bit_of(tl.where(mentions == 0, draft, -1), group, GROUP)
            x = _penalty(x, is_set(bit, GROUP), count, repetition, frequency, presence)
            bits &= ~bit
    counted = load_block(counts, vocab, first, group, bits != 0, 0, GROUP)
    return _penalty(x, is_set(bits, GROUP), counted, repetition, frequency, presence)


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
    bias_ids_stride: tensor,
    bias_values: tensor,
    bias_values_stride: tensor,
    num_bias: tensor,
    bias_capacity: tensor,
    GROUP: constexpr,
) -> tensor:
    """A loaded block of tokens in [first, last], after every edit. Bans commute with the rest, so they go last."""
    # Both bitsets are requested before anything waits on a load.
    mask, seen = row_of(mask, mask_stride, row), row_of(seen, seen_stride, slot)
    allowed = load_bits(mask, mask_words, first, group, GROUP)
    bits = load_bits(seen, penalties * ((vocab + 31) // 32), first, group, GROUP)
    masked = mask_words >= 0
    if mask_flagged != 0:
        masked = tl.load(mask + mask_words) != 0
    biased = list_length(num_bias, slot, bias_capacity)

    x = clean(x)
    ids, values = row_of(bias_ids, bias_ids_stride, slot), row_of(bias_values, bias_values_stride, slot)
    x = add_bias(x, group, first, last, ids, values, biased, GROUP)
    if penalties != 0:
        r, f, p = tl.load(repetition + slot), tl.load(frequency + slot), tl.load(presence + slot)
        if ((r == 1) & (f == 0) & (p == 0)) == 0:
            slot_counts, drafts = row_of(counts, counts_stride, slot), earlier + row * max_drafts
            x = penalized(x, first, last, group, vocab, bits, seen, slot_counts, r, f, p, drafts, max_drafts, GROUP)
    if masked:
        x = tl.where(is_set(allowed, GROUP), x, BANNED)
    return x
