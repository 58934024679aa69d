"""The work of each decoding step: draw the tokens, and make `generate` take them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ...ops.rows import BANNED
from ...registry.api import Ops
from ...stages.call import SampleCall
from ...stages.pipeline import processed
from ..devices import ops_for
from .frames import Locals
from .tables import Tables


class ScoreReport:
    """Puts the real scores into the output of `generate(output_scores=True)`, in place of the one-hot scores.

    It is a stopping criterion that never stops a row, because `generate` calls those once it has taken the tokens.
    """

    def __init__(self) -> None:
        #: The real scores of the last step's tokens, by the width that `input_ids` had before each token.
        self.pending: dict[int, Tensor] = {}

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        for width, real in self.pending.items():
            if scores and width < input_ids.shape[1]:  # The others follow a draft that was rejected.
                scores[width - input_ids.shape[1]].copy_(real)
        self.pending.clear()
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


@dataclasses.dataclass(eq=False)
class Draw:
    """A logits processor that draws each row's token. It returns one-hot scores, so `generate` must take that token."""

    #: None stands for the best backend for the device of the scores.
    ops: Ops | None
    tables: Tables
    #: What to add to the width of `input_ids` to get each row's position.
    position_offsets: Tensor
    #: The processors that transformers would have run between `PortableSampling` and its warpers.
    earlier: Any
    #: True if the reported scores must be log-probabilities.
    normalizes: bool
    report: ScoreReport | None = None

    def replace_in(self, loop: Locals, processor: object) -> None:
        """Take the place of this processor, and of all that follow it, in a decoding loop's own list."""
        processors = loop["logits_processor"]
        processors[processors.index(processor) :] = [self]
        if loop["generation_config"].output_scores:
            self.report = ScoreReport()
            loop["stopping_criteria"].insert(0, self.report)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = self.earlier(input_ids, scores)
        ops, state = self.ops or ops_for(scores.device), self.tables.state(input_ids, scores)
        rows = torch.arange(len(scores), device=scores.device)
        positions = self.position_offsets.to(scores.device) + input_ids.shape[1]
        tokens = ops.sample(scores, rows, positions, state).tokens[:, None]
        # A row with no token left stays all -inf, and `generate` treats it as it would without this adapter.
        best = torch.where(tokens >= 0, 0.0, BANNED).to(scores.dtype)
        if self.report is not None:
            real = processed(vars(ops), SampleCall(scores, rows, positions, state))
            ops.apply_temperature(real, rows, state.temperature)
            self.report.pending[input_ids.shape[1]] = real.log_softmax(dim=1) if self.normalizes else real
        return torch.full_like(scores, BANNED).scatter_(1, tokens.clamp(min=0), best)
