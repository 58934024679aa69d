"""The soft cap in float32, by the formula that every one of our backends uses.

A chip's own tanh may be missing or inaccurate, and need not be monotone. This formula needs only sums, products and two
quotients. For x >= 0 it is

    cap * tanh(x / cap) = cap / (1 + 2 / m),  where m = exp(2 * x / cap) - 1.

A polynomial gives `exp(u) - 1` for `u = x / (2 * cap)`. Each step `m = m * (m + 2)` then doubles the exponent. Nothing
is subtracted, so small logits keep their relative accuracy. No number is negative, so every operation is monotone in x
even after rounding, and so is the result. An overflow to infinity gives exactly `cap`.
"""

import torch
from torch import Tensor

LEAST_CAP, MOST_CAP = 1e-3, 1e4
#: The lowest float16. Models mask a token with their dtype's lowest value, and the cap must not bring that token back.
MASK_LEVEL = torch.finfo(torch.float16).min
#: The coefficients of `(exp(u) - 1) / u`, from the highest power down. Among the polynomials of this degree that have
#: no negative coefficient, this one gives tanh the least relative error, which is 6.5e-8.
EXPM1 = (0.000423735526, 0.000845816212, 0.00889815599, 0.0413955292, 0.166721992, 0.499996499, 1.0)
DOUBLINGS = 2


def soft_capped(logits: Tensor, caps: Tensor) -> Tensor:
    """The [N, V] logits after the cap, as a new float32 tensor. `caps` is float32 [N, 1]."""
    x, cap = logits.float(), caps.clamp(LEAST_CAP, MOST_CAP)
    u = x.abs().mul_(0.5 / cap)
    m = u * EXPM1[0]
    # No multiply is fused with an add. A fused loop and its unfused tail could give two equal logits different values.
    for coefficient in EXPM1[1:]:
        m.add_(coefficient).mul_(u)
    for _ in range(DOUBLINGS):
        m.mul_(m + 2)
    size = cap / m.reciprocal_().mul_(2).add_(1)
    return torch.where(x > torch.where(caps > 0, MASK_LEVEL, torch.inf), size.mul_(x.sign()), x)
