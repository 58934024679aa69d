"""The call of an op at one level of each of its dimensions."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from portable_sampling import SlotState
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.state import STATE_FIELDS
from portable_sampling.ops.tensors import Layout
from portable_sampling.stages.table import STAGES_BY_NAME

from ..inputs.batches import Batch
from .context import CaseContext
from .copies import Copies
from .dimensions import OFF, ON, RANGES, USUAL, Point, layouts_of, members_of, options_of, stage_tables
from .outcomes import Fallback
from .placement import DENSE, Placement
from .standard import arguments_of


def values_at(op: str, point: Point, batch: Batch) -> Arguments:
    """The arguments, with the state's tables in place of the state."""
    values, kinds = _with_every_option(op, batch, point), layouts_of(op)
    for dimension, members in members_of(op).items():
        level = point.get(dimension, USUAL)
        for name in members:
            if kinds[name] is bool or level in RANGES.get(name, ()):
                values[name] = _at_level(batch, name, level, kinds[name], values.get(name))
    absent = {name for option in options_of(op) if point[option[0]] == OFF for name in option}
    return {name: value for name, value in values.items() if name not in absent}


def _with_every_option(op: str, batch: Batch, point: Point) -> Arguments:
    values: Arguments = arguments_of(op, batch) | ({"marks": batch.marks} if "marks" in OPS[op].kinds else {})
    if (state := values.pop("state", None)) is None:
        return values
    values |= state.tensors() | {"cut_temperature": (batch.temperature > 0).float(), "top_p_over": batch.top_p_over}
    for stage, tables in stage_tables().items():
        if (own := STAGES_BY_NAME[stage].op) is not None and point[next(iter(tables))] != OFF:
            values |= {name: value for name, value in arguments_of(own.name, batch).items() if name in tables}
    return values


def _at_level(batch: Batch, name: str, level: str, kind: object, usual: Tensor | None) -> object:
    if kind is bool:
        return level == ON
    values = RANGES[name][level]
    if callable(values):
        values = values(batch)
    elif isinstance(values, tuple):
        assert usual is not None
        values = batch.random(f"{name} {level}").deal(values, usual.numel()).view(usual.shape)
    if isinstance(kind, Layout):
        return values.to(kind.dtypes[0] if usual is None else usual.dtype)
    return values


def without(op: str, values: Arguments, lacking: Collection[str]) -> Arguments:
    """The values without the options that have a name in `lacking`. A mask without its rows gets one for each row."""
    absent = {name for option in options_of(op) if {*option} & {*lacking} for name in option} | {*lacking}
    values = {name: value for name, value in values.items() if name not in absent}
    if "mask" in values and not values.keys() & {"rows", "mask_rows"}:
        values["mask"] = values["mask"][torch.arange(len(values["logits"])) % len(values["mask"])]
    return values


def call_from(op: str, values: Arguments, lacking: Collection[str] = ()) -> Arguments:
    """The arguments as the op takes them, without the options that have a name in `lacking`."""
    values = without(op, values, lacking)
    if "state" in OPS[op].kinds:
        used = {stage: tables for stage, tables in stage_tables().items() if tables.keys() <= values.keys()}
        stages = {stage: {name: values[name] for name in tables} for stage, tables in used.items()}
        values["state"] = SlotState(**{name: values[name] for name in STATE_FIELDS if name in values}, stages=stages)
    return {name: value for name, value in values.items() if name in OPS[op].kinds}


def check_what_it_takes(
    context: CaseContext, make: Callable[[Collection[str]], Arguments], placement: Placement | Copies = DENSE
) -> None:
    """`make` gives the call without some arguments. An implementation that lacks one still meets the others."""
    try:
        context.check(context.op, placement, **make(()))
    except Fallback as fallback:
        context.check(context.op, placement, **context.nearest(make(context.lacking)))
        raise Fallback(f"{fallback}; it passed on the nearest call that it takes") from None
