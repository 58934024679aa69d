"""The soft cap, `cap * tanh(logit / cap)`, with which models such as Gemma bound their logits.

It belongs to the model, so no request has a setting for it. It runs first, and raw log-probabilities include it.
"""

from collections.abc import Mapping
from typing import Any

import torch

from .. import values
from ..batched.soft_cap import LEAST_CAP, MASK_LEVEL, MOST_CAP
from ..ops import tensors as t
from ..ops.catalog import Arguments, op
from ..ops.examples import soft_caps
from ..ops.rows import live_rows
from .base import BaseStage, Limits


def checked_soft_cap(given: Any) -> float | None:
    """Check the argument `soft_cap`. Models' configs write either None or 0 for no cap, and both give None."""
    if given is None or values.is_one_of("soft_cap", given, 0):
        return None
    return values.as_float32(values.real("soft_cap", given, LEAST_CAP, MOST_CAP))


def _example(vocab_size: int) -> Arguments:
    return {"soft_cap": soft_caps(4)}


@op(writes=("logits",), example=_example, optional=True)
def apply_soft_cap(logits: t.Logits, slots: t.RowIndex, soft_cap: t.SlotFloat) -> None:
    """Replace each logit x with `soft_cap * tanh(x / soft_cap)`, in place.

    A logit of -65,504 or less is a ban or a model's own mask, and is left as it is. NaN stays banned, and +inf
    becomes `soft_cap`. Greedy rows are capped too.

    In float32, a result may be off by one millionth of its size, or by 1e-30 if that is more. Within a row, equal
    logits must stay equal, and a higher logit must never end up below a lower one. Different logits may become equal.

    A row is left unchanged if its cap is NaN, 0 or less. Any other cap is clamped to the range from 0.001 to 10,000.
    """
    for row, slot in live_rows(slots, soft_cap):
        if soft_cap[slot] > 0:
            cap, x = soft_cap[slot].clamp(LEAST_CAP, MOST_CAP).double(), logits[row].double()
            logits[row] = torch.where(x > MASK_LEVEL, (cap * torch.tanh(x / cap)).to(logits.dtype), logits[row])


class SoftCap(BaseStage[Any]):
    name = "soft_cap"
    reference = apply_soft_cap

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        return {}  # The sampler fills the table once, for every slot.
