"""Runs the cuts as single ops, for the cases in which an adapter cannot leave them all to `sample`.

Top-p keeps the best tokens that make up a share p of some total, and the engines disagree about that total:

- In `sample` and in vLLM, it is the probability that min-p and top-k left.
- In transformers, it is the probability that top-k left, before min-p (`"top_k"`).
- In SGLang, it is the whole distribution (`"all"`).

Top-k and min-p keep the same tokens wherever they run. So it is enough to run top-p earlier, as a single op.
"""

import dataclasses
from typing import Literal

import torch
from torch import Tensor

from ..ops.state import SlotState
from ..registry.api import Ops


def apply_top_p_over(
    total: Literal["top_k", "all"], ops: Ops, logits: Tensor, slots: Tensor, state: SlotState
) -> tuple[Tensor, SlotState]:
    """Return the logits and the state with which `sample` keeps the tokens that the engine would keep.

    If the state has no cut that would change top-p's total, both are returned as they are and `sample` fuses every
    cut. Otherwise top-p runs here on a float32 copy, and the returned state has only the remaining cuts.
    """
    top_k_before, top_k_after = (state.top_k, None) if total == "top_k" else (None, state.top_k)
    if state.top_p is None or (state.min_p is None and top_k_after is None):
        return logits, state
    cut = _float32_copy(logits)
    ops.apply_top_k_top_p(cut, slots, state.temperature, top_k_before, state.top_p)
    return cut, dataclasses.replace(state, top_k=top_k_after, top_p=None)


def apply_cuts(ops: Ops, logits: Tensor, slots: Tensor, state: SlotState) -> Tensor:
    """Return a float32 copy of the logits after the state's min-p, top-k, top-p and typical-p."""
    cut = _float32_copy(logits)
    if state.min_p is not None:
        ops.apply_min_p(cut, slots, state.temperature, state.min_p)
    if state.top_k is not None or state.top_p is not None:
        ops.apply_top_k_top_p(cut, slots, state.temperature, state.top_k, state.top_p)
    if state.stages is not None:
        ops.apply_typical_p(cut, slots, state.temperature, state.stages["typical_p"]["typical_p"])
    return cut


def _float32_copy(logits: Tensor) -> Tensor:
    return logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
