"""A user's `Stage` as an entry of the pipeline: its tables, and a request's admission."""

from collections.abc import Mapping, Sequence
from typing import Any

from .. import values
from . import user_values
from .base import BaseStage, Limits, Table
from .user import Stage


class UserEntry(BaseStage[Any]):
    """`user_run.py` runs it."""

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
        #: The name of its table that says which requests use it.
        self.switch = f"{self.name}: on"

    def param_table(self, key: str) -> str:
        return f"{self.name}: params {key}"

    def state_table(self, key: str) -> str:
        return f"{self.name}: state {key}"

    def values_of(self, params: Any) -> dict[str, Any]:
        extra = params.extra or {}
        return {
            key: user_values.like(f"extra[{key!r}]", extra[key], neutral) if key in extra else neutral
            for key, neutral in self.params.items()
        }

    def is_used(self, params: Any) -> bool:
        return bool(self.stage.is_on(self.values_of(params)))

    def check(self, params: Any, limits: Limits) -> None:
        self.stage.check(self.values_of(params))

    def tables(self, limits: Limits) -> dict[str, Table]:
        by_key = {self.param_table(key): user_values.table_for(neutral) for key, neutral in self.params.items()}
        return by_key | {self.switch: user_values.table_for(False)}

    def entries(self, params: Any, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        by_key = {self.param_table(key): value for key, value in self.values_of(params).items()}
        return by_key | {self.switch: self.is_used(params)}

    def state_tables(self) -> dict[str, Table]:
        return {self.state_table(key): user_values.table_for(first) for key, first in self.state.items()}

    def first_state(self, params: Any, prompt: Sequence[int]) -> dict[str, Any]:
        """By table."""
        state = dict(self.state)
        if self.is_used(params):
            where = f"{self.name}'s start"
            for key, value in user_values.by_name(where, self.stage.start(self.values_of(params), prompt)).items():
                if key not in state:
                    raise ValueError(f"{where} gave {key!r}, which is not in its state")
                state[key] = user_values.like(f"{where}[{key!r}]", value, state[key])
        return {self.state_table(key): value for key, value in state.items()}
