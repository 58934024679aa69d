"""Writes log-probabilities into SGLang's `LogitsProcessorOutput`, in the formats that SGLang uses."""

from typing import Any

import torch
from torch import Tensor

from ...decode.delivery.transfer import upload
from ...ops.cuts import overflow_shift
from ...ops.rows import LARGEST, clean
from ...registry.api import Ops


def divide_by_temperature(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Divide every row, as SGLang does. `apply_temperature` would skip a row whose temperature counts as greedy."""
    shift = overflow_shift(clean(logits.amax(1, keepdim=True)), temperatures, torch.float32)
    return (logits - shift).div_(temperatures)


def write_top_logprobs(ops: Ops, output: Any, scores: Tensor, tokens: Tensor, counts: list[int]) -> None:
    """Write the log-probabilities of each row's token, and of its `counts[row]` best tokens."""
    ids, logprobs, _ = ops.topk_logprobs(scores, tokens, max(counts, default=0))
    logprobs.clamp_(min=-LARGEST)  # SGLang does the same, because JSON has no -inf.
    output.next_token_logprobs = logprobs[:, 0].contiguous()
    if any(counts):
        output.next_token_top_logprobs_val = [logprobs[row, 1 : 1 + count] for row, count in enumerate(counts)]
        output.next_token_top_logprobs_idx = [ids[row, 1 : 1 + count] for row, count in enumerate(counts)]


def write_named_logprobs(ops: Ops, output: Any, scores: Tensor, wanted: list[Any]) -> None:
    """Write the log-probabilities of the ids that each request lists in `token_ids_logprob`."""
    if all(ids is None for ids in wanted):
        return
    # An entry that is not a list names ids only for the prompt's positions, which SGLang scores itself.
    named = [ids if isinstance(ids, list) else [] for ids in wanted]
    width = max(1, *map(len, named))
    padded = torch.tensor([ids + [0] * (width - len(ids)) for ids in named], device="cpu")
    logprobs = ops.token_logprobs(scores, upload(padded, scores.device)).clamp_(min=-LARGEST)
    output.next_token_token_ids_logprobs_val = [logprobs[row, : len(ids)] for row, ids in enumerate(named)]
    output.next_token_token_ids_logprobs_idx = named
