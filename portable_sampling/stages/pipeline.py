"""`sample`, the op that runs every stage and then the draw, and how to take stages out of one of its calls."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops import OPS
from ..ops import tensors as t
from ..ops.bans import mask_rule
from ..ops.catalog import Arguments, op
from ..ops.draw import gumbel_sample
from ..ops.nested import tensor_tree
from ..ops.state import HISTORY_FIELDS, SlotState
from .base import Stages
from .call import ARGUMENTS, DRAFT_ARGUMENTS, SampleCall, state_of
from .table import NOT_STANDARD, STAGES, STAGES_BY_NAME
from .top_p_over import TopPOver

#: Functions by op name.
Functions = Mapping[str, Callable[..., Any]]


def ops_of(stages: Stages) -> tuple[str, ...]:
    """The names of the ops that these stages and the draw call."""
    return *(stage.op.name for stage in stages if stage.op is not None), "gumbel_sample"


PIPELINE = ops_of(STAGES)


@tensor_tree
@dataclasses.dataclass(eq=False)
class SampleResult:
    """What `sample` returns."""

    #: int64 [N]. It is -1 for a padding row, and for a row in which every token is banned.
    tokens: Tensor


def turned_on(stages: Stages, call: SampleCall) -> Stages:
    return tuple(stage for stage in stages if stage.is_on(call))


def with_only(stages: Stages, call: SampleCall) -> SampleCall:
    """The call with every other stage turned off, and without the arguments that only those others read."""
    shared = ["temperature", "seeds", *(HISTORY_FIELDS if any(stage.reads_history for stage in stages) else ())]
    kept = ["logits", "slots", "positions", "marks"]
    kept += DRAFT_ARGUMENTS if any(stage.reads_drafts for stage in stages) else ()
    by_stage = {}
    for stage in stages:
        kept += [name for name in stage.own if name in ARGUMENTS]
        by_stage[stage.name] = {name: call.argument(stage.name, name) for name in stage.own if name not in kept}
    state = state_of({name: getattr(call.state, name) for name in shared}, by_stage)
    return SampleCall(state=state, **{name: getattr(call, name) for name in kept})


def float32_copy(logits: Tensor) -> Tensor:
    return logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def apply_stages(ops: Functions, stages: Stages, call: SampleCall) -> None:
    """Run built-in stages as single ops, which change the call's float32 logits in place."""
    for stage in stages:
        if isinstance(stage, TopPOver):
            ops["apply_top_k_top_p"](**stage.early_top_p(call))
            call = stage.after_early_top_p(call)
        elif stage.op is not None:
            ops[stage.op.name](**stage.arguments(call))


def processed(ops: Functions, call: SampleCall) -> Tensor:
    """A float32 copy of the logits after all of the call's stages. It is not divided by the temperature."""
    logits = float32_copy(call.logits)
    apply_stages(ops, turned_on(STAGES, call), call.but(logits=logits))
    return logits


def sample_rule(given: Arguments) -> None:
    mask_rule("mask_rows")(given)
    for name in given["state"].stages or ():
        if name not in (known := [stage.name for stage in NOT_STANDARD]):
            problem = f"state.stages names {name!r}, but takes only {', '.join(known)}"
            raise ValueError(f"{problem}. A Sampler runs your own stages")
        STAGES_BY_NAME[name].check_tables(SampleCall.of(given))


@op(together=(("drafts", "row_starts"),), rule=sample_rule)
def sample(
    logits: t.Logits,
    slots: t.RowIndex,
    positions: t.RowIndex,
    state: SlotState,
    mask: t.Mask | None = None,
    mask_rows: t.MaskRows | None = None,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
    forced: t.RowIndex | None = None,
    marks: t.Marks | None = None,
) -> SampleResult:
    """Apply every stage and draw a token, in one op. The logits are not changed. `result.tokens` is int64 [N].

    The result is what you get by copying the logits to float32, running the op of each [stage](#the-stages) that the
    call turns on, and then calling `gumbel_sample`. With `drafts`, each row is drawn as if the drafts before it had
    been accepted, and `accept_drafts` turns the result into each request's new tokens. With `parents` the drafts form
    a [tree](#trees-of-drafts), and `accept_tree` does that. `marks` goes to `gumbel_sample`.
    """
    call = SampleCall(logits, slots, positions, state, mask, mask_rows, drafts, row_starts, parents, forced, marks)
    logits = processed({name: OPS[name].reference for name in PIPELINE}, call)
    return SampleResult(gumbel_sample(logits, slots, state.temperature, state.seeds, positions, marks=marks))
