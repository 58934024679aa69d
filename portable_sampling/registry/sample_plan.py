"""Planning a draw: which stages run as single ops, on which rows, and what is left for the backend's `sample`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import FUSED_OPS, OPS
from ..ops.catalog import Arguments
from ..stages.base import Advance, BaseStage, Stages
from ..stages.call import SampleCall
from ..stages.pipeline import SampleResult, float32_copy, with_only
from ..stages.row_subset import RowSubset
from ..stages.sample_and_score import PARTS
from ..stages.top_p_over import TopPOver
from ..stages.user_run import UserRun
from ..stages.user_stage import UserStage
from .backend import Preparable
from .plan import Plan
from .planner import OpFunction, PlanBuilder
from .warm_up import LONG_K


class Draw:
    """The record that the calls of a draw read and write."""

    #: What `sample` would be given now. Once stages have run as single ops, its logits are a float32 copy.
    call: SampleCall
    #: int64 [N]: the result.
    tokens: Tensor
    #: One for each stage that keeps state. The step calls them once it knows which tokens each request emits.
    advances: tuple[Advance, ...] = ()

    def __init__(self, call: SampleCall) -> None:
        self.call = call


class UnfusedRequests(NamedTuple):
    """What a `Sampler` knows about the requests that use the stages which its backend may not fuse."""

    #: At most this many of the step's requests use any of those stages.
    total: int
    #: For each of those stages: at most how many requests use it.
    counts: Mapping[str, int]
    #: For each of those stages: its `BaseStage.switch` table.
    switches: Mapping[str, Tensor]

    def subset(self, call: SampleCall, stages: Stages) -> int:
        """How many requests a `RowSubset` for these stages needs. It is 0 if the whole batch should run them."""
        if not all(stage.name in self.counts for stage in stages):
            return 0
        count = min(self.total, sum(self.counts[stage.name] for stage in stages))
        return count if RowSubset.is_smaller(call, count) else 0

    def rows_that_use(self, stages: Stages, slots: Tensor) -> Tensor:
        """float32 [N]: 1 in each row whose request uses any of these stages, and 0 in the others."""
        return functools.reduce(torch.maximum, [self.switches[stage.name][slots] for stage in stages])


#: For a call of which the host knows nothing. Every row then counts as using every stage that the call turns on.
UNKNOWN_REQUESTS = UnfusedRequests(0, {}, {})


def plan_sample(
    plan: PlanBuilder[Any], stages: Stages, requests: UnfusedRequests = UNKNOWN_REQUESTS, is_rest: bool = False
) -> None:
    """Add the calls that turn a `Draw`'s call into its tokens.

    `stages` are the stages to apply. With `is_rest`, the call's other stages are turned off before `sample` gets it.
    """

    def arguments(draw: Draw) -> Arguments:
        return (with_only(stages, draw.call) if is_rest else draw.call).by_name()

    def call_sample(sample: OpFunction, draw: Draw) -> None:
        draw.tokens = sample(arguments(draw)).tokens.contiguous()

    implementation = plan.choose(OPS["sample"], arguments(plan.example), stages)
    before, rest = implementation.split(stages)
    if not before and implementation.is_composed:
        plan_gumbel_sample(plan)
    elif not before:  # The usual case: `sample` fuses every stage.
        plan.add_op("sample", call_sample, SampleResult(plan.example.call.positions), stages)
    elif count := requests.subset(plan.example.call, unfused := implementation.unfused(stages)):
        few = plan.nested(Draw(RowSubset.example(plan.example.call, count)))
        plan_stages(few, before, requests)
        plan_sample(few, rest, is_rest=True)
        others = plan.nested(Draw(plan.example.call))
        plan_sample(others, tuple(stage for stage in stages if stage not in unfused), is_rest=True)
        _plan_two_draws(plan, few.finish(), others.finish(), unfused, requests, count)
    else:
        plan_copy(plan)
        plan_stages(plan, before, requests)
        plan_sample(plan, rest, is_rest=True)


def takes_sample_and_score(plan: PlanBuilder[Any], given: Arguments, stages: Stages) -> bool:
    """Whether this call of `sample_and_score` can be made. That op has no fallback, because its parts can be called."""
    op, selection = FUSED_OPS["sample_and_score"], plan.planner.selection
    # Kernels list the best of the processed logits one by one, so a long list is quicker from a copy.
    is_long = given.get("modes") is not None and given["k"] > LONG_K
    if is_long or not selection.serves(op.name):
        return False
    plan.verify(op, given)
    chains = [selection.choices[name].chain for name in (op.name, *PARTS)]
    # A backend that has replaced one of the parts, or lost it in verification, must not be bypassed.
    if not all(
        chain and chain[0].backend == chains[0][0].backend and isinstance(chain[0].function, Preparable)
        for chain in chains
    ):
        return False
    return chains[0][0].takes(op, given, plan.ranges, stages)


def _plan_two_draws(
    plan: PlanBuilder[Any], few: Plan[Draw], others: Plan[Draw], unfused: Stages, requests: UnfusedRequests, count: int
) -> None:
    """Draw the requests that use an unfused stage from a float32 copy of their rows, and the others as usual."""

    def draw_both(draw: Draw) -> None:
        is_used = requests.rows_that_use(unfused, draw.call.slots)
        subset = RowSubset.gather(draw.call, is_used, count)
        of_few = few.run(Draw(subset.call))
        of_others = others.run(Draw(draw.call.but(slots=draw.call.slots.masked_fill(is_used > 0, -1))))
        draw.tokens = subset.merge_tokens(of_others.tokens, of_few.tokens)
        draw.advances += tuple(subset.for_whole_batch(advance) for advance in of_few.advances)

    parts = {f"a float32 copy of {_rows_of(count)}": few, "the other rows": others}
    plan.add("draw in two parts", draw_both, parts=parts)
    plan.example.tokens = plan.example.call.positions


def plan_copy(plan: PlanBuilder[Any]) -> None:
    """Replace the logits with a float32 copy, which single ops can then change in place."""

    def copy(draw: Draw) -> None:
        draw.call = draw.call.but(logits=float32_copy(draw.call.logits))

    plan.add("copy the logits to float32", copy)
    call = plan.example.call
    plan.example.call = call.but(logits=call.logits.new_empty(call.logits.shape, dtype=torch.float32))


def plan_stages(plan: PlanBuilder[Any], stages: Stages, requests: UnfusedRequests) -> None:
    """Run these stages on the float32 copy, one by one. A stage that few requests use gets only their rows."""
    for stage in stages:
        if stage.op is None and not isinstance(stage, UserStage | TopPOver):
            continue  # The ops of other stages read its table.
        if count := requests.subset(plan.example.call, (stage,)):
            _plan_stage_on_subset(plan, stage, requests, count)
        else:
            _plan_stage(plan, stage)
        if isinstance(stage, TopPOver):
            plan.add("turn off the top-p that has run", functools.partial(_after_early_top_p, stage))


def _after_early_top_p(stage: TopPOver, draw: Draw) -> None:
    draw.call = stage.after_early_top_p(draw.call)


def _plan_stage(plan: PlanBuilder[Any], stage: BaseStage[Any]) -> None:
    if stage.op is not None:
        plan.add_op(stage.op.name, lambda op, draw: op(stage.arguments(draw.call)))
        return
    if isinstance(stage, TopPOver):
        plan.add_op("apply_top_k_top_p", lambda op, draw: op(stage.early_top_p(draw.call)))
        return
    assert isinstance(stage, UserStage)

    def apply(draw: Draw) -> None:
        if (advance := UserRun(stage, draw.call).apply()) is not None:
            draw.advances += (advance,)

    plan.add(stage.name, apply, backend="your stage")


def _plan_stage_on_subset(plan: PlanBuilder[Any], stage: BaseStage[Any], requests: UnfusedRequests, count: int) -> None:
    few = plan.nested(Draw(RowSubset.example(plan.example.call, count)))
    _plan_stage(few, stage)
    of_few: Plan[Draw] = few.finish()

    def apply(draw: Draw) -> None:
        subset = RowSubset.gather(draw.call, requests.rows_that_use((stage,), draw.call.slots), count)
        draw.advances += tuple(subset.for_whole_batch(advance) for advance in of_few.run(Draw(subset.call)).advances)
        subset.put_logits(draw.call.logits)

    plan.add("gather rows and put them back", apply, parts={_rows_of(count): of_few})


def plan_gumbel_sample(plan: PlanBuilder[Any]) -> None:
    """Draw from logits that every stage has been applied to."""
    plan.add_op("gumbel_sample", _gumbel_sample, plan.example.call.positions)


def _gumbel_sample(gumbel_sample: OpFunction, draw: Draw) -> None:
    call = draw.call
    draw.tokens = gumbel_sample(
        {
            "logits": call.logits,
            "slots": call.slots,
            "temperature": call.state.temperature,
            "seeds": call.state.seeds,
            "positions": call.positions,
            "marks": call.marks,
        }
    ).contiguous()


def _rows_of(count: int) -> str:
    return "the rows of 1 request" if count == 1 else f"the rows of up to {count} requests"
