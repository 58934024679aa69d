"""The two passes of `replay_logprobs`. They also work on a range of a row's columns, so that callers can tile."""

import torch
from torch import Tensor

from . import tensors as t
from .catalog import Arguments, op
from .rows import BANNED, LARGEST, MAX_TEMPERATURE, clean, is_greedy, unpack_bits

TRAINING_OPS = ("replay_forward", "replay_backward")


def row_scores(logits: Tensor, best: float, temperature: float) -> Tensor:
    """`(logit - best) / temperature` for one row of `kept_logits`. No score is above 0."""
    return ((logits - max(best, -LARGEST)) / divisor_of(temperature)).clamp(max=0)


def divisor_of(temperature: float) -> float:
    return 1.0 if is_greedy(temperature) else min(temperature, MAX_TEMPERATURE)


def kept_logits(logits: Tensor, mask: Tensor | None, row: int) -> Tensor:
    """One row in float64, with -inf for the tokens outside its mask."""
    values = clean(logits[row]).double()
    return values if mask is None else values.masked_fill(~unpack_bits(mask[row], len(values)), BANNED)


def _forward_example(vocab_size: int) -> Arguments:
    return {
        "tokens": torch.tensor([389, 778, 0, -100, vocab_size - 1, 5, 127, vocab_size]),
        "row_temperature": torch.tensor([1.0, 0.7, 0.0, 1.0, 1.5, 0.5, 1.0, 2.0]),
    }


@op(optional=True, example=_forward_example)
def replay_forward(
    logits: t.Logits, tokens: t.RowIndex, row_temperature: t.RowFloat, mask: t.RowMask | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compute the forward pass of `replay_logprobs`.

    A row's distribution is the softmax of `logits / row_temperature`, over the tokens in its `mask`. A greedy
    temperature counts as 1. The four results are float32 [N]:

    1. The log-probability of the row's token. It is -inf for a token from V on.
    2. The entropy, in nats.
    3. `best`, which is the highest logit in the mask.
    4. `log_mass`, which is the logarithm of the sum of `exp((logit - best) / row_temperature)`.

    A row in which every token is banned gets -inf, 0, -inf and 0. A row with a negative token is padding, and all of
    its results are 0.
    """
    results = torch.zeros((4, len(logits)), dtype=torch.float64)
    for row, token in enumerate(tokens.tolist()):
        if token >= 0:
            values = kept_logits(logits, mask, row)
            scores = row_scores(values, best := float(values.max()), float(row_temperature[row]))
            log_mass = float(scores.exp().sum().clamp(min=1).log())
            logprob = float(scores[token]) - log_mass if token < len(scores) else BANNED
            entropy = float(torch.special.entr((scores - log_mass).exp()).sum())
            results[:, row] = results.new_tensor([logprob, entropy, best, log_mass])
    return results[0].float(), results[1].float(), results[2].float(), results[3].float()


def _backward_example(vocab_size: int) -> Arguments:
    by_row = torch.arange(8.0)
    return _forward_example(vocab_size) | {
        "entropies": 1 + by_row / 4,
        "best": 13 + by_row / 2,
        "log_mass": by_row / 8,
        "logprob_gradient": 1.5 - by_row / 2,
        "entropy_gradient": by_row % 3 / 4,
        "gradient": torch.ones((8, vocab_size)),
    }


def _same_dtype(given: Arguments) -> None:
    if given["gradient"].dtype != given["logits"].dtype:
        raise TypeError(f"gradient must be {given['logits'].dtype}, as the logits are, not {given['gradient'].dtype}")


@op(writes=("gradient",), rule=_same_dtype, optional=True, example=_backward_example)
def replay_backward(
    logits: t.Logits,
    tokens: t.RowIndex,
    row_temperature: t.RowFloat,
    entropies: t.RowFloat,
    best: t.RowFloat,
    log_mass: t.RowFloat,
    logprob_gradient: t.RowFloat,
    entropy_gradient: t.RowFloat,
    gradient: t.Logits,
    mask: t.RowMask | None = None,
) -> None:
    """Compute the backward pass of `replay_logprobs`.

    It fills `gradient`, which has the dtype of the logits and must not overlap them. `entropies`, `best` and `log_mass`
    are results of `replay_forward`. They may describe a longer row, of which these logits are some columns. A token's
    log-probability `log p` is `min((logit - best) / row_temperature, 0) - log_mass`, and `p` is 0 outside the mask.
    The token's element of `gradient` is this, divided by the temperature:

    `logprob_gradient * (is_token - p) - entropy_gradient * p * (log p + entropies)`

    `is_token` is 1 for the row's own token, and 0 for the others. A row with a negative token is padding, and gets
    zeros. If either incoming gradient of any other row is not finite, the element of the row's own token is not finite
    either, so that a loss scaler notices. The rest of such a row is unspecified.
    """
    gradient.zero_()
    for row, token in enumerate(tokens.tolist()):
        if token >= 0:
            temperature = float(row_temperature[row])
            logprobs = row_scores(kept_logits(logits, mask, row), float(best[row]), temperature) - log_mass[row]
            probabilities, is_token = logprobs.exp(), torch.arange(len(logprobs)) == min(token, len(logprobs))
            of_entropy = torch.special.entr(probabilities) - probabilities * entropies[row]
            total = logprob_gradient[row] * (is_token.double() - probabilities) + entropy_gradient[row] * of_entropy
            gradient[row] = total / divisor_of(temperature)
