"""Log-probabilities, ranks and entropy, of the logits as given."""

import torch
from torch import Tensor

from . import tensors as t
from .catalog import Arguments, op
from .rows import BANNED, clean, in_vocabulary, scores


def log_softmax(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """One row in float64. A row with nothing left stays all -inf."""
    row_scores = scores(logits, temperature)
    return row_scores - row_scores.exp().sum().clamp(min=1).log()


@op()
def token_logprobs(logits: t.Logits, token_ids: t.RowTokens) -> Tensor:
    """The log-probabilities of the named ids. Returns float32 [N, n], with -inf for an id outside the vocabulary."""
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
    """Returns ids, int64 [N, 1+k]; their log-probabilities, float32 [N, 1+k]; and each token's rank, int64 [N].

    Column 0 is the given token. The k best follow, descending, equal values by rising id. A rank counts the logits
    `>=` the token's, so the best token has rank 1. A token outside the vocabulary has log-probability -inf and rank 0.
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
    """The entropy of each row's softmax, in nats. Returns float32 [N]; 0 for a row with nothing left."""
    return torch.tensor([torch.special.entr(log_softmax(row).exp()).sum() for row in logits], dtype=torch.float32)
