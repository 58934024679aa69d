"""The two passes of `replay_logprobs`, a few rows at a time."""

import torch
from torch import Tensor

from portable_sampling.batched import training

from ..collect import implements
from .host_or_device import chunks


@implements
def replay_forward(
    logits: Tensor, tokens: Tensor, row_temperature: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    logprobs, entropies, best, log_mass = (logits.new_empty(logits.shape[0], dtype=torch.float32) for _ in range(4))
    for part in chunks(logits, logits.shape[1]):
        logprobs[part], entropies[part], best[part], log_mass[part] = training.replay_forward(
            logits[part], tokens[part], row_temperature[part], None if mask is None else mask[part]
        )
    return logprobs, entropies, best, log_mass


@implements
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
    by_row = logits, tokens, row_temperature, entropies, best, log_mass, logprob_gradient, entropy_gradient, gradient
    for part in chunks(logits, logits.shape[1]):
        training.replay_backward(*(each[part] for each in (*by_row, mask) if each is not None))
