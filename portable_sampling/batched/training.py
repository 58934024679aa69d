"""The two passes of `replay_logprobs` in plain torch.

They follow the ops `replay_forward` and `replay_backward`, but also take float64 logits and any size of vocabulary.
Each makes a few temporary tensors of the size of its logits.
"""

import torch
from torch import Tensor

from ..ops.rows import BANNED, GREEDY_BELOW, LARGEST, MAX_TEMPERATURE, in_vocabulary
from .bits import unpack_bits

# A lower score has a weight of 0. Asking a CPU for the exponential of anything lower is many times slower.
_LOWEST_SCORE = -80.0
_LOWEST_WEIGHT = 2e-35


def result_dtype(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def divisors_of(temperature: Tensor) -> Tensor:
    return torch.where(temperature >= GREEDY_BELOW, temperature.clamp(max=MAX_TEMPERATURE), 1.0)


def replay_forward(
    logits: Tensor, tokens: Tensor, row_temperature: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    values, vocab_size = _kept_logits(logits, mask), logits.shape[1]
    best = values.amax(1)
    scores = _to_scores(values, best, divisors_of(row_temperature))
    own = scores.gather(1, _columns(tokens, vocab_size))[:, 0].masked_fill(tokens >= vocab_size, BANNED)
    weights = _weights(scores.clamp_(min=_LOWEST_SCORE))
    mass = weights.sum(1).clamp(min=1)
    log_mass, is_padding = mass.log(), tokens < 0
    results = own - log_mass, log_mass - weights.mul_(scores).sum(1) / mass, best, log_mass
    logprobs, entropies, best, log_mass = (each.masked_fill(is_padding, 0) for each in results)
    return logprobs, entropies, best, log_mass


def replay_backward(
    logits: Tensor,
    tokens: Tensor,
    row_temperature: Tensor,
    entropies: Tensor,
    best: Tensor,
    log_mass: Tensor,
    logprob_gradient: Tensor,
    entropy_gradient: Tensor,
    gradient: Tensor,
    mask: Tensor | None = None,
) -> None:
    vocab_size, divisors = logits.shape[1], divisors_of(row_temperature)
    of_logprob, of_entropy, share = logprob_gradient / divisors, entropy_gradient / divisors, (-log_mass).exp()
    # Apart from the row's own token, the gradient is weight * (slope * score + offset).
    slope, offset = -share * of_entropy, -share * (of_logprob + of_entropy * (entropies - log_mass))
    slope, offset = (each.masked_fill(tokens < 0, 0)[:, None] for each in (slope, offset))
    scores = _to_scores(_kept_logits(logits, mask), best.masked_fill(tokens < 0, 0), divisors)
    result = _weights(scores.clamp_(_LOWEST_SCORE, 0)).mul_(scores.mul_(slope).add_(offset))
    own = of_logprob.masked_fill(~in_vocabulary(tokens, vocab_size), 0)
    gradient.copy_(result.scatter_add_(1, _columns(tokens, vocab_size), own[:, None]))


def _kept_logits(logits: Tensor, mask: Tensor | None) -> Tensor:
    values = logits.to(result_dtype(logits)).nan_to_num(nan=BANNED, posinf=LARGEST, neginf=BANNED)
    return values if mask is None else values.masked_fill_(~unpack_bits(mask, logits.shape[1]), BANNED)


def _to_scores(values: Tensor, best: Tensor, divisors: Tensor) -> Tensor:
    """Change the values in place. The best one is subtracted before the division, which could otherwise overflow."""
    return values.sub_(best.clamp(min=-LARGEST)[:, None]).div_(divisors[:, None])


def _weights(scores: Tensor) -> Tensor:
    return torch.threshold_(scores.exp(), _LOWEST_WEIGHT, 0.0)


def _columns(tokens: Tensor, vocab_size: int) -> Tensor:
    return tokens.long().clamp(0, vocab_size - 1)[:, None]
