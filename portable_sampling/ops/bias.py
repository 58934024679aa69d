"""Logit bias and allowed ids."""

import torch

from . import tensors as t
from .catalog import op
from .rows import BANNED, clean, in_vocabulary, listed, live_rows
from .state import ALLOWED_FIELDS, BIAS_FIELDS


@op(writes=("logits",), together=(BIAS_FIELDS, ALLOWED_FIELDS))
def apply_logit_bias(
    logits: t.Logits,
    slots: t.RowIndex,
    bias_ids: t.BiasIds | None = None,
    bias_values: t.BiasValues | None = None,
    num_bias: t.SlotInt | None = None,
    allowed_ids: t.AllowedIds | None = None,
    num_allowed: t.SlotInt | None = None,
) -> None:
    """Add each request's biases, and ban the tokens that are not on its allowed list, in place.

    A slot uses the first `num_bias` entries of its biases and the first `num_allowed` entries of its allowed list. A
    count of 0 turns that part off. Biases are added in float32. Ids outside the vocabulary are ignored. An id must not
    appear twice in one slot's `bias_ids`, but may in its allowed list.

    No bias brings back a banned token, and a bias of NaN bans its token. An allowed list whose ids are all outside the
    vocabulary bans every token.
    """
    vocab_size = logits.shape[1]
    if bias_ids is not None and bias_values is not None and num_bias is not None:
        for row, slot in live_rows(slots, num_bias):
            ids, values = listed(bias_ids, num_bias, slot), listed(bias_values, num_bias, slot)
            valid = in_vocabulary(ids, vocab_size)
            logits[row, ids[valid]] = clean(clean(logits[row, ids[valid]]) + values[valid]).to(logits.dtype)
    if allowed_ids is not None and num_allowed is not None:
        for row, slot in live_rows(slots, num_allowed):
            if len(ids := listed(allowed_ids, num_allowed, slot)):
                logits[row, ~torch.isin(torch.arange(vocab_size), ids)] = BANNED
