"""One backend's function for one op, and the predicate that says which calls it takes."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops import Op
from ..ops.catalog import Arguments
from ..ops.nested import to_device
from ..ops.state import SlotState
from ..stages.base import Stages
from ..stages.call import SampleCall
from ..stages.pipeline import turned_on, with_only
from ..stages.table import RULES, SOFT_CAP, STAGES, STAGES_BY_NAME
from .backend import Preparable
from .discovery import Candidate
from .limits import Limited, Limits, Ranges, limits_of


class Refused(Exception):
    """A backend's function cannot serve as its op."""


@dataclasses.dataclass(frozen=True)
class Implementation:
    backend: str
    function: Callable[..., Any]
    #: The op's optional arguments that the function does not have.
    missing_keywords: tuple[str, ...] = ()
    #: The arguments of its `accepts`, if it has one.
    limits: Limits | None = None
    #: For an op that takes a `SlotState`: the stages that the function applies.
    fuses: tuple[str, ...] = tuple(STAGES_BY_NAME)
    traceable: bool = False
    note: str = ""
    #: True for the `sample` of a backend that has only single ops. Plans call those ops, and never `function`.
    is_composed: bool = False

    @classmethod
    def of(cls, op: Op, candidate: Candidate) -> "Implementation":
        """Read what a backend says about its function for this op. Raises `Refused` if that contradicts the op."""
        function = candidate.functions[op.name]
        if len(stated := limits_of(function)) > 1:
            raise Refused("refused for its limits: give them all in one call of accepts")
        if stated and (problem := stated[0].problem(op)):
            raise Refused(f"refused for its limits: {problem}")
        if isinstance(function, Limited):
            function = function.function
        fuses = function.fuses if isinstance(function, Preparable) and function.fuses is not None else candidate.fuses
        takes_any_stage = op.takes_any_stage or "state" not in op.kinds
        return cls(
            backend=candidate.name,
            function=function,
            missing_keywords=_missing_keywords(op, function),
            limits=stated[0] if stated else None,
            fuses=tuple(name for name in STAGES_BY_NAME if name in fuses or takes_any_stage),
            traceable=candidate.traceable,
            note=candidate.notes.get(op.name, ""),
        )

    @property
    def bounds(self) -> Ranges:
        return self.limits.bounds if self.limits else {}

    @property
    def lacks(self) -> list[str]:
        """Describe what a call can have that sends it to the next backend."""
        keywords = set(self.missing_keywords) - self._unfused_arguments()
        return sorted(keywords) + (self.limits.declined if self.limits else [])

    def _unfused_arguments(self) -> set[str]:
        """The arguments of the stages that the function does not fuse. Single ops get those in its place."""
        return {name for stage in self.unfused(STAGES) for name in stage.own}

    def unfused(self, stages: Stages) -> Stages:
        return tuple(stage for stage in stages if stage.name not in self.fuses)

    def split(self, stages: Stages) -> tuple[Stages, Stages]:
        """Split a call's stages into those that must run as single ops first, and those that the function applies.

        The order of stages is fixed, so the first part reaches up to the last stage that the function does not fuse.
        """
        end = 0
        for place, stage in enumerate(stages, start=1):
            if stage.name not in self.fuses:
                end = place
        return stages[:end], stages[end:]

    def takes(self, op: Op, given: Arguments, ranges: Ranges, stages: Stages | None = None) -> bool:
        """Whether the function serves this call, by its backend's `fuses`, its own signature and its `accepts`.

        `ranges` is what the host knows about the values in the call's tables. `stages` are the stages that the call
        turns on, if the caller knows them already.
        """
        if "state" in given:
            first, rest = self.split(turned_on(STAGES, SampleCall.of(given)) if stages is None else stages)
            if first and op.name != "sample":
                return False
            if first:  # The function would get a float32 copy, and only the rest of the stages.
                as_if_copied = given["logits"].new_empty((), dtype=torch.float32).expand(given["logits"].shape)
                given = with_only(rest, SampleCall.of(given).but(logits=as_if_copied)).by_name()
        for name in self.missing_keywords:
            if name in given and (isinstance(given[name], Tensor) or given[name] != op.defaults[name]):
                return False
        return self.limits is None or self.limits.takes(op, given, ranges)

    def example(self, op: Op, given: Arguments, rules: Stages = RULES) -> Arguments | None:
        """Reduce an op's example to a valid call that the function takes. Returns None if there is no such call.

        An example that uses every feature also gets those of the built-in `rules` that the function fuses.
        """
        lacking = set(self.missing_keywords)
        if "state" in given:
            given = given | {"state": self._example_state(SampleCall.of(given), rules)}
            lacking |= self._unfused_arguments()
        lacking |= {name for group in op.together if lacking.intersection(group) for name in group}
        if lacking & {"mask", "mask_rows", "rows"} and "mask" in given:
            lacking |= {"mask_rows", "rows"}
            given = given | {"mask": given["mask"][:1].repeat(len(given["logits"]), 1)}
        given = {name: value for name, value in given.items() if name not in lacking}
        if self.limits is None:
            return given
        given = self.limits.nearest(op, given)
        return given if self.limits.takes(op, given, self.bounds) else None

    def _example_state(self, call: SampleCall, rules: Stages) -> SlotState:
        """The example's state with only the stages that the function fuses."""
        tables = dict(call.state.stages or {})
        if call.state.history is not None and tables.keys() <= {SOFT_CAP.name}:  # One with every feature gets rules.
            with torch.device("cpu"):
                tables |= {rule.name: rule.example(call.logits.shape[1]) for rule in rules if rule.name in self.fuses}
            call = call.but(state=dataclasses.replace(call.state, stages=to_device(tables, call.logits.device)))
        return with_only(tuple(stage for stage in turned_on(STAGES, call) if stage.name in self.fuses), call).state


def _missing_keywords(op: Op, function: Callable[..., Any]) -> tuple[str, ...]:
    """The op's optional arguments that `function` lacks. Raises `Refused` if it cannot be called as the op is."""

    def refused(reason: str) -> Refused:
        return Refused(f"refused for its signature: {reason}")

    if not callable(function):
        raise refused(f"{function!r} is not callable")
    try:
        theirs = inspect.signature(function).parameters
    except (TypeError, ValueError) as error:
        raise refused("its signature cannot be read: wrap it in a Python function") from error
    # `**kwargs` does not count, because it would swallow and ignore the keywords of later releases.
    named = {name: p for name, p in theirs.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    for name, parameter in named.items():
        if name not in op.kinds:
            if parameter.default is parameter.empty:
                raise refused(f"it requires {name!r}, which {op.name} does not have")
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            raise refused(f"it takes {name!r} by position only")
        elif name in op.defaults and not _same(parameter.default, op.defaults[name]):
            raise refused(f"its {name!r} must default to {op.defaults[name]!r}")
    if required := [name for name in op.kinds if name not in named and name not in op.defaults]:
        raise refused(f"it does not name {', '.join(map(repr, required))}")
    return tuple(name for name in op.defaults if name not in named)


def _same(theirs: object, ours: object) -> bool:
    return type(theirs) is type(ours) and theirs == ours
