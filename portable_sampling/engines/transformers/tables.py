"""The `SlotState` of a `generate` call, in which every row has the same settings and a slot of its own."""

from typing import Any

import torch
from torch import Tensor

from ...decode.params import SamplingParams
from ...ops.state import SlotState
from ...stages.base import BaseStage
from ...stages.call import state_of
from ...stages.table import STAGES
from ..stage_limits import limits_for

_FIRST_CAPACITY = 1024


class Tables:
    """Builds the state at the first step. A rule that reads the history gets it from each step's `input_ids`.

    Args:
        is_padding: bool [rows, width of the prompts]: the entries of `input_ids` that no rule may see.
    """

    def __init__(self, params: SamplingParams, seeds: list[int], is_padding: Tensor) -> None:
        self._params, self._seeds, self._is_padding = params, seeds, is_padding
        self._stages = [stage for stage in STAGES if stage.is_used(params)]
        self._state: SlotState | None = None

    def state(self, input_ids: Tensor, scores: Tensor) -> SlotState:
        state, length = self._state, input_ids.shape[1]
        if state is None or (state.history is not None and state.history.shape[1] < length):
            # A history with room to spare keeps its shape, so that the steps share one plan.
            state = self._state = self._new_state(scores, max(2 * length, _FIRST_CAPACITY))
        if state.history is not None and state.lengths is not None:
            state.history[:, :length] = input_ids
            state.history[:, : self._is_padding.shape[1]].masked_fill_(self._is_padding.to(scores.device), -1)
            state.lengths.fill_(length)
        return state

    def _new_state(self, scores: Tensor, capacity: int) -> SlotState:
        limits, rows = limits_for(scores.shape[1]), len(self._seeds)

        def table(entry: Any, dtype: torch.dtype) -> Tensor:
            one = torch.tensor(entry, dtype=dtype, device=scores.device)
            return one.expand(rows, *one.shape).clone(memory_format=torch.contiguous_format)

        def tables_of(stage: BaseStage[Any]) -> dict[str, Any]:
            stage.check(self._params, limits)
            entries = stage.entries(self._params, 0, limits)
            tables = {name: table(entries[name], dtype) for name, (dtype, _) in stage.tables(limits).items()}
            return {**tables, **stage.sizes(self._params, capacity)}

        shared = {
            "temperature": table(self._params.temperature, torch.float32),
            "seeds": torch.tensor(self._seeds, dtype=torch.int64, device=scores.device),
        }
        if any(stage.reads_history for stage in self._stages):
            shared["history"] = scores.new_zeros((rows, capacity), dtype=torch.int32)
            shared["prompt_lengths"] = table(self._is_padding.shape[1], torch.int32)
            shared["lengths"] = table(0, torch.int32)
        return state_of(shared, {stage.name: tables_of(stage) for stage in self._stages})
