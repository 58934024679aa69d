"""Runs a transformers `LogitsProcessor` as a stage. This module does not import transformers."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from ..ops.cuts import overflow_shift
from ..registry.devices import is_capturing
from ..stages.user import Stage, StageRows


class LogitsProcessorStage(Stage):
    """Calls `processor(input_ids, scores)` for each row, with that row's own tokens and a batch of one.

    This costs a device sync in every step and a Python call for each row, so the step cannot be captured in a graph.
    All requests share the one processor. If it must remember its earlier calls, write a `Stage` with `state` instead.
    A prompt's placeholders are left out of `input_ids`, because processors use those ids as indices.

    Args:
        switch: the key of `SamplingParams.extra` with which a request turns it on. By default it is always on.
        phase: a "cut" gets scores that are divided by the temperature, as transformers' warpers do.
    """

    def __init__(
        self,
        processor: Callable[[Tensor, Tensor], Tensor],
        *,
        switch: str | None = None,
        phase: Literal["edit", "cut"] = "edit",
        name: str | None = None,
    ) -> None:
        if not callable(processor) or isinstance(processor, type):
            raise TypeError(
                f"processor must take (input_ids, scores), as a LogitsProcessor does, not {processor!r:.80}"
            )
        self._processor, self.phase = processor, phase
        self.name = name or switch or getattr(processor, "__name__", type(processor).__name__)
        self.params = {} if switch is None else {switch: False}

    def apply(self, logits: Tensor, rows: StageRows) -> None:
        if is_capturing(logits.device):
            raise RuntimeError(f"{self.name} reads each row's length from the device, so its step cannot be captured")
        drafted = (rows.drafts >= 0).sum(1)
        facts = torch.stack((rows.on.long(), rows.slots, rows.positions - drafted, drafted), dim=1).tolist()
        for row, (on, slot, length, num_drafts) in enumerate(facts):
            if not on:
                continue
            tokens = torch.cat((rows.history[slot, :length].long(), rows.drafts[row, :num_drafts]))
            input_ids = tokens[tokens >= 0][None]
            if self.phase == "edit":
                logits[row] = self._processor(input_ids, logits[row, None])[0]
            else:
                temperature = rows.temperature[row]
                shift = overflow_shift(logits[row].max(), temperature, logits.dtype)
                tempered = (logits[row] - shift) / temperature
                result = self._processor(input_ids, tempered[None].clone())[0]
                # Dividing and multiplying back would round the logits that it left alone.
                logits[row] = torch.where(result == tempered, logits[row], result * temperature + shift)
