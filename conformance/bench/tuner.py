"""Searching a backend's launch shapes, one number at a time."""

import gc
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from portable_sampling import Backend, Ops, select
from portable_sampling.registry import tuning as tables
from portable_sampling.registry.tuning import Shape, Tuning

from ..reports.files import PathLike, write_text
from .clocks import Clock
from .measuring import Effort, describe, measure
from .results import Case
from .workload import Workload

_EFFORT = Effort(10, 50, 0.05)
_LEAST_GAIN = 0.02  # A smaller one may be noise, and the present shape stays.


@dataclass(frozen=True)
class Attempt:
    shape: Shape
    #: The geometric mean over the cases. None on a simulator, and for a shape with a problem.
    microseconds: float | None = None
    problem: str | None = None


class _Reshaped(Backend):
    def __init__(self, backend: Backend, tuning: Tuning, shape: Shape) -> None:
        self.name, self.priority, self.fuses = backend.name, backend.priority, backend.fuses
        self._backend, self._tuning, self._shape = backend, tuning, shape

    def implementations(self, device: torch.device) -> Mapping[str, Callable[..., Any]]:
        return self._tuning.implementations(self._shape)

    def evidence(self, device: torch.device) -> Any:
        return self._backend.evidence(device)


@dataclass
class Tuner:
    backend: Backend
    tuning: Tuning
    device: torch.device
    workload_of: Callable[[Case], Workload]
    #: None checks each shape and times none.
    clock: Clock | None
    #: The cases that are timed, and those that a shape must also pass before it is taken.
    timed: Sequence[Case]
    checked: Sequence[Case]

    def __post_init__(self) -> None:
        self._tokens: dict[Case, Tensor] = {}

    def search(self, progress: Callable[[Attempt], None]) -> Attempt:
        """The best shape. It has a problem only if the one in use does."""
        best = self._attempt(self.tuning.shape(), None)
        progress(best)
        for name, values in self.tuning.choices.items() if best.problem is None else ():
            for value in [value for value in values if value != best.shape[name]]:
                to_beat = (best.microseconds or 0) * (1 - _LEAST_GAIN)
                attempt = self._attempt({**best.shape, name: value}, to_beat)
                progress(attempt)
                if attempt.microseconds is not None and attempt.microseconds < to_beat:
                    best = attempt
        return best

    def _attempt(self, shape: Shape, to_beat: float | None) -> Attempt:
        try:
            ops = select(self.device, backend=_Reshaped(self.backend, self.tuning, shape), verify=False)
            times = [self._run(ops, case, self.clock) for case in self.timed]
            score = statistics.geometric_mean(filter(None, times)) if self.clock else None
            # The shape in use runs the other cases too, because its tokens are what later shapes must give.
            if score is not None and (to_beat is None or score < to_beat):
                for case in self.checked:
                    self._run(ops, case, None)
        except Exception as error:  # A shape that the chip cannot hold fails to compile, in a vendor's own way.
            return Attempt(shape, problem=str(error) if type(error) is ValueError else describe(error))
        return Attempt(shape, score)

    def _run(self, ops: Ops, case: Case, clock: Clock | None) -> float | None:
        gc.collect()
        workload = self.workload_of(case)
        timing = measure(ops, workload, (), clock, _EFFORT).ours
        if timing.outcome != "passed":
            raise ValueError(f"{case} {timing.outcome}: {timing.message}")
        if case.op == "sample":  # The reference saw a few requests; this sees them all.
            workload.advance(1)
            tokens = ops.sample(**workload.arguments("sample")).tokens.cpu()
            if not torch.equal(tokens, self._tokens.setdefault(case, tokens)):
                raise ValueError(f"{case} gave other tokens than the shape in use")
        return timing.mean


def write_entry(path: PathLike, tuning: Tuning, shape: Shape, tuned_on: str) -> None:
    """The table's other entries stay."""
    backends = tables.read_table(path) if Path(path).is_file() else {}
    backends.setdefault(tuning.backend, {})[tuning.architecture] = {"shape": dict(shape), "tuned_on": tuned_on}
    table = {"format": tables.FORMAT, "version": tables.VERSION, "backends": backends}
    write_text(path, json.dumps(table, indent=1) + "\n")
