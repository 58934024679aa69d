"""Log-probabilities, ranks and entropy for a rank that holds a slice of the logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...batched.integers import largest_integers
from ...ops.rows import BANNED, clean, in_vocabulary
from ...registry.api import Ops
from .link import Link
from .sort_keys import RANKED_BITS, UNIT, id_in, keys_of, masses_of, ranked, scores_of, value_in, values_of
from .window import Window


class Scores(NamedTuple):
    #: What `topk_logprobs` returns.
    ids: Tensor
    logprobs: Tensor
    ranks: Tensor
    #: What `token_logprobs` returns.
    named: Tensor
    entropy: Tensor | None


def score(
    ops: Ops,
    link: Link,
    window: Window,
    logits: Tensor,
    tokens: Tensor | None = None,
    k: int = 0,
    named_ids: Tensor | None = None,
    entropy: bool = False,
) -> Scores:
    """Compute all the scores with two collectives.

    The first shares the logits of the given tokens and ids. The second shares each slice's best tokens, mass and
    entropy.
    """
    logits, held = window.unpadded(logits), window.stop - window.start
    if not held:
        logits = logits.new_full((len(logits), 1), BANNED)
    nobody = logits.new_full((len(logits),), -1, dtype=torch.int64)
    token = (nobody if tokens is None else tokens.long())[:, None]
    asked = token if named_ids is None else torch.cat((token, named_ids.long()), dim=1)

    columns = asked - window.start
    keys = keys_of(clean(logits.gather(1, columns.clamp(0, logits.shape[1] - 1))))
    values = values_of(link.sum(keys.masked_fill(~in_vocabulary(columns, held), 0)))
    values = values.masked_fill(~in_vocabulary(asked, window.vocab_size), BANNED)

    wanted = max(k, 1)
    own_ids, own_logprobs, _ = ops.topk_logprobs(logits, nobody, min(wanted, logits.shape[1]))
    best_keys = ranked(clean(logits.gather(1, own_ids[:, 1:])), own_ids[:, 1:] + window.start)[:, :held]
    summary = [(clean(logits[:, :held]) >= values[:, :1]).sum(1), keys_of(own_logprobs[:, 1]).long()]
    if entropy:
        summary.append(keys_of(ops.entropy(logits)).long())
    best_keys = torch.nn.functional.pad(best_keys, (0, wanted - best_keys.shape[1]))
    gathered = link.gather(torch.cat((best_keys, torch.stack(summary, dim=1)), dim=1))
    candidates, (counts, peak_logprobs, *entropies) = gathered[..., :wanted], gathered[..., wanted:].unbind(2)

    # A slice's mass is the mass of its best token, divided by that token's probability within the slice.
    peaks = value_in(candidates[..., 0])
    best = peaks.amax(1, keepdim=True)
    log_masses = (scores_of(peaks, best) - values_of(peak_logprobs)).masked_fill(peaks == BANNED, BANNED)
    log_total = masses_of(log_masses).sum(1, keepdim=True).float().div_(UNIT).clamp_(min=1).log_()

    leaders = largest_integers(candidates.flatten(1), k, RANKED_BITS)
    asked_logprobs = scores_of(values, best) - log_total
    return Scores(
        torch.cat((token, id_in(leaders)), dim=1),
        torch.cat((asked_logprobs[:, :1], scores_of(value_in(leaders), best) - log_total), dim=1),
        counts.sum(1) * in_vocabulary(token[:, 0], window.vocab_size),
        asked_logprobs[:, 1:],
        _mixed_entropy(log_masses - log_total, values_of(entropies[0])) if entropy else None,
    )


def _mixed_entropy(log_shares: Tensor, entropies: Tensor) -> Tensor:
    """Combine the slices' entropies: the entropy of choosing a slice, plus the mean entropy within a slice."""
    terms = (log_shares.exp() * (entropies - log_shares)).masked_fill(log_shares == BANNED, 0)
    return terms.mul_(UNIT).round_().long().sum(1).float().div_(UNIT)
