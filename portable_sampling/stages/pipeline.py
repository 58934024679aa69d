"""`sample`: the stages and the draw. What a backend does not fuse runs as single ops, before its own draw."""

import dataclasses
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from ..ops import OPS
from ..ops import tensors as t
from ..ops.bans import mask_rule
from ..ops.catalog import Arguments, op
from ..ops.nested import tensor_tree
from ..ops.state import HISTORY_FIELDS, SlotState
from .base import Implementations, Stages
from .call import DRAFT_ARGUMENTS, SampleCall
from .table import STAGES, STAGES_BY_NAME


def ops_of(stages: Stages) -> tuple[str, ...]:
    """The ops that these stages and the draw call."""
    return *(stage.op.name for stage in stages if stage.op is not None), "gumbel_sample"


PIPELINE = ops_of(STAGES)


@tensor_tree
@dataclasses.dataclass(frozen=True, eq=False)
class SampleResult:
    """What `sample` returns. `tokens` is int64 [N], with -1 for padding rows and rows with nothing left."""

    tokens: Tensor


def call_of(given: Arguments) -> SampleCall:
    """The part of an op's arguments that `sample` has too."""
    return SampleCall(**{name: given[name] for name in SampleCall._fields if name in given})


def turned_on(stages: Stages, call: SampleCall) -> Stages:
    return tuple(stage for stage in stages if stage.is_on(call))


def before_fusion(stages: Stages, call: SampleCall, fuses: Collection[str]) -> Stages:
    """The call's stages up to the last one that is not fused. The order is fixed, so those before it cannot be."""
    used, end = turned_on(stages, call), 0
    for place, stage in enumerate(used, start=1):
        if stage.name not in fuses:
            end = place
    return used[:end]


def float32_copy(logits: Tensor) -> Tensor:
    return logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def applied(ops: Implementations, stages: Stages, call: SampleCall) -> Tensor:
    """A float32 copy of the logits after these stages."""
    logits = float32_copy(call.logits)
    for stage in stages:
        stage.apply(ops, logits, call)
    return logits


def remaining(call: SampleCall, done: Stages, logits: Tensor) -> SampleCall:
    """What is left of a call once these stages have made these logits."""
    dropped = [name for stage in done for name in stage.fields if name in SampleCall._fields]
    later = [stage.op for stage in turned_on(STAGES, call) if stage not in done and stage.op is not None]
    if not any("drafts" in each.kinds for each in later):
        dropped += DRAFT_ARGUMENTS
    state = _remaining_state(call.state, done, () if any("history" in each.kinds for each in later) else HISTORY_FIELDS)
    given = {name: None if name in dropped else getattr(call, name) for name in SampleCall._fields}
    return call_of(given | {"logits": logits, "state": state})


# Building a state takes longer than a small draw.
_remaining_states: weakref.WeakKeyDictionary[SlotState, dict[Hashable, SlotState]] = weakref.WeakKeyDictionary()


def _remaining_state(state: SlotState, done: Stages, unread: tuple[str, ...]) -> SlotState:
    if torch.compiler.is_compiling():
        return without(state, done, unread)
    known, names = _remaining_states.setdefault(state, {}), (tuple(stage.name for stage in done), unread)
    if names not in known:
        known[names] = without(state, done, unread)
    return known[names]


def without(state: SlotState, stages: Stages, unread: tuple[str, ...] = ()) -> SlotState:
    """The state with these stages turned off, and without the `unread` fields."""
    names, fields = [stage.name for stage in stages], [*unread, *(name for stage in stages for name in stage.fields)]
    kept = {name: table for name, table in state.tensors().items() if name not in fields}
    others = {name: tables for name, tables in (state.stages or {}).items() if name not in names}
    return SlotState(**kept, stages=others)


def processed(ops: Implementations, *args: Any, **kwargs: Any) -> Tensor:
    """For the arguments of `sample`: a float32 copy of the logits after every stage, not divided by the temperature."""
    call = SampleCall(*args, **kwargs)
    return applied(ops, turned_on(STAGES, call), call)


def composed(ops: Implementations) -> Callable[..., SampleResult]:
    """`sample` for a backend that has only the single ops."""

    def composed_sample(
        logits: Tensor, slots: Tensor, positions: Tensor, state: SlotState, **rest: Any
    ) -> SampleResult:
        x = processed(ops, logits, slots, positions, state, **rest)
        return SampleResult(ops["gumbel_sample"](x, slots, state.temperature, state.seeds, positions))

    return composed_sample


def sample_rule(given: Arguments) -> None:
    mask_rule("mask_rows")(given)
    for name in given["state"].stages or ():
        if name not in STAGES_BY_NAME or not STAGES_BY_NAME[name].is_opt_in:
            known = ", ".join(stage.name for stage in STAGES if stage.is_opt_in)
            raise ValueError(f"state.stages names {name!r}, but takes only {known}. A Sampler runs your own stages")
        STAGES_BY_NAME[name].check_tables(call_of(given))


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
    forced: t.RowIndex | None = None,
    parents: t.Parents | None = None,
) -> SampleResult:
    """The whole pipeline in one op, leaving the logits untouched. `result.tokens` is int64 [N].

    It equals the ops of the [stages](#the-stages) that the call turns on, in their order on a float32 copy, and then
    `gumbel_sample`. With `drafts`, each row is drawn as if the drafts before it had been accepted; `accept_drafts`
    turns the result into runs. With `parents` they are a [tree](#trees-of-drafts), for `accept_tree`.
    """
    from_references = composed({name: OPS[name].reference for name in PIPELINE})
    call = SampleCall(logits, slots, positions, state, mask, mask_rows, drafts, row_starts, forced, parents)
    return from_references(**call._asdict())
