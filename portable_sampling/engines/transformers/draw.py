"""The work of each decoding step: draw the tokens, and make `generate` take them."""

from typing import Any

import torch
import transformers
from torch import Tensor

from ...ops.rows import BANNED
from ...ops.state import SlotState
from ...registry.api import Ops
from ..cuts import apply_cuts, apply_top_p_over


class Draw:
    """A logits processor that draws each row's token. It returns one-hot scores, so `generate` must take that token.

    Args:
        position_offsets: what to add to the width of `input_ids` to get each row's position.
        earlier: the processors that transformers would have run between `PortableSampling` and its warpers.
    """

    def __init__(self, ops: Ops, state: SlotState, position_offsets: Tensor, earlier: list[Any]) -> None:
        self._ops, self._state, self._position_offsets = ops, state, position_offsets
        self._earlier = transformers.LogitsProcessorList(earlier)
        self._rows = torch.arange(len(position_offsets), device=position_offsets.device)
        self.report: ScoreReport | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores, positions = self._earlier(input_ids, scores), self._position_offsets + input_ids.shape[1]
        scores, state = apply_top_p_over("top_k", self._ops, scores, self._rows, self._state)
        tokens = self._ops.sample(scores, self._rows, positions, state).tokens[:, None]
        # A row with no token left stays all -inf, and `generate` treats it as it would without this adapter.
        best = torch.where(tokens >= 0, 0.0, BANNED).to(scores.dtype)
        one_hot = torch.full_like(scores, BANNED).scatter_(1, tokens.clamp(min=0), best)
        if self.report is not None:
            real = apply_cuts(self._ops, scores, self._rows, state)
            self._ops.apply_temperature(real, self._rows, state.temperature)
            self.report.replace_later(one_hot, real)
        return one_hot


class ScoreReport:
    """Puts the real scores into the output of `generate(output_scores=True)`, in place of the one-hot scores.

    It is a stopping criterion that never stops a row, because `generate` calls those once it has taken the token.
    """

    def __init__(self, normalizes: bool) -> None:
        self._normalizes = normalizes
        self._pending: tuple[Tensor, Tensor] | None = None

    def replace_later(self, one_hot: Tensor, real: Tensor) -> None:
        self._pending = one_hot, real.log_softmax(dim=1) if self._normalizes else real

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        if self._pending is not None:
            one_hot, real = self._pending
            one_hot.copy_(real)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
