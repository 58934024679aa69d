"""`screen_logits`. Plain torch cannot skip tokens without a sync, so it computes the whole product."""

import torch
from torch import Tensor

from portable_sampling import SlotState
from portable_sampling.batched.product import whole_product
from portable_sampling.batched.slots import is_live

from ..collect import implements


@implements
def screen_logits(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    state: SlotState,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    scale: float = 1.0,
    mask: Tensor | None = None,
    mask_rows: Tensor | None = None,
    drafts: Tensor | None = None,
    row_starts: Tensor | None = None,
    parents: Tensor | None = None,
    needs: Tensor | None = None,
    codes: Tensor | None = None,
    token_terms: Tensor | None = None,
    basis: Tensor | None = None,
    channel_scales: Tensor | None = None,
    checksums: Tensor | None = None,
    next_part: Tensor | None = None,
    stale: Tensor | None = None,
) -> None:
    product = whole_product(hidden, weight, bias, scale)
    logits.copy_(torch.where(is_live(slots, state.temperature)[:, None], product, logits))
