"""Log-probabilities of a prompt, without ever holding the logits of all its positions."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .step import StepRunner


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass raise, where it would otherwise take the log-probabilities for constants."""

    @staticmethod
    def forward(context: Any, logprobs: Tensor, source: Tensor) -> Tensor:
        return logprobs.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("prompt_logprobs has no gradient. Use portable_sampling.replay_logprobs, or detach it")


def chunked_logprobs(
    step: StepRunner,
    hidden: Tensor,
    head: Callable[[Tensor], Tensor] | None,
    tokens: Tensor,
    k: int,
    chunk_rows: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """`topk_logprobs(head(hidden), tokens, k)`, with one chunk of logits alive at a time."""
    ids = tokens.new_empty((len(tokens), 1 + k), dtype=torch.int64)
    results = ids, torch.empty_like(ids, dtype=torch.float32), ids.new_empty(len(tokens))
    source = None  # An empty tensor that depends on whatever the logits depend on.
    for start in range(0, len(tokens), chunk_rows):
        rows = slice(start, min(start + chunk_rows, len(tokens)))
        with step.guard():
            logits = hidden[rows] if head is None else head(hidden[rows])
            if not isinstance(logits, Tensor):
                raise TypeError(f"head must return a tensor of logits, not {type(logits).__name__}")
            if logits.shape[1:] != (step.width,):
                origin = "hidden holds" if head is None else "head gave"
                raise ValueError(f"{origin} logits of shape {list(logits.shape)}, but must have {step.width} columns")
            parts = step.topk_logprobs(logits.detach(), tokens[rows], k)
        if logits.requires_grad and rows.stop == len(tokens):
            source = logits[:0].clone()
        del logits
        for result, part in zip(results, parts, strict=True):
            result[rows] = part
    if source is None:
        return results
    return ids, _NoGradient.apply(results[1], source), results[2]  # type: ignore[no-untyped-call]
