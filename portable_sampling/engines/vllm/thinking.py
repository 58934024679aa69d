"""Finds the tokens that vLLM's thinking budget forces, without giving vLLM a copy of the logits to mark them in."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ...ops.examples import VECTOR


class ForcedTokens:
    """vLLM's own code decides what to force, so the budget means what it means without us.

    That code reads no logit. It only writes a large one at the forced token, which is always a token of the end marker.
    So it gets a view whose rows overlap, and in which only the end marker's entries are distinct.
    """

    def __init__(self, thinking: Any, most_rows: int) -> None:
        self._thinking, self._ids = thinking, thinking.reasoning_end_token_ids.long().unique()
        ids = self._ids.tolist()
        strides = itertools.count(VECTOR, VECTOR)  # These run the kernel that vLLM compiles for real logits.
        stride = next(stride for stride in strides if len({token % stride for token in ids}) == len(ids))
        self._marks = self._ids.new_zeros(most_rows * stride + max(ids) + 1, dtype=torch.float32)
        self._as_logits = self._marks.as_strided((most_rows, max(ids) + 1), (stride, 1))
        self._places = torch.arange(most_rows, device=self._ids.device)[:, None] * stride + self._ids

    def find(self, context: Any) -> Tensor:
        """Return each row's forced token, or -1. `context` is the step's `LogitsContext`."""
        rows = context.expanded_idx_mapping.shape[0]
        self._marks.zero_()
        self._thinking.apply(self._as_logits[:rows], context)
        return torch.where(self._marks[self._places[:rows]] > 0, self._ids, -1).amax(1)
