"""Log-probabilities, ranks and entropy. These ops apply no temperature, ban or cut to the logits."""

import torch
from torch import Tensor

from . import tensors as t
from .catalog import Arguments, op
from .rows import BANNED, clean, in_vocabulary, scores


def log_softmax(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """The log-softmax of one row, in float64. A row in which every token is banned stays all -inf."""
    row_scores = scores(logits, temperature)
    return row_scores - row_scores.exp().sum().clamp(min=1).log()


@op()
def token_logprobs(logits: t.Logits, token_ids: t.RowTokens) -> Tensor:
    """Return the log-probabilities of the given token ids.

    The result is float32 [N, n]. An id outside the vocabulary gets -inf, and so does a banned token, even if every
    token of its row is banned.
    """
    logprobs = torch.full(token_ids.shape, BANNED, dtype=torch.float32)
    for row, ids in enumerate(token_ids):
        valid = in_vocabulary(ids, logits.shape[1])
        logprobs[row, valid] = log_softmax(logits[row])[ids[valid]].float()
    return logprobs


def k_rule(given: Arguments) -> None:
    if not 0 <= given["k"] <= given["logits"].shape[1]:
        raise ValueError(f"k must be from 0 to the vocabulary's {given['logits'].shape[1]} tokens, not {given['k']}")


@op(rule=k_rule)
def topk_logprobs(logits: t.Logits, tokens: t.RowIndex, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-probabilities of each row's given token and of its k best tokens.

    The three results are the ids, as int64 [N, 1+k], their log-probabilities, as float32 [N, 1+k], and the rank of each
    given token, as int64 [N].

    Column 0 holds the given token. The k best tokens follow from best to worst, and the lower id comes first in a tie.
    A token's rank is the number of logits that are at least as large as its own, so the best token has rank 1 unless
    another ties with it. A token outside the vocabulary has the log-probability -inf and the rank 0, and
    column 0 still holds its id. Banned tokens tie with each other, and fill the list if fewer than k others are left.
    """
    ids = torch.empty((len(logits), 1 + k), dtype=torch.int64)
    ranks = torch.zeros(len(logits), dtype=torch.int64)
    for row, token in enumerate(tokens.tolist()):
        values = clean(logits[row])
        ids[row, 0], ids[row, 1:] = token, values.argsort(descending=True, stable=True)[:k]
        if 0 <= token < len(values):
            ranks[row] = (values >= values[token]).sum()
    return ids, token_logprobs(logits, ids), ranks


@op()
def entropy(logits: t.Logits) -> Tensor:
    """Return the entropy of each row's softmax, in nats.

    The result is float32 [N]. A row in which every token is banned gets 0.
    """
    return torch.tensor([torch.special.entr(log_softmax(row).exp()).sum() for row in logits], dtype=torch.float32)
