"""The soft cap."""

import torch
from torch import Tensor

from portable_sampling.batched.slots import setting
from portable_sampling.batched.soft_cap import soft_capped

from ..collect import implements
from .host_or_device import chunks


@implements
def apply_soft_cap(logits: Tensor, slots: Tensor, soft_cap: Tensor) -> None:
    caps = setting(soft_cap, slots, 0.0)
    for part in chunks(logits, logits.shape[1]):
        capped = soft_capped(logits[part], caps[part])
        if logits.dtype != torch.float32:  # The conversions would change the bits of a NaN in a row that has no cap.
            capped = torch.where(caps[part] > 0, capped.to(logits.dtype), logits[part])
        logits[part] = capped
