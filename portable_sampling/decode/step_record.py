"""The record that the calls of one step read and write."""

from typing import Any

from torch import Tensor

from ..registry.sample_plan import Draw
from ..stages.base import Write
from .output import StepOutput
from .step_inputs import StepInputs
from .step_log import StepLog


class Step(Draw):
    """Each attribute is set by the call that computes it."""

    #: int64 [N]: each row's slot, or -1 if the row can give no token, and its position.
    live: Tensor | None = None
    positions: Tensor | None = None
    #: In a step with a `head`: the hidden states in float32, and the `needs` of `screen_logits`.
    hidden: Tensor | None = None
    needs: Tensor | None = None
    #: float32 [N, V]: the logits before the cuts, if a request wants tempered log-probabilities.
    uncut: Tensor | None = None
    #: int64 [B, S+1]: each request's new tokens before any stop. Without drafts they are just `tokens`.
    runs: Tensor | None = None
    #: int64 [B, S+1], for a tree of drafts: the row that gave each token of `runs`.
    tree_rows: Tensor | None = None
    #: The logits that the scores are taken from, if those are not the model's own.
    scored: Tensor | None = None
    #: int32 [N, M]: for each row, the ids whose log-probabilities its request has named.
    named_ids: Tensor | None = None
    #: int32 [B]: the result of `find_repetitions`, if a request has a repetition stop.
    repeated_after: Tensor | None = None
    #: The changes to the state of users' stages.
    writes: tuple[Write, ...] = ()
    #: The three results of `end_step`.
    result: tuple[Tensor, Tensor, Tensor]

    def __init__(self, inputs: StepInputs, log: StepLog | None = None, is_recorded: bool = False) -> None:
        """`log` is None for the example `Step`, which `PlanBuilder` uses to learn each call's arguments."""
        self.inputs, self.log, self.is_recorded = inputs, log, is_recorded
        #: The side outputs, by their names in `StepOutput`.
        self.side: dict[str, Any] = {}

    def use_logits(self, logits: Tensor) -> None:
        """Let later calls take these for the model's logits.

        The step gets new inputs, because the example step shares its own with the first real one.
        """
        self.call.logits, self.inputs = logits, StepInputs(**{**vars(self.inputs), "logits": logits})

    def output(self, slots_on_host: list[int] | None) -> StepOutput:
        assert self.log is not None
        inputs = self.inputs
        output = StepOutput(*self.result, inputs.row_starts, routing=inputs.routing, pooled=inputs.pooled, **self.side)
        output.tree_rows = self.tree_rows
        self.log.set_origin(output, inputs.slots, slots_on_host, self.live, self.positions, self.is_recorded)
        return output
