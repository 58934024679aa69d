"""Logit bias, allowed ids, the minimum length, bad words and forced tokens."""

import torch
from torch import Tensor

from portable_sampling.batched.devices import on_host
from portable_sampling.batched.drafts import earlier_drafts
from portable_sampling.batched.integers import arange
from portable_sampling.batched.slots import rows_of, setting
from portable_sampling.ops.rows import BANNED, clean, in_vocabulary
from portable_sampling.ops.stream import TILE

from ..collect import implements
from .history_window import Windows, repeat_lengths
from .host_or_device import chunks, idle, row_by_row
from .tables import ban, listed_ids, pick, put

# Up to this many words times tokens, each word is compared by itself. That is quadratic, but takes few launches.
_MOST_PAIRS = 2**16


def _ban_rows(logits: Tensor, chosen: Tensor) -> None:
    if row_by_row(logits):
        for row, _ in chosen.nonzero().tolist():
            logits[row].fill_(BANNED)
    else:
        logits.masked_fill_(chosen, BANNED)


@implements
def apply_logit_bias(
    logits: Tensor,
    slots: Tensor,
    bias_ids: Tensor | None = None,
    bias_values: Tensor | None = None,
    num_bias: Tensor | None = None,
    allowed_ids: Tensor | None = None,
    num_allowed: Tensor | None = None,
) -> None:
    if bias_ids is not None and bias_values is not None and num_bias is not None:
        ids, valid = listed_ids(bias_ids, num_bias, slots, logits.shape[1])
        if not idle(valid):
            put(logits, ids, clean(clean(pick(logits, ids)) + rows_of(bias_values, slots)), valid)
    if allowed_ids is not None and num_allowed is not None and allowed_ids.shape[1]:
        restricted = setting(num_allowed, slots, 0) > 0
        for part in chunks(logits, logits.shape[1]):
            if not idle(restricted[part]):
                ids, valid = listed_ids(allowed_ids, num_allowed, slots[part], logits.shape[1])
                values = pick(logits[part], ids)
                _ban_rows(logits[part], restricted[part])
                put(logits[part], ids, values, valid)


@implements
def apply_min_tokens(
    logits: Tensor, slots: Tensor, positions: Tensor, min_lengths: Tensor, stop_ids: Tensor, num_stop_ids: Tensor
) -> None:
    ids, valid = listed_ids(stop_ids, num_stop_ids, slots, logits.shape[1])
    valid = valid & (positions < rows_of(min_lengths, slots))[:, None]
    if idle(valid):
        return
    before = pick(logits, ids)
    ban(logits, ids, valid)
    # A row's first few tokens nearly always show that something is left.
    if not idle(doubtful := valid & _nothing_left(logits[:, :TILE])):
        for part in chunks(logits, logits.shape[1]):
            if not idle(doubtful[part]):
                put(logits[part], ids[part], before[part], doubtful[part] & _nothing_left(logits[part]))


def _nothing_left(logits: Tensor) -> Tensor:
    return clean(logits).amax(1, keepdim=True) == BANNED


@implements
def apply_bad_words(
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
    earlier = earlier_drafts(logits, drafts, row_starts, parents)
    ban_words(logits, slots, bad_word_ids, bad_word_offsets, num_bad_words, history, prompt_lengths, lengths, earlier)


def ban_words(
    logits: Tensor,
    slots: Tensor,
    ids: Tensor,
    offsets: Tensor,
    num_words: Tensor,
    history: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    earlier: Tensor,
) -> None:
    count, width, most_words = setting(num_words, slots, 0), ids.shape[1], offsets.shape[1] - 1
    if not (width and most_words and ids.shape[0]):
        return
    for part in chunks(logits, max(min(width * most_words, _MOST_PAIRS), width, most_words)):
        if idle(count[part] > 0):
            continue
        num_listed = min(int(count[part].max()), most_words) if on_host(count) else most_words
        bounds = rows_of(offsets[:, : num_listed + 1], slots[part]).long()
        start, end = bounds[:, :-1], bounds[:, 1:]
        valid = (arange(num_listed, ids) < count[part]) & (start >= 0) & (start < end) & (end <= width)
        lead, end = (end - start - 1).masked_fill(~valid, 0), end.masked_fill(~valid, 1)
        words = rows_of(ids[:, : int(end.max()) if on_host(end) else width], slots[part])
        back = arange(int(lead.max()) if on_host(lead) else width - 1, ids)
        recent, available = _recent_output(slots[part], history, prompt_lengths, lengths, earlier[part], back)
        matches, last = _leads_match(words, end, lead, recent), pick(words, end - 1)
        ban(logits[part], last, valid & matches & (lead <= available) & in_vocabulary(last, logits.shape[1]))


def _leads_match(words: Tensor, end: Tensor, lead: Tensor, recent: Tensor) -> Tensor:
    """Whether the `lead` tokens before each word's last one are the most recent. Words may overlap in the table."""
    reach = recent.shape[1]
    if end.shape[1] * reach <= _MOST_PAIRS:
        back = arange(reach, words)
        wanted = pick(words, (end[..., None] - 2 - back).flatten(1)).view(*end.shape, reach)
        return ~((wanted != recent[:, None]) & (back < lead[..., None])).any(2)
    text = torch.cat((recent.long(), words.long().flip(1)), dim=1)
    repeats = repeat_lengths(Windows(slice(None), text, torch.full_like(end[:, :1], text.shape[1])), reach)
    return pick(repeats, text.shape[1] - end) >= lead


def _recent_output(
    slots: Tensor, history: Tensor, prompt_lengths: Tensor, lengths: Tensor, earlier: Tensor, back: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's output and drafts, newest first, and how many tokens of them there are."""
    length = setting(lengths, slots, 0).long().clamp(0, history.shape[1])
    drafted = (earlier >= 0).sum(1, keepdim=True)
    recent = pick(earlier, drafted - 1 - back)
    if history.shape[1]:
        columns = (length + drafted - 1 - back).clamp(0, history.shape[1] - 1)
        recent = torch.where(back < drafted, recent, history[slots.clamp(0, history.shape[0] - 1)[:, None], columns])
    return recent, (length - setting(prompt_lengths, slots, 0).clamp(min=0)).clamp(min=0) + drafted


@implements
def apply_forced_tokens(logits: Tensor, forced: Tensor) -> None:
    token = forced[:, None]
    valid = in_vocabulary(token, logits.shape[1])
    if not idle(valid):
        _ban_rows(logits, valid)
        put(logits, token, logits.new_zeros(token.shape), valid)
