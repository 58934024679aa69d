"""The function behind each attribute of `Ops`. It checks and plans a new call signature, and repeats a known one."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..ops import FUSED_OPS, OPS, Op
from ..ops.catalog import Arguments
from ..stages.call import SampleCall
from ..stages.pipeline import SampleResult, turned_on
from ..stages.sample_and_score import SINGLE_OPS, from_parts
from ..stages.table import STAGES
from .custom_ops import as_custom_op
from .gradients import guard_gradient, marking_the_write
from .limits import declared_ranges
from .plan import signature_of
from .planner import OpFunction, PlanBuilder, PlanCache, Planner
from .sample_plan import Draw, plan_sample


def dispatcher(planner: Planner, op: Op) -> Callable[..., Any]:
    """Make the function that users call for this op."""
    plans, names, is_compiling = PlanCache(planner), tuple(op.kinds), torch.compiler.is_compiling

    def run_uncompiled(args: tuple[Any, ...], kwargs: Arguments) -> Any:
        signature = signature_of((*args, *kwargs.values()) if kwargs else args)
        key = (signature, *kwargs, *declared_ranges().items())
        if (run := plans.get(key)) is not None:
            return run(dict(zip(names, args), **kwargs) if args else kwargs)  # noqa: B905 - `strict` would take longer.
        given = op.bind(args, kwargs)
        if _check(planner, op, given):
            return run_uncompiled((), given)  # The converted arguments have a signature of their own.
        run = _plan(planner, op, given, prepares=signature is not None)
        if signature is not None:
            plans.add(key, run)
        return run(given)

    @functools.wraps(op.reference)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            return run_uncompiled(args, kwargs)
        _check(planner, op, given := op.bind(args, kwargs))
        return _plan(planner, op, given, prepares=False)(given)

    if not all(each.traceable for each in planner.selection.usable) and (fake := _in_plain_torch(planner, op)):
        planner.custom_ops[op.name] = as_custom_op(op, lambda **given: run_uncompiled((), given), fake)
    return call


def _check(planner: Planner, op: Op, given: Arguments) -> bool:
    """Refuse bad arguments. Returns True if any argument was converted, as a strided tensor is to a contiguous one."""
    before, logits = list(given.values()), given.get("logits")
    op.check(given, planner.selection.device)
    if logits is not None and logits.requires_grad:
        guard_gradient(op, logits)
    return not torch.compiler.is_compiling() and not all(map(operator.is_, before, given.values()))


def _plan(planner: Planner, op: Op, given: Arguments, prepares: bool) -> OpFunction:
    """An op's plan is a single bound call, except that `sample` may need single ops to run first."""
    plan: PlanBuilder[Any] = PlanBuilder(planner, None, declared_ranges(), prepares)
    stages = turned_on(STAGES, SampleCall.of(given)) if "state" in given else ()
    implementation = plan.choose(op, given, stages)
    if not implementation.unfused(stages) and not implementation.is_composed:
        run = plan.bind(op, implementation, given)
        return marking_the_write(run) if "logits" in op.writes and not implementation.traceable else run
    plan.example = Draw(SampleCall.of(given))
    plan_sample(plan, stages)
    steps = plan.finish()
    return lambda given: SampleResult(steps.run(Draw(SampleCall(**given))).tokens)


def _in_plain_torch(planner: Planner, op: Op) -> Callable[..., Any] | None:
    """A function from which `torch.compile` can learn the shapes of the op's results."""
    if op.name in FUSED_OPS:
        parts = {name: _in_plain_torch(planner, OPS[name]) for name in SINGLE_OPS}
        return from_parts({name: part for name, part in parts.items() if part}) if all(parts.values()) else None
    implementation = planner.selection.in_plain_torch(op)
    return None if implementation is None else implementation.function
