"""Everything that changes logits before the cuts, applied in registers to a block that has just been loaded.

The soft cap comes first, in the variants that have CAPPED. `with_edits` then applies everything else. It reads three
kinds of table:

- one bitset of allowed tokens, which is the grammar's mask or has every ban of the row merged into it;
- the slot's seen bits and counts, for the penalties; and
- the row's patches, which are the final logits of the few tokens that a list or a rule changes.

The first pass over the logits calls `edit_and_record`. It looks up the row's settings, and copies them into a short
record. Later kernels therefore need few arguments. They call `row_edits` for each row and `load_edited` for each block.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops.tensors import MAX_DRAFTS

from ..common.blocks import is_set, load_bits, load_block
from ..common.scalars import BANNED, as_float32, clean, row_of
from ..common.soft_cap import read_soft_cap, soft_capped
from .patches import width_of, with_patches
from .penalties import inverse_of, is_neutral, penalized_block

# The int32 words of a row's record. Its patches follow it. `edit_tables.py` writes the first three words.
IS_MERGED = constexpr(0)  # 1 if the row's merged bitset applies.
NUM_PATCHES = constexpr(1)
SPARE = constexpr(2)  # The unused lanes of a scatter point here.
_EDITED = constexpr(3)
_MASK_STRIDE = constexpr(4)
_SEEN_STRIDE = constexpr(5)
_WIDTH = constexpr(6)  # The `width_of` the patches.
_SOFT_CAP = constexpr(7)
_PENALTIES = constexpr(8)  # The repetition penalty, its inverse, the frequency penalty and the presence penalty.
_DRAFTS = constexpr(16)
_DRAFT_LANES = constexpr(MAX_DRAFTS)
RECORD = constexpr(16 + MAX_DRAFTS)

# The word _EDITED has these flags. The penalties' number of drafts and the mask's number of words are above them.
_MASKED = constexpr(1)
_PENALIZED = constexpr(2)
_PATCHED = constexpr(4)
_DRAFTS_SHIFT = constexpr(4)
_WORDS_SHIFT = constexpr(12)


class Edits(NamedTuple):
    """The edits, as arguments of a kernel that runs after the first pass."""

    records: Tensor
    record_stride: int  # 0: the call has no edits.
    mask: Tensor
    seen: Tensor
    counts: Tensor
    counts_stride: int

    @classmethod
    def none(cls, words: Tensor) -> "Edits":
        """`words` is any aligned int32 tensor, and is never read."""
        return cls(words, 0, words, words, words, 0)

    @property
    def active(self) -> bool:
        return self.record_stride > 0


class EditTables(NamedTuple):
    """The edits, as arguments of the first pass. An absent feature has dummy tensors, which are never read."""

    records: Tensor
    record_stride: int
    mask: Tensor
    mask_stride: int
    mask_words: int  # -1: no mask.
    merged: int  # 1: each row's record says whether its mask applies.
    patching: int  # 1: each row's record says how many patches it has.
    penalizing: int
    repetition: Tensor
    frequency: Tensor
    presence: Tensor
    seen: Tensor
    seen_stride: int
    counts: Tensor
    counts_stride: int
    earlier: Tensor
    max_drafts: int
    soft_cap: Tensor

    @classmethod
    def none(cls, floats: Tensor, words: Tensor) -> "EditTables":
        """`floats` and `words` are any aligned float32 and int32 tensors."""
        return cls(words, 0, words, 0, -1, 0, 0, 0, floats, floats, floats, words, 0, words, 0, words, 0, floats)

    @property
    def edits(self) -> Edits:
        return Edits._make(getattr(self, name) for name in Edits._fields)


@triton.jit
def _byte_of(bitset: tensor, words: tensor, group: tensor, other: tensor) -> tensor:
    """As `load_bits` with SIMT, but with `other` past the last word. Loading single bytes saves a shift."""
    return tl.load(bitset.to(tl.pointer_type(tl.uint8)) + group, mask=group < 4 * words, other=other).to(tl.int32)


@triton.jit
def with_edits(
    x: tensor,
    vocab: tensor,
    first: tensor,
    group: tensor,
    mask: tensor,
    mask_words: tensor,
    penalizing: tensor,
    seen: tensor,
    counts: tensor,
    repetition: tensor,
    inverse: tensor,
    frequency: tensor,
    presence: tensor,
    drafts: tensor,
    num_drafts: tensor,
    patches: tensor,
    patch_width: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
    CONTIGUOUS: constexpr,
) -> tensor:
    """A block of float32 logits after every edit. The caller must clean it. Bans commute, so they come last.

    Each pointer is to this row's part of its table. `mask_words` is -1 for no mask, and `patch_width` 0 for no patches.
    """
    words = (vocab + 31) // 32
    if SIMT:  # A GPU requests the mask's bits before anything waits for the logits.
        allowed = _byte_of(mask, tl.minimum(mask_words, words), group, tl.where(mask_words < 0, 0xFF, 0))
    if penalizing:
        bits = _byte_of(seen, words, group, 0) if SIMT else load_bits(seen, words, first, group, GROUP, SIMT)
        x = penalized_block(
            x, vocab, first, group, bits, counts, repetition, inverse, frequency, presence, drafts, num_drafts,
            GROUP, SIMT, CONTIGUOUS,
        )  # fmt: skip
    if patch_width > 0:
        x = with_patches(x, vocab, first, group, patches, patch_width, GROUP, SIMT)
    if SIMT:
        x = tl.where(is_set(allowed, GROUP, False), x, BANNED)
    elif mask_words >= 0:
        allowed = load_bits(mask, tl.minimum(mask_words, words), first, group, GROUP, SIMT)
        x = tl.where(is_set(allowed, GROUP, False), x, BANNED)
    return x


@triton.jit
def _store_float(word: tensor, value: tensor) -> None:
    tl.store(word, value.to(tl.int32, bitcast=True))


@triton.jit
def _load_float(word: tensor) -> tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def cap_and_record(
    loaded: tensor, first: tensor, slot: tensor, soft_cap: tensor, record: tensor, SIMT: constexpr
) -> tensor:
    """The first pass's block after the soft cap. A row's first block records the cap, even in a padding row."""
    cap = read_soft_cap(soft_cap, slot)
    if first == 0:
        _store_float(record + _SOFT_CAP, cap)
    return soft_capped(loaded, cap, SIMT)


@triton.jit
def recorded_cap(record: tensor) -> tensor:
    return _load_float(record + _SOFT_CAP)


@triton.jit
def edit_and_record(
    loaded: tensor,
    vocab: tensor,
    first: tensor,
    group: tensor,
    row: tensor,
    slot: tensor,
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    mask_stride: tensor,
    mask_words: tensor,
    merged: tensor,
    patching: tensor,
    penalizing: tensor,
    repetition: tensor,
    frequency: tensor,
    presence: tensor,
    seen: tensor,
    seen_stride: tensor,
    counts: tensor,
    counts_stride: tensor,
    earlier: tensor,
    max_drafts: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
    DIV_RN: constexpr,
) -> tensor:
    """The first pass's block after `with_edits`. The row's last block also writes the record."""
    record, drafts, patch_width = row_of(records, record_stride, row), earlier + row * max_drafts, 0
    if merged != 0:
        mask_words = tl.where(tl.load(record + IS_MERGED) != 0, mask_words, -1)
    if patching != 0:
        patch_width = tl.where(tl.load(record + NUM_PATCHES) > 0, width_of(vocab), 0)
    r, inverse, f, p = 1.0, 1.0, 0.0, 0.0
    if penalizing != 0:
        r, f, p = tl.load(repetition + slot), tl.load(frequency + slot), tl.load(presence + slot)
    penalizes = is_neutral(r, f, p) == 0
    if penalizes:
        inverse = inverse_of(r, DIV_RN)

    if (first + loaded.numel >= vocab) & (record_stride != 0):
        edited = tl.where(mask_words >= 0, _MASKED + (tl.minimum(mask_words, (vocab + 31) // 32) << _WORDS_SHIFT), 0)
        edited += tl.where(penalizes, _PENALIZED + (max_drafts << _DRAFTS_SHIFT), 0)
        tl.store(record + _EDITED, edited + tl.where(patch_width > 0, _PATCHED, 0))
        if mask_words >= 0:
            tl.store(record + _MASK_STRIDE, mask_stride)
        if patch_width > 0:
            tl.store(record + _WIDTH, patch_width)
        if penalizes:
            tl.store(record + _SEEN_STRIDE, seen_stride)
            _store_float(record + _PENALTIES, r)
            _store_float(record + _PENALTIES + 1, inverse)
            _store_float(record + _PENALTIES + 2, f)
            _store_float(record + _PENALTIES + 3, p)
            if max_drafts > 0:
                lane = tl.arange(0, _DRAFT_LANES)
                path = tl.load(drafts + lane, mask=lane < max_drafts)
                tl.store(record + _DRAFTS + lane, path, mask=lane < max_drafts)

    return with_edits(
        as_float32(loaded, SIMT), vocab, first, group, row_of(mask, mask_stride, row), mask_words,
        penalizes, row_of(seen, seen_stride, slot), row_of(counts, counts_stride, slot), r, inverse, f, p,
        drafts, max_drafts, record + RECORD, patch_width, GROUP, SIMT, True,
    )  # fmt: skip


@triton.jit
def row_edits(
    records: tensor,
    record_stride: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    counts_stride: tensor,
    row: tensor,
    slot: tensor,
) -> tuple[tensor, tensor, tensor, tensor, tensor, tensor, tensor, tensor, tensor]:
    """What `load_edited` needs to know of a row that is not padding. The first value is 0 if the row has no edits."""
    record, edited = row_of(records, record_stride, row), tl.full((), 0, tl.int32)
    mask_stride, seen_stride = 0, 0
    r, inverse, f, p = 1.0, 1.0, 0.0, 0.0
    if record_stride != 0:
        edited = tl.load(record + _EDITED)
    if (edited & _MASKED) != 0:
        mask_stride = tl.load(record + _MASK_STRIDE)
    if (edited & _PENALIZED) != 0:
        seen_stride = tl.load(record + _SEEN_STRIDE)
        r, inverse = _load_float(record + _PENALTIES), _load_float(record + _PENALTIES + 1)
        f, p = _load_float(record + _PENALTIES + 2), _load_float(record + _PENALTIES + 3)
    mask, seen = row_of(mask, mask_stride, row), row_of(seen, seen_stride, slot)
    return edited, record, mask, seen, row_of(counts, counts_stride, slot), r, inverse, f, p


@triton.jit
def load_edited(
    source: tensor,
    vocab: tensor,
    first: tensor,
    group: tensor,
    edited: tensor,
    record: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    repetition: tensor,
    inverse: tensor,
    frequency: tensor,
    presence: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
) -> tensor:
    """A block of the row `source` as clean float32, after every edit. The other arguments come from `row_edits`.

    Tokens from `vocab` on are -inf. It may be any multiple of 32 below the real size, to read less. With SIMT the
    groups may lie anywhere.
    """
    x = as_float32(load_block(source, vocab, first, group, True, BANNED, GROUP, SIMT), SIMT)
    if CAPPED:
        x = soft_capped(x, recorded_cap(record), SIMT)
    if edited != 0:
        patch_width = 0
        if (edited & _PATCHED) != 0:
            patch_width = tl.load(record + _WIDTH)
        x = with_edits(
            x, vocab, first, group, mask, tl.where((edited & _MASKED) != 0, edited >> _WORDS_SHIFT, -1),
            (edited & _PENALIZED) != 0, seen, counts, repetition, inverse, frequency, presence,
            record + _DRAFTS, (edited >> _DRAFTS_SHIFT) & 0xFF, record + RECORD, patch_width, GROUP, SIMT, not SIMT,
        )  # fmt: skip
    return clean(x, SIMT)
