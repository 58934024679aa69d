"""Every list of a request made into a table for its row: one bitset of bans, and its biases.

Lists are scattered into the tables with atomics, so a long one costs a step for each few hundred entries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling import SlotState
from portable_sampling.ops.tensors import words_for

from ..kernels.common.blocks import groups_from, is_set, load_bits, load_logits
from ..kernels.common.launch import Runtime, kernel
from ..kernels.common.scalars import BANNED, TILE, clamp, clean, list_length, read_below, row_of
from ..kernels.ops.bad_words import completed_words
from ..kernels.ops.masks import mask_of
from ..kernels.ops.min_tokens import LANES, stops_to_ban
from ..kernels.sample.edits import Edits
from ..kernels.sample.row_masks import ban_tables, list_arguments, needs_merging
from ..kernels.sample.summary import SlotRows, summary_length, tiles_in
from .biases import QUAD, build_table, load_biases, most_values

_LANES = constexpr(256)
_PROBED_TILES = constexpr(16)


def with_tables(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    state: SlotState,
    mask: Tensor | None,
    mask_rows: Tensor | None,
    edits: Edits,
) -> Edits:
    """Merge each row's bans into one bitset, as `row_masks.with_bans` does.

    If there are biases, `bias_ids` and `bias_values` are replaced with a look-up table for each row.
    """
    (rows, vocab), merging = logits.shape, needs_merging(state, mask_rows)
    if not (merging or edits.bias_capacity):
        return edits.with_mask(mask)
    width = words_for(vocab)
    merged = runtime.empty(torch.int32, rows, width + 1) if merging else edits.mask
    index = runtime.empty(torch.int32, rows, 2 * summary_length(vocab) if edits.bias_capacity else 1)
    values = runtime.empty(
        torch.float32, rows, min(max(edits.bias_capacity, 1) * QUAD.value, summary_length(vocab) * TILE.value)
    )
    runtime.launch_rows(
        _fill_tables,
        rows,
        SlotRows.of(logits, slots, state.temperature),
        ban_tables(state, positions, mask, mask_rows, edits.mask),
        list_arguments(edits),
        merging=int(merging),
        merged=merged,
        indexes=index,
        tables=values,
    )
    edits = edits.with_merged(merged) if merging else edits.with_mask(mask)
    return edits._replace(bias_ids=index, bias_values=values) if edits.bias_capacity else edits


@triton.jit
def row_table(indexes: tensor, tables: tensor, capacity: tensor, vocab: tensor, row: tensor) -> tuple[tensor, tensor]:
    """The index and the values of one row's bias table."""
    return row_of(indexes, 2 * tiles_in(vocab), row), row_of(tables, most_values(capacity, vocab), row)


@triton.jit
def _ban(bits: tensor, vocab: tensor, token: tensor) -> None:
    tl.atomic_and(bits + (token >> 5), ~(1 << (token & 31)), mask=(token >= 0) & (token < vocab), sem="relaxed")


@triton.jit
def _permit(
    bits: tensor, vocab: tensor, grammar: tensor, grammar_words: tensor, allowed: tensor, count: tensor
) -> None:
    """Set the bits that both the grammar and the allowed list permit. Either may be absent: -1 words, or no ids."""
    width, everything = (vocab + 31) // 32, tl.where((grammar_words < 0) & (count == 0), -1, 0)
    for first in range(0, width, 4 * _LANES):
        word = first + tl.arange(0, 4 * _LANES)
        granted = tl.load(grammar + word, mask=word < tl.where(count == 0, grammar_words, 0), other=everything)
        tl.store(bits + word, granted, mask=word < width)
    tl.debug_barrier()
    for first in range(0, count, _LANES):
        entry = first + tl.arange(0, _LANES)
        token = tl.load(allowed + entry, mask=entry < count, other=-1)
        known, word = (token >= 0) & (token < vocab), token >> 5
        granted = tl.load(grammar + word, mask=known & (word < grammar_words), other=tl.where(grammar_words < 0, -1, 0))
        tl.atomic_or(bits + word, granted & (1 << (token & 31)), mask=known, sem="relaxed")
    tl.debug_barrier()


@triton.jit
def _first_permitted(bits: tensor, vocab: tensor, start: tensor) -> tensor:
    """The first token of the first word from `start` on that has a bit set, or else one past the vocabulary."""
    width, first = (vocab + 31) // 32, start // 32
    found = width
    while (first < width) & (found == width):
        word = first + tl.arange(0, 4 * _LANES)
        found = tl.min(tl.where(tl.load(bits + word, mask=word < width, other=0) != 0, word, width))
        first += 4 * _LANES
    return found * 32


@triton.jit
def _any_live(
    logits: tensor,
    vocab: tensor,
    bits: tensor,
    index: tensor,
    values: tensor,
    biased: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
) -> tensor:
    """Whether a permitted token is above -inf after its bias. Nearly always the first one is."""
    best, first = tl.full((), BANNED, tl.float32), 0
    while (best == BANNED) & (first < vocab):
        first = _first_permitted(bits, vocab, first)
        group = groups_from(first, _PROBED_TILES, GROUP)
        x = load_logits(logits, vocab, first, _PROBED_TILES, GROUP, SIMT)
        if biased > 0:
            x = clean(x + load_biases(index, values, vocab, group, GROUP))
        best = tl.max(
            tl.where(is_set(load_bits(bits, (vocab + 31) // 32, first, group, GROUP, SIMT), GROUP, SIMT), x, BANNED)
        )
        first += _PROBED_TILES * TILE
    return best > BANNED


@kernel("indexes", "tables")
def _fill_tables(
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
    merging: tensor,
    merged: tensor,
    indexes: tensor,
    tables: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
) -> None:
    row = tl.program_id(0)
    slot = read_below(slots, slot_step, row, num_slots)
    if slot >= 0:
        biased = list_length(num_bias, slot, bias_capacity)
        index, values = row_table(indexes, tables, bias_capacity, vocab, row)
        if biased > 0:
            ids, biases = row_of(bias_ids, bias_ids_stride, slot), row_of(bias_values, bias_values_stride, slot)
            build_table(ids, biases, biased, vocab, index, values, _LANES)
        if merging != 0:
            grammar, grammar_words = mask_of(row, num_masks, mask_words, mask_rows, mask_row_step)
            allowed_count = list_length(num_allowed, slot, allowed_capacity)
            stop_count = stops_to_ban(row, slot, positions, position_step, min_lengths, num_stop_ids, stop_capacity)
            word_count, width = list_length(num_words, slot, max_words), (vocab + 31) // 32
            bits, masked = (
                row_of(merged, width + 1, row),
                (grammar >= 0) | (allowed_count + stop_count + word_count > 0),
            )
            tl.store(bits + width, masked.to(tl.int32))

            # The minimum length needs one other token that survives the steps before it. If none does, start again.
            while masked:
                grammar_bits = row_of(mask, mask_stride, tl.maximum(grammar, 0))
                allowed = row_of(allowed_ids, allowed_stride, slot)
                _permit(bits, vocab, grammar_bits, tl.where(grammar >= 0, grammar_words, -1), allowed, allowed_count)
                masked = stop_count > 0
                if masked:
                    for first in range(0, stop_count, _LANES):
                        entry, stops = first + tl.arange(0, _LANES), row_of(stop_ids, stop_stride, slot)
                        _ban(bits, vocab, tl.load(stops + entry, mask=entry < stop_count, other=-1))
                    tl.debug_barrier()
                    masked = (
                        _any_live(row_of(logits, stride, row), vocab, bits, index, values, biased, GROUP, SIMT) == 0
                    )
                    tl.debug_barrier()
                stop_count = 0

            for first_word in range(0, word_count, LANES):
                banned = completed_words(
                    first_word, word_count, row_of(word_ids, word_ids_stride, slot), word_ids_capacity,
                    row_of(offsets, offsets_stride, slot), row_of(history, history_stride, slot),
                    tl.load(prompt_lengths + slot), clamp(tl.load(lengths + slot), max_len),
                    earlier + row * max_drafts, max_drafts, True,
                )  # fmt: skip
                _ban(bits, vocab, banned)
