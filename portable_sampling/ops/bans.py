"""Ops that ban tokens: grammar masks, the minimum length, bad words and forced tokens."""

from collections.abc import Callable
from itertools import pairwise

import torch

from . import tensors as t
from .catalog import Arguments, op
from .rows import BANNED, clean, earlier_drafts, example_ids, listed, live_rows, unpack_bits


def mask_rule(rows_name: str) -> Callable[[Arguments], None]:
    """Make the check that a mask comes with row numbers, or else has one row for each row of logits."""

    def rule(given: Arguments) -> None:
        mask, rows, logits = given.get("mask"), given.get(rows_name), given["logits"]
        if mask is None and rows is not None:
            raise ValueError(f"{rows_name} also needs mask")
        if mask is not None and rows is None and mask.shape[0] != logits.shape[0]:
            raise ValueError(f"mask has {len(mask)} rows and logits has {len(logits)}: pass {rows_name} to pair them")

    return rule


@op(writes=("logits",), rule=mask_rule("rows"))
def bitmask(logits: t.Logits, mask: t.Mask, rows: t.MaskRows | None = None) -> None:
    """Ban the tokens whose bit in the mask is 0, in place.

    `mask[i]` applies to row `rows[i]` of the logits, or to row i if `rows` is not given. The layout is that of xgrammar
    and llguidance: token t is bit `t % 32` of word `t // 32`. Tokens beyond the mask's width are banned.

    An entry of `rows` that is outside the batch is ignored. Naming a row more than once is a mistake that a device
    cannot report, so every token of that row is banned.
    """
    rows = torch.arange(len(mask)) if rows is None else rows
    for index, row in live_rows(rows, logits):
        if (rows == row).sum() > 1:
            logits[row] = BANNED
        else:
            logits[row, ~unpack_bits(mask[index], logits.shape[1])] = BANNED


@op(writes=("logits",))
def apply_min_tokens(
    logits: t.Logits,
    slots: t.RowIndex,
    positions: t.RowIndex,
    min_lengths: t.SlotInt,
    stop_ids: t.StopIds,
    num_stop_ids: t.SlotInt,
) -> None:
    """Ban a request's stop ids until it has reached its minimum length, in place.

    The first `num_stop_ids` entries of a slot's `stop_ids` are banned while the row's position is below `min_lengths`.
    That length includes the prompt, so it is the prompt's length plus `min_tokens`.

    The ban is not applied if it would leave the row with no token, as when a grammar allows only a stop token.
    """
    for row, slot in live_rows(slots, min_lengths):
        stops = torch.isin(torch.arange(logits.shape[1]), listed(stop_ids, num_stop_ids, slot))
        if positions[row] < min_lengths[slot] and (clean(logits[row])[~stops] > BANNED).any():
            logits[row, stops] = BANNED


def _bad_words_example(vocab_size: int) -> Arguments:
    """Slot 0's last word begins in its prompt. Slot 2 has a word for its drafts as a chain, and one for a tree."""
    return {
        "bad_word_ids": example_ids(vocab_size, [[1, 7, 7, 7, 7, 6, 2, 9], *[[1, 2, 3, 5, 4, 2, 5, 8]] * 3]),
        "bad_word_offsets": torch.tensor([[0, 1, 5, 8]] * 4, dtype=torch.int32),
        "num_bad_words": torch.tensor([3, 0, 3, 0], dtype=torch.int32),
    }


@op(writes=("logits",), together=(("drafts", "row_starts"),), example=_bad_words_example)
def apply_bad_words(
    logits: t.Logits,
    slots: t.RowIndex,
    bad_word_ids: t.BadWordIds,
    bad_word_offsets: t.BadWordOffsets,
    num_bad_words: t.SlotInt,
    history: t.History,
    prompt_lengths: t.SlotInt,
    lengths: t.SlotInt,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
) -> None:
    """Ban each token that would complete a bad word, in place.

    Word w of a slot is `bad_word_ids[slot, offsets[w]:offsets[w + 1]]`. Its last token is banned if the output so far
    ends with its other tokens. The output is `history[prompt_length:length]`, followed by the drafts before the row, so
    the prompt never matches. A word is ignored if it is empty, or if its offsets are outside the table.
    """
    earlier = earlier_drafts(logits, drafts, row_starts, parents)
    for row, slot in live_rows(slots, num_bad_words):
        output = listed(history, lengths, slot)[max(int(prompt_lengths[slot]), 0) :].tolist() + earlier[row]
        offsets = bad_word_offsets[slot, : max(int(num_bad_words[slot]), 0) + 1].tolist()
        for start, end in pairwise(offsets):
            if 0 <= start < end <= bad_word_ids.shape[1]:
                *lead, last = bad_word_ids[slot, start:end].tolist()
                if (not lead or output[-len(lead) :] == lead) and 0 <= last < logits.shape[1]:
                    logits[row, last] = BANNED


@op(writes=("logits",))
def apply_forced_tokens(logits: t.Logits, forced: t.RowIndex) -> None:
    """Force each row to draw the token `forced[row]`, in place.

    That token's logit becomes 0, even if it was banned, and every other logit becomes -inf. A row is left unchanged if
    its entry is outside the vocabulary, such as -1.
    """
    for row, token in enumerate(forced.tolist()):
        if 0 <= token < logits.shape[1]:
            logits[row] = BANNED
            logits[row, token] = 0
