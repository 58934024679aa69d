"""Bad words."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...collect import implements
from ..common.drafts import earlier_drafts
from ..common.launch import Matrix, Runtime, kernel, matrix, optional_matrix
from ..common.scalars import MAX_INT, clamp, list_length, read_below, row_of
from ..sample.summary import SlotRows
from .min_tokens import LANES, ban_ids

# With LONG_APART, words are compared together, a token at a time, only until this many tokens have matched.
_TOGETHER = constexpr(8)


@implements
def apply_bad_words(
    runtime: Runtime,
    logits: Tensor,
    slots: Tensor,
    bad_word_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
) -> None:
    words = WordTables.of(bad_word_ids, bad_word_offsets, num_bad_words, history, prompt_lengths, lengths)
    earlier = earlier_drafts(runtime, logits, drafts, row_starts, parents, history)
    runtime.launch(
        _ban_words,
        logits.shape[0],
        SlotRows.of(logits, slots, history),
        words,
        earlier,
        LONG_APART=runtime.carried_addresses,
    )


class WordTables(NamedTuple):
    """The tables that `completed_words` reads, as kernel arguments."""

    word_ids: Matrix
    offsets: Matrix  # Its width is the most words that a slot can have.
    num_words: Tensor
    history: Matrix
    prompt_lengths: Tensor
    lengths: Tensor

    @classmethod
    def of(
        cls,
        bad_word_ids: Tensor,
        bad_word_offsets: Tensor,
        num_bad_words: Tensor,
        history: Tensor,
        prompt_lengths: Tensor,
        lengths: Tensor,
    ) -> "WordTables":
        max_words = bad_word_offsets.shape[1] - 1 if bad_word_ids.shape[1] else 0
        offsets = matrix(bad_word_offsets)._replace(width=max_words)
        held = optional_matrix(history if history.shape[1] else None, bad_word_ids)  # Its first entry may be loaded.
        return cls(matrix(bad_word_ids), offsets, num_bad_words, held, prompt_lengths, lengths)

    @classmethod
    def none(cls, dummy: Tensor) -> "WordTables":
        empty = Matrix(dummy, 0, 0)
        return cls(empty, empty, dummy, empty, dummy, dummy)


@triton.jit
def completed_words(
    first: tensor,
    count: tensor,
    ids: tensor,
    id_capacity: tensor,
    offsets: tensor,
    history: tensor,
    prompt_length: tensor,
    length: tensor,
    earlier: tensor,
    max_drafts: tensor,
    LONG_APART: constexpr,
) -> tensor:
    """For LANES of a slot's words, from `first`: the token that would complete the word now, or -1.

    LONG_APART makes long words quick, with a loop that needs `Chip.carried_addresses`.
    """
    word = first + tl.arange(0, LANES)
    start = tl.load(offsets + word, mask=word < count, other=0)
    end = tl.load(offsets + 1 + word, mask=word < count, other=0)
    drafted = 0
    for step in range(max_drafts):
        drafted += (tl.load(earlier + step) >= 0).to(tl.int32)
    known = drafted + tl.maximum(length - tl.maximum(prompt_length, 0), 0)

    # The tokens before the last, or -1 once a word is ruled out.
    lead = tl.where(
        (start >= 0) & (start < end) & (end <= id_capacity) & (end - start - 1 <= known), end - start - 1, -1
    )
    back = 0
    while back < tl.minimum(tl.max(lead), _TOGETHER if LONG_APART else MAX_INT):
        if back < drafted:
            recent = tl.load(earlier + (drafted - 1 - back))
        else:
            recent = tl.load(history + (length - 1 - back + drafted))
        differs = tl.load(ids + clamp(end - 2 - back, id_capacity - 1)) != recent
        lead = tl.where((back < lead) & differs, -1, lead)
        back += 1

    if LONG_APART:
        # Few words match that far. Each is then compared on its own, LANES tokens at a time.
        lane = tl.arange(0, LANES)
        long = tl.min(tl.where(lead > _TOGETHER, lane, LANES))
        while long < LANES:
            word_start, word_end = tl.load(offsets + first + long), tl.load(offsets + first + long + 1)
            wrong = 0
            for done in range(_TOGETHER, word_end - word_start - 1, LANES):
                backs = tl.minimum(done + lane, word_end - word_start - 2)
                output = tl.load(history + tl.maximum(length - 1 - tl.maximum(backs - drafted, 0), 0))
                if drafted > 0:
                    output = tl.where(backs < drafted, tl.load(earlier + tl.maximum(drafted - 1 - backs, 0)), output)
                wrong += tl.sum((tl.load(ids + (word_end - 2 - backs)) != output).to(tl.int32))
            lead = tl.where((lane == long) & (wrong > 0), -1, lead)
            long = tl.min(tl.where((lead > _TOGETHER) & (lane > long), lane, LANES))
    return tl.where(lead >= 0, tl.load(ids + clamp(end - 1, id_capacity - 1)), -1)


@kernel()
def _ban_words(
    jobs: tensor,
    logits: tensor,
    stride: tensor,
    vocab: tensor,
    slots: tensor,
    slot_step: tensor,
    num_slots: tensor,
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
    LONG_APART: constexpr,
) -> None:
    for row in range(tl.program_id(0), jobs, tl.num_programs(0)):
        slot = read_below(slots, slot_step, row, num_slots)
        if slot >= 0:
            count = list_length(num_words, slot, max_words)
            for first in range(0, count, LANES):
                token = completed_words(
                    first, count, row_of(word_ids, word_ids_stride, slot), word_ids_capacity,
                    row_of(offsets, offsets_stride, slot), row_of(history, history_stride, slot),
                    tl.load(prompt_lengths + slot), clamp(tl.load(lengths + slot), max_len),
                    earlier + row * max_drafts, max_drafts, LONG_APART,
                )  # fmt: skip
                ban_ids(row_of(logits, stride, row), vocab, token)
