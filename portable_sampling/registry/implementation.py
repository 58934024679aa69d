"""One backend's function for one op, and which calls it takes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops import Op
from ..ops.catalog import Arguments
from ..ops.nested import to_device
from ..stages.base import Stages
from ..stages.pipeline import before_fusion, call_of, remaining, without
from ..stages.promises import Ranges
from ..stages.table import STAGES, STAGES_BY_NAME
from .limits import Limits


@dataclasses.dataclass(frozen=True)
class Implementation:
    backend: str
    function: Callable[..., Any]
    missing_keywords: frozenset[str] = frozenset()
    missing_fields: frozenset[str] = frozenset()
    note: str = ""
    limits: Limits | None = None
    #: For an op that takes a `SlotState`: the stages that the function applies.
    fuses: tuple[str, ...] = tuple(STAGES_BY_NAME)
    #: The two sets again, since torch 2.6 cannot compile a loop over a frozenset.
    _keywords: tuple[str, ...] = dataclasses.field(init=False, repr=False, compare=False)
    _fields: tuple[str, ...] = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_keywords", tuple(self.missing_keywords))
        object.__setattr__(self, "_fields", tuple(self.missing_fields))

    @property
    def lacks(self) -> list[str]:
        """What a call can have that sends it down the chain."""
        elsewhere = self._unfused_fields
        fields = sorted(f"state.{field}" for field in self.missing_fields - elsewhere)
        return sorted(self.missing_keywords - elsewhere) + fields + (self.limits.declined if self.limits else [])

    @property
    def _unfused_fields(self) -> set[str]:
        """The arguments and fields that single ops see to, so that the function never gets them."""
        return {name for stage in STAGES if stage.name not in self.fuses for name in stage.fields}

    @property
    def bounds(self) -> Ranges:
        return self.limits.bounds if self.limits else {}

    def unfused(self, given: Arguments) -> Stages:
        """The stages that must run as single ops before the function."""
        return before_fusion(STAGES, call_of(given), self.fuses) if "state" in given else ()

    def takes(self, op: Op, given: Arguments, promised: Ranges | None = None) -> bool:
        """Whether the function can finish the call, after the stages that it does not fuse."""
        if first := self.unfused(given):
            if op.name != "sample":
                return False
            as_if_copied = given["logits"].new_empty((), dtype=torch.float32).expand(given["logits"].shape)
            given = remaining(call_of(given), first, as_if_copied)._asdict()
        for name in self._keywords:
            if name in given and (isinstance(given[name], Tensor) or given[name] != op.defaults[name]):
                return False
        if any(getattr(given["state"], field) is not None for field in self._fields):
            return False
        return self.limits is None or self.limits.takes(op, given, promised)

    def run_supported(self, **given: Any) -> Any:
        """The function, without the keywords that it lacks."""
        return self.function(**{name: value for name, value in given.items() if name not in self.missing_keywords})

    def example(self, op: Op, given: Arguments) -> Arguments | None:
        """The most of an op's example that the function takes, still as a valid call; or None if it takes none."""
        lacking = set(self.missing_keywords)
        if "state" in given:
            given = self._with_fused_stages(given)
            lacking |= self._unfused_fields
        lacking |= {name for group in op.together if lacking.intersection(group) for name in group}
        if lacking & {"mask", "mask_rows", "rows"} and "mask" in given:
            lacking |= {"mask_rows", "rows"}
            given = given | {"mask": given["mask"][:1].repeat(len(given["logits"]), 1)}
        given = {name: value for name, value in given.items() if name not in lacking}
        if self.limits is None:
            return given
        given = self.limits.nearest(op, given)
        return given if self.limits.takes(op, given, self.bounds) else None

    def _with_fused_stages(self, given: Arguments) -> Arguments:
        state, logits = given["state"], given["logits"]
        state = without(state, tuple(stage for stage in STAGES if stage.name not in self.fuses))
        changes: Arguments = dict.fromkeys(self.missing_fields)
        if given["state"].history is not None:  # The example that uses every feature.
            with torch.device("cpu"):
                fused = (stage for stage in STAGES if stage.is_opt_in and stage.name in self.fuses)
                tables = {stage.name: stage.example(logits.shape[1]) for stage in fused}
            changes["stages"] = to_device(tables, logits.device)
        return given | {"state": dataclasses.replace(state, **changes)}
