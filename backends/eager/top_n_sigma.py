"""Top-n-sigma."""

import torch
from torch import Tensor

from portable_sampling.batched.slots import setting
from portable_sampling.ops.rows import LARGEST
from portable_sampling.stages.top_n_sigma import is_model_mask

from ..collect import implements
from .row_cuts import cut_rows
from .tiles import best_of, row_sums

_EXPONENT_BITS = 0x7F800000


@implements
def apply_top_n_sigma(logits: Tensor, slots: Tensor, temperature: Tensor, top_n_sigma: Tensor) -> None:
    n = setting(top_n_sigma, slots, 0.0)
    cut_rows(logits, slots, temperature, n.clamp(max=LARGEST), n > 0, _too_far_below)


def _too_far_below(values: Tensor, temperature: Tensor, n: Tensor) -> Tensor:
    left_out = is_model_mask(values)
    count = (values.shape[1] - left_out.sum(1, keepdim=True)).clamp(min=1)
    finite = values.masked_fill(left_out, 0.0)
    unit = _power_of_two_below(finite.abs().amax(1, keepdim=True))  # In this unit no square overflows or vanishes.
    finite = finite.div_(unit)
    errors = (finite - row_sums(finite) / count).masked_fill_(left_out, 0.0)
    drift = row_sums(errors) / count  # The mean's own rounding.
    variance = (row_sums(errors * errors) / count - drift * drift).clamp(min=0)
    best = best_of(values)
    return ((best / unit - values / unit) > n * variance.sqrt()) | ((variance == 0) & (values < best))


def _power_of_two_below(magnitude: Tensor) -> Tensor:
    """Dividing by it is exact, also as a product with its reciprocal."""
    return (magnitude.clamp(2.0**-100, 2.0**100).view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
