"""A user's `Stage` as a stage of the pipeline: its tables, and how it admits a request. `user_run.py` runs it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import values
from ..ops.tensors import Layout
from . import user_values
from .base import BaseStage, Limits, Table
from .user import Stage


class UserStage(BaseStage[Any]):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage, self.name = stage, stage.name or type(stage).__name__
        if not isinstance(self.name, str):
            raise TypeError(f"{type(stage).__name__}.name must be a string, not {self.name!r:.80}")
        values.one_of(f"{self.name}'s phase", stage.phase, ("edit", "cut"))
        self.phase = stage.phase
        self.params = user_values.by_name(f"{self.name}'s params", stage.params)
        self.state = user_values.by_name(f"{self.name}'s state", stage.state)
        if untyped := [key for declared in (stage.params, stage.state) for key in declared if declared[key] is None]:
            raise TypeError(f"{self.name}'s {untyped[0]!r} is None: give it a value of its type, such as 0.0")
        if empty := [key for declared in (self.params, self.state) for key, value in declared.items() if value == ()]:
            raise ValueError(f"{self.name}'s {empty[0]!r} is an empty list: give it the length that it may reach")
        if type(stage).apply is Stage.apply:
            raise TypeError(f"the stage {self.name} does not define apply(logits, rows)")
        self.reads_history, self.reads_drafts, self.keeps_state = True, True, bool(self.state)
        self.own = {
            name: Layout("R" if table.width is None else "R n", table.dtype)
            for name, table in (self._param_tables() | self.state_tables()).items()
        }
        self.own[self.switch] = Layout("R+1", torch.float32)

    def param_table(self, key: str) -> str:
        return f"{self.name}: params {key}"

    def state_table(self, key: str) -> str:
        return f"{self.name}: state {key}"

    def values_of(self, params: Any) -> dict[str, Any]:
        """A request's values of `Stage.params`, with the neutral value for each that it does not give."""
        extra = params.extra or {}
        return {
            key: user_values.like(f"extra[{key!r}]", extra[key], neutral) if key in extra else neutral
            for key, neutral in self.params.items()
        }

    def can_run(self, limits: Limits) -> bool:
        return True

    def is_used(self, params: Any) -> bool:
        return bool(self.stage.is_on(self.values_of(params)))

    def check(self, params: Any, limits: Limits) -> None:
        self.stage.check(self.values_of(params))

    def tables(self, limits: Limits) -> dict[str, Table]:
        return self._param_tables()

    def _param_tables(self) -> dict[str, Table]:
        return {self.param_table(key): user_values.table_for(neutral) for key, neutral in self.params.items()}

    def entries(self, params: Any, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        return {self.param_table(key): value for key, value in self.values_of(params).items()}

    def state_tables(self) -> dict[str, Table]:
        """The tables of `Stage.state`. Steps change them, so they move with a request."""
        return {self.state_table(key): user_values.table_for(first) for key, first in self.state.items()}

    def first_state(self, params: Any, prompt: Sequence[int]) -> dict[str, Any]:
        """A new request's entry in each of the `state_tables`."""
        state = dict(self.state)
        if self.is_used(params):
            where = f"{self.name}'s start"
            for key, value in user_values.by_name(where, self.stage.start(self.values_of(params), prompt)).items():
                if key not in state:
                    raise ValueError(f"{where} gave {key!r}, which is not in its state")
                state[key] = user_values.like(f"{where}[{key!r}]", value, state[key])
        return {self.state_table(key): value for key, value in state.items()}
