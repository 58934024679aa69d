"""Top-n-sigma: keep the logits within n standard deviations of the best."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import values
from ..ops import tensors as t
from ..ops.catalog import Arguments, op
from ..ops.rows import BANNED, LARGEST, clean, is_greedy, live_rows
from .base import BaseStage, setting

#: Models mask a token by giving it their dtype's lowest value. These are the lowest values of the 16-bit dtypes.
BFLOAT16_MASK, FLOAT16_MASK = torch.finfo(torch.bfloat16).min, torch.finfo(torch.float16).min


def is_model_mask(logits: Tensor) -> Tensor:
    """Which clean float32 logits are banned or a model's own mask. They may be a copy, so any dtype's mask counts."""
    return (logits <= BFLOAT16_MASK) | (logits == FLOAT16_MASK)


def _deviations(name: str, given: Any) -> float:
    return max(values.real(name, given), 0.0)


@dataclass(frozen=True, kw_only=True)
class TopNSigmaParams:
    #: Keeps the logits within this many standard deviations of the best one. 0 is off, and so is llama.cpp's -1.
    top_n_sigma: float = setting(0.0, _deviations)


def within_sigmas(logits: Tensor, n: float) -> Tensor:
    """Which tokens of one row stay."""
    row = clean(logits).double()
    keep = row > BANNED
    if n > 0 and keep.any():
        gaps, counted = row.max() - row, ~is_model_mask(row)
        keep &= gaps <= (min(n, LARGEST) * gaps[counted].std(correction=0) if counted.any() else 0)
    return keep


def _example(vocab_size: int) -> Arguments:
    return {"top_n_sigma": torch.tensor([1.0, 0.0, 1.5, 2.0], dtype=torch.float32)}


@op(writes=("logits",), example=_example, optional=True)
def apply_top_n_sigma(logits: t.Logits, slots: t.RowIndex, temperature: t.SlotFloat, top_n_sigma: t.SlotFloat) -> None:
    """Ban the tokens whose logit is more than n standard deviations below the highest logit, in place.

    The op uses the population standard deviation of the logits that are not banned. It also leaves out a model's own
    mask, which is a logit that equals the lowest finite float16, or is at most the lowest finite bfloat16.

    The op writes only -inf, and it always keeps the best token. The temperature is used only to find greedy rows, which
    are left unchanged. `top_n_sigma <= 0` turns the cut off.
    """
    for row, slot in live_rows(slots, temperature):
        if not is_greedy(float(temperature[slot])) and top_n_sigma[slot] > 0:
            logits[row, ~within_sigmas(logits[row], float(top_n_sigma[slot]))] = BANNED


class TopNSigma(BaseStage[TopNSigmaParams]):
    name = "top_n_sigma"
    phase = "cut"
    reference = apply_top_n_sigma
    settings = TopNSigmaParams
