"""A `Sampler` for cases, which lets a failure's message show the step that went wrong."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from portable_sampling import Sampler, StepOutput

from .context import CaseContext
from .inputs_of_a_row import described


class WatchedSampler(Sampler):
    def __init__(self, context: CaseContext, *sizes: int, **options: Any) -> None:
        super().__init__(context.ops, *sizes, **options)
        self._context, self._lines = context, [f"the Sampler: sizes {list(sizes)}, options {options}"]

    def add(self, prompt_ids: Sequence[int], params: Any = None) -> int:
        slot = super().add(prompt_ids, params)
        own = {f.name: value for f in dataclasses.fields(params) if (value := getattr(params, f.name)) != f.default}
        self._lines.append(f"added to slot {slot}: prompt {list(prompt_ids)}, settings {own}")
        return slot

    def step(self, logits: Any, slots: Any, **others: Tensor) -> StepOutput:  # type: ignore[override]
        tensors = (f"{name} {described(name, each.cpu())}" for name, each in {"logits": logits, **others}.items())
        self._lines.append(f"a step: slots {slots}, {', '.join(tensors)}")
        self._context.list_inputs = lambda _: self._lines
        return super().step(logits, slots, **others)  # type: ignore[arg-type]
