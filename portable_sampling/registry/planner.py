"""The planner binds each call of a plan to a backend. Every route from a user to a kernel passes through it."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic

import torch

from ..ops import FUSED_OPS, OPS, Op
from ..ops.catalog import Arguments
from ..ops.examples import dtype_of
from ..stages.base import Stages
from .backend import Preparable
from .implementation import Implementation
from .limits import Ranges
from .plan import BoundCall, Data, Plan
from .selection import Selection

#: An op as a plan calls it. It takes one dict, which holds the op's arguments by name.
OpFunction = Callable[[Arguments], Any]

#: How many plans each op and each `Sampler` keeps. Every combination of sizes has a plan of about 10 KB.
MAX_PLANS = 8192

_EVERY_OP = OPS | FUSED_OPS


class Planner:
    """There is one for each `select`. Its ops, its samplers and their warm-up all make their plans through it."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        #: By op name: the custom op that `torch.compile` calls if it cannot trace the op's implementations.
        self.custom_ops: dict[str, Callable[..., Any]] = {}
        self.caches: weakref.WeakValueDictionary[int, PlanCache] = weakref.WeakValueDictionary()
        selection.on_change = self._forget_plans

    def __deepcopy__(self, memo: object) -> "Planner":
        return self

    def _forget_plans(self) -> None:
        for cache in list(self.caches.values()):
            cache.clear()


class PlanCache(dict[Hashable, Any]):
    """Plans by call signature. It is emptied whenever verification takes an op away from a backend."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._lock = planner, threading.Lock()
        planner.caches[id(self)] = self

    def add(self, signature: Hashable, plan: Any) -> None:
        """When the cache is full, the oldest plan makes room."""
        with self._lock:
            if len(self) >= MAX_PLANS:
                self.pop(next(iter(self), None), None)
            self[signature] = plan

    def __deepcopy__(self, memo: object) -> "PlanCache":
        return PlanCache(self._planner)  # A plan may hold a sampler's tables, and a copied sampler has its own.


class PlanBuilder(Generic[Data]):
    """Makes one plan, call by call. Nothing runs meanwhile, and the finished plan keeps none of the example.

    Args:
        example: a record with the signature that the plan is for. Whoever adds a call keeps it up to date, with
            uninitialized tensors in place of the call's results.
        ranges: what the host knows about the values in the slot tables.
        prepares: False if the plan will run only once, so that preparing its calls would gain nothing.
        is_outline: True if the plan will only be looked at. Then nothing is verified or compiled for it.
    """

    def __init__(
        self, planner: Planner, example: Data, ranges: Ranges, prepares: bool = True, is_outline: bool = False
    ) -> None:
        self.planner, self.example, self.ranges = planner, example, ranges
        self._prepares, self._is_outline = prepares and not is_outline, is_outline
        self._calls: list[BoundCall] = []

    def nested(self, example: Any) -> "PlanBuilder[Any]":
        """A builder for a plan that one of this plan's calls runs."""
        return PlanBuilder(self.planner, example, self.ranges, self._prepares, self._is_outline)

    def finish(self) -> Plan[Data]:
        return Plan(self._calls)

    def add(
        self,
        name: str,
        run: Callable[[Data], None],
        backend: str = "torch",
        parts: Mapping[str, Plan[Any]] | None = None,
    ) -> None:
        """Add work that is no op, such as a copy."""
        self._calls.append(BoundCall(name, backend, run, parts=parts))

    def add_op(
        self, name: str, call: Callable[[OpFunction, Data], None], result: Any = None, stages: Stages = ()
    ) -> None:
        """Add a call of an op.

        `call(op_function, record)` calls the function once, stores the results in the record, and computes nothing
        itself. It runs in two ways. Now it runs once on the example record, with `stand_in` as the op. `stand_in` sees
        the arguments, chooses a backend and returns the dummy `result`. Later it runs in every step, on the real record
        and with that backend's function.

        For `sample`, `stages` are the stages that the call turns on.
        """
        op = _EVERY_OP[name]

        def stand_in(given: Arguments) -> Any:
            implementation = self.choose(op, given, stages)
            run = functools.partial(call, self.bind(op, implementation, given))
            dtype = dtype_of(given) if "logits" in given else None
            self._calls.append(BoundCall(name, implementation.backend, run, tuple(s.name for s in stages), dtype))
            return result

        call(stand_in, self.example)

    def choose(self, op: Op, given: Arguments, stages: Stages | None = ()) -> Implementation:
        """The implementation that serves a call. It is verified first, if that is still due."""
        self.verify(op, given)
        return self.planner.selection.choose(op, given, self.ranges, stages)

    def verify(self, op: Op, given: Arguments) -> None:
        if not self._is_outline and not torch.compiler.is_compiling():
            self.planner.selection.verify_before(op, given)

    def bind(self, op: Op, implementation: Implementation, given: Arguments) -> OpFunction:
        """The function that runs every call which has the signature of this one."""
        function, missing = implementation.function, implementation.missing_keywords
        if torch.compiler.is_compiling():
            if not implementation.traceable and op.name in self.planner.custom_ops:
                function, missing = self.planner.custom_ops[op.name], ()
        elif self._prepares and isinstance(function, Preparable):
            # Ours are in the repository's `backends` folder: `Kernel.prepare` in cpu/native/kernels.py, and
            # `_Launcher.prepare` in kernels/common/launch.py.
            run = function.prepare(_without(missing, given))
            return (lambda given: run(_without(missing, given))) if missing else run
        return lambda given: function(**_without(missing, given))


def _without(names: tuple[str, ...], given: Arguments) -> Arguments:
    return {name: value for name, value in given.items() if name not in names} if names else given
