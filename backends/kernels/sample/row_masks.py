"""Every ban on a row folded into one bitset, so that the pass over the logits knows only masks."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling import SlotState
from portable_sampling.ops.state import BAD_WORD_FIELDS, HISTORY_FIELDS
from portable_sampling.ops.tensors import words_for

from ..common.blocks import groups_from, is_set, load_bits, load_logits
from ..common.drafts import Earlier
from ..common.launch import Runtime, index, kernel, optional_index, optional_matrix
from ..common.scalars import BANNED, TILE, clamp, list_length, read_below, row_of
from ..ops.bad_words import WordTables, completed_words
from ..ops.masks import mask_of
from ..ops.min_tokens import LANES, stops_to_ban
from .edits import Edits, add_bias, bit_of, with_ids
from .summary import SlotRows


def needs_merging(state: SlotState, mask_rows: Tensor | None) -> bool:
    """Whether the grammar's mask, as it was given, is not all that bans tokens."""
    return any(part is not None for part in (mask_rows, state.allowed_ids, state.stop_ids, state.bad_word_ids))


def ban_tables(
    s: SlotState, positions: Tensor, mask: Tensor | None, mask_rows: Tensor | None, dummy: Tensor
) -> dict[str, Any]:
    """All that bans tokens, as kernel arguments. An absent table has width 0, and the int32 dummy is never read."""

    def by_slot(*names: str) -> dict[str, Tensor]:
        return {name: dummy if getattr(s, name) is None else getattr(s, name) for name in names}

    words = WordTables.none(dummy)
    if s.bad_word_ids is not None:
        words = WordTables.of(**{name: getattr(s, name) for name in (*BAD_WORD_FIELDS, *HISTORY_FIELDS)})
    return {
        "mask": optional_matrix(mask, dummy),
        "num_masks": 0 if mask is None else mask.shape[0],
        "mask_rows": optional_index(mask_rows, dummy),
        "allowed_ids": optional_matrix(s.allowed_ids, dummy),
        "positions": index(positions),
        "stop_ids": optional_matrix(s.stop_ids, dummy),
        **by_slot("num_allowed", "min_lengths", "num_stop_ids"),
        **words._asdict(),
    }


def list_arguments(edits: Edits) -> dict[str, Any]:
    """The edits that bans depend on: the earlier drafts and the bias."""
    return {name: value for name, value in edits._asdict().items() if "bias" in name or name in Earlier._fields}


def with_bans(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    state: SlotState,
    mask: Tensor | None,
    mask_rows: Tensor | None,
    edits: Edits,
) -> Edits:
    """The edits with a mask that holds the grammar, the allowed ids, the minimum length and the bad words."""
    if not needs_merging(state, mask_rows):
        return edits.with_mask(mask)
    merged = runtime.empty(torch.int32, logits.shape[0], words_for(logits.shape[1]) + 1)
    rows, bans = (
        SlotRows.of(logits, slots, state.temperature),
        ban_tables(state, positions, mask, mask_rows, edits.mask),
    )
    runtime.launch_rows(_merge_bans, logits.shape[0], rows, bans, list_arguments(edits), merged=merged)
    return edits.with_merged(merged)


@triton.jit
def _permitted(
    grammar_bits: tensor,
    group: tensor,
    allowed: tensor,
    allowed_count: tensor,
    stops: tensor,
    stop_count: tensor,
    ban_holds: tensor,
    GROUP: constexpr,
) -> tensor:
    """The bits that the allowed list, if there is one, and the ban on stop ids leave."""
    none = tl.zeros(group.shape, tl.int32)
    listed = with_ids(none, group, allowed, allowed_count, GROUP) | tl.where(allowed_count == 0, -1, 0)
    return grammar_bits & listed & ~tl.where(ban_holds, with_ids(none, group, stops, stop_count, GROUP), 0)


@kernel()
def _merge_bans(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
    mask: tensor,
    mask_stride: tensor,
    mask_words: tensor,
    num_masks: tensor,
    mask_rows: tensor,
    mask_row_step: tensor,
    allowed_ids: tensor,
    allowed_stride: tensor,
    allowed_capacity: tensor,
    num_allowed: tensor,
    positions: tensor,
    position_step: tensor,
    min_lengths: tensor,
    stop_ids: tensor,
    stop_stride: tensor,
    stop_capacity: tensor,
    num_stop_ids: tensor,
    word_ids: tensor,
    word_ids_stride: tensor,
    word_ids_capacity: tensor,
    offsets: tensor,
    offsets_stride: tensor,
    max_words: tensor,
    num_words: tensor,
    history: tensor,
    history_stride: tensor,
    max_len: tensor,
    prompt_lengths: tensor,
    lengths: tensor,
    earlier: tensor,
    max_drafts: tensor,
    bias_ids: tensor,
    bias_ids_stride: tensor,
    bias_values: tensor,
    bias_values_stride: tensor,
    num_bias: tensor,
    bias_capacity: tensor,
    merged: tensor,
    ROW_TILES: constexpr,
    CHUNK: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    width = (vocab + 31) // 32
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            grammar, grammar_words = mask_of(row, num_masks, mask_words, mask_rows, mask_row_step)
            grammar_bits = row_of(mask, mask_stride, tl.maximum(grammar, 0))
            allowed = row_of(allowed_ids, allowed_stride, slot)
            allowed_count = list_length(num_allowed, slot, allowed_capacity)
            stops = row_of(stop_ids, stop_stride, slot)
            stop_count = stops_to_ban(row, slot, positions, position_step, min_lengths, num_stop_ids, stop_capacity)
            word_count, biased = list_length(num_words, slot, max_words), list_length(num_bias, slot, bias_capacity)
            ids, values = row_of(bias_ids, bias_ids_stride, slot), row_of(bias_values, bias_values_stride, slot)

            # The minimum length needs one other token that survives the steps before it.
            other, first = tl.full((), BANNED, tl.float32), 0
            while (stop_count > 0) & (other == BANNED) & (first < vocab):
                group, last = groups_from(first, ROW_TILES, GROUP), first + (ROW_TILES * TILE - 1)
                granted = load_bits(grammar_bits, grammar_words, first, group, GROUP, SIMT) | tl.where(
                    grammar < 0, -1, 0
                )
                live = is_set(
                    _permitted(granted, group, allowed, allowed_count, stops, stop_count, True, GROUP), GROUP, SIMT
                )
                x = load_logits(row_of(logits, stride, row), vocab, first, ROW_TILES, GROUP, SIMT)
                x = add_bias(x, group, first, last, vocab, ids, values, biased, GROUP, SIMT)
                other = tl.max(tl.max(tl.where(live, x, BANNED), 1))
                first += ROW_TILES * TILE

            result = row_of(merged, width + 1, row)
            masked = (grammar >= 0) | (allowed_count + stop_count + word_count > 0)
            tl.store(result + width, masked.to(tl.int32))
            for start in range(0, tl.where(masked, width, 0), CHUNK):
                word = start + tl.arange(0, CHUNK)
                bits = tl.load(grammar_bits + word, mask=word < grammar_words, other=0) | tl.where(grammar < 0, -1, 0)
                bits = _permitted(bits, word, allowed, allowed_count, stops, stop_count, other > BANNED, 32)
                for first_word in range(0, word_count, LANES):
                    banned = completed_words(
                        first_word, word_count, row_of(word_ids, word_ids_stride, slot), word_ids_capacity,
                        row_of(offsets, offsets_stride, slot), row_of(history, history_stride, slot),
                        tl.load(prompt_lengths + slot), clamp(tl.load(lengths + slot), max_len),
                        earlier + row * max_drafts, max_drafts, False,
                    )  # fmt: skip
                    highest = tl.max(tl.where(banned < (start + CHUNK) * 32, banned, -1))
                    while highest >= start * 32:
                        bits &= ~bit_of(highest, word, 32)
                        highest = tl.max(tl.where(banned < highest, banned, -1))
                tl.store(result + word, bits, mask=word < width)
