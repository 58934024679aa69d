"""Ops that ban tokens: grammar masks, the minimum length, bad words and forced tokens."""

from collections.abc import Callable
from itertools import pairwise

import torch

from . import tensors as t
from .catalog import Arguments, op
from .rows import BANNED, clean, earlier_drafts, listed, live_rows, unpack_bits


def mask_rule(rows_name: str) -> Callable[[Arguments], None]:
    """A mask without row numbers has one row for each row of logits."""

    def rule(given: Arguments) -> None:
        mask, rows, logits = given.get("mask"), given.get(rows_name), given["logits"]
        if mask is None and rows is not None:
            raise ValueError(f"{rows_name} also needs mask")
        if mask is not None and rows is None and mask.shape[0] != logits.shape[0]:
            raise ValueError(f"mask has {len(mask)} rows and logits has {len(logits)}: pass {rows_name} to pair them")

    return rule


@op(writes=("logits",), rule=mask_rule("rows"))
def bitmask(logits: t.Logits, mask: t.Mask, rows: t.MaskRows | None = None) -> None:
    """Ban the tokens whose bit is 0, in place. `mask[i]` is for row `rows[i]`, or for row i.

    The layout is xgrammar's and llguidance's: bit `t % 32` of word `t // 32`. Tokens past the mask's width are banned.
    Entries of `rows` outside the batch are ignored. Naming a row more than once is a mistake that a device cannot
    refuse, so every token of that row is banned.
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
    """Ban a slot's first `num_stop_ids` stop ids while `position < min_length`, in place.

    `min_lengths` counts the prompt: it is the prompt's length plus `min_tokens`. The ban yields when it would leave
    nothing, as when a grammar allows only a stop token.
    """
    for row, slot in live_rows(slots, min_lengths):
        stops = torch.isin(torch.arange(logits.shape[1]), listed(stop_ids, num_stop_ids, slot))
        if positions[row] < min_lengths[slot] and (clean(logits[row])[~stops] > BANNED).any():
            logits[row, stops] = BANNED


@op(writes=("logits",), together=(("drafts", "row_starts"),))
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
    """Ban the last token of each bad word whose other tokens end the output so far, in place.

    Word w of a slot is `bad_word_ids[slot, offsets[w]:offsets[w + 1]]`. The output is `history[prompt_length:length]`
    followed by the drafts before this row; the prompt never matches. A word that is empty or leaves the table is
    ignored.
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
    """Make `forced[row]` certain, whatever was banned: its logit becomes 0 and all others -inf, in place.

    A row whose entry is outside the vocabulary, such as -1, is left alone.
    """
    for row, token in enumerate(forced.tolist()):
        if 0 <= token < logits.shape[1]:
            logits[row] = BANNED
            logits[row, token] = 0
