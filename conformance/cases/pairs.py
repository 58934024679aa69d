"""For each op, calls that have every pair of levels of its dimensions, up to serving sizes.

`pairs.json` holds the covering arrays, and `make pairs` extends them.
"""

import json
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from portable_sampling import SlotState
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.state import STATE_FIELDS
from portable_sampling.ops.tensors import Layout
from portable_sampling.stages.table import STAGES_BY_NAME

from ..harness.axes import axis_of, size_of, tensors_by_path
from ..harness.case import case
from ..harness.context import CaseContext
from ..harness.copies import Copies
from ..harness.dimensions import OFF, ON, RANGES, USUAL, Point, layouts_of, members_of, options_of, stage_tables, vary
from ..harness.outcomes import Fallback
from ..harness.standard import arguments_of
from ..inputs.batches import Batch, Shape

ARRAYS = Path(__file__).with_suffix(".json")

_MOST_ROWS, _FEWEST_OF_THE_MOST = 4200, 300
_MOST_SLOTS, _FEWEST_OF_THE_MOST_SLOTS = 70_000, 4200
# In elements: what the rows of a call fill, and what its widest slot table spans, unless the fewest need more.
_ROW_BUDGET, _SLOT_BUDGET = 36 * 10**6, 2**28
# Each further mix of options is one more kernel to compile.
_CASES_IF_SLOW = 3

# Slight values lie so near the one that is off, and large ones so far, that a narrow type loses them.
vary("temperature", slight=(1.00005, 0.99995, 5e-5, 0.004), strong=(0.05, 9.1, 100.3))
vary("top_p", slight=(0.99995, 0.995), strong=(1e-4, 0.011))
vary("min_p", slight=(5e-5, 0.005), strong=(0.9, 0.99, 1.0))
vary("top_k", large=(300, 40_000, 70_000, 140_000))
vary("repetition", "window_repetition", slight=(1.00005, 0.99995, 1.005), strong=(10.3, 0.05))
for _prefix in ("", "window_"):
    vary(f"{_prefix}frequency", f"{_prefix}presence", slight=(5e-5, -5e-5, 0.005), strong=(1.99, -1.99))
vary("bias_values", slight=(5e-5, -0.005), strong=(99.9, -99.9, 10_001.0))
vary("positions", large=(300, 40_000, 140_000, 2**24 + 5, 2**31 - 100))
vary("min_lengths", large=(400, 50_000, 140_001, 2**24 + 9, 2**31 - 1))
vary("counts", large=lambda batch: batch.counts.sign() * batch.by_slot("many", (300, 40_000, 70_000))[:, None])
vary("k", none=0, large=1000)


def stored_points() -> dict[str, list[Point]]:
    arrays = json.loads(ARRAYS.read_text())
    return {
        op: [dict(zip(array["dimensions"], row.split(), strict=True)) for row in array["cases"]]
        for op, array in arrays.items()
    }


def _is_on(op: str, point: Point, name: str) -> bool:
    return name in OPS[op].kinds and point.get(name) != OFF


def _shape(op: str, point: Point, is_slow: bool) -> Shape:
    """The small call's. Its rows are a prime number, so that a wrapped index never finds its own row's copy."""
    vocab, history = int(point["vocabulary"]), int(point.get("history size", 24))
    drafts, rows = int(point.get("draft size", 3)), 7 if is_slow or max(vocab, history) > 100_000 else 13
    runs: tuple[int, ...] = (3, 1, 2, 1, 4, 1) if _is_on(op, point, "row_starts") else (1,)
    if len(runs) > 1 and drafts > 3 and vocab < 100_000:
        runs, rows = (drafts + 1, 1, 4, 2), 41
    return Shape(
        vocab=vocab,
        rows=1 if point["batch"] == "one" else rows,
        dtype=getattr(torch, point.get("dtype", "float32")),
        index_dtype=getattr(torch, point.get("index type", "int64")),
        styles=("peaked", "broad", "peaked", "tied", "flat"),
        drafts=drafts,
        history=history,
        listed=int(point.get("list size", 6)),
        runs=runs,
        rare=True,
    )


def _all_values(op: str, batch: Batch, point: Point) -> Arguments:
    """The arguments with every option, and with the state's tables in place of the state."""
    values = arguments_of(op, batch)
    if (state := values.pop("state", None)) is None:
        return values
    values |= state.tensors() | {"cut_temperature": (batch.temperature > 0).float()}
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


def _call(op: str, point: Point, batch: Batch, lacking: set[str]) -> Arguments:
    values, kinds = _all_values(op, batch, point), layouts_of(op)
    for dimension, members in members_of(op).items():
        level = point.get(dimension, USUAL)
        for name in members:
            if kinds[name] is bool or level in RANGES.get(name, ()):
                values[name] = _at_level(batch, name, level, kinds[name], values.get(name))
    absent = {name for option in options_of(op) if point[option[0]] == OFF or lacking & {*option} for name in option}
    values = {name: value for name, value in values.items() if name not in absent | lacking}
    if "mask" in values and not values.keys() & {"rows", "mask_rows"}:
        values["mask"] = values["mask"][torch.arange(batch.shape.rows) % len(values["mask"])]
    if "state" in OPS[op].kinds:
        used = {stage: tables for stage, tables in stage_tables().items() if tables.keys() <= values.keys()}
        stages = {stage: {name: values[name] for name in tables} for stage, tables in used.items()}
        values["state"] = SlotState(**{name: values[name] for name in STATE_FIELDS if name in values}, stages=stages)
    return {name: value for name, value in values.items() if name in OPS[op].kinds}


def _copies(op: str, point: Point, small: Arguments, is_slow: bool) -> Copies:
    tensors = tensors_by_path(small)
    width = {
        axis: max([1, *(t[0].numel() for path, t in tensors.items() if axis_of(op, path) == axis)]) for axis in "NR"
    }
    most = min(max(_ROW_BUDGET // max(width.values()), _FEWEST_OF_THE_MOST), _MOST_ROWS)
    rows = {"hundred": 100, "most": most}.get(point["batch"], 1)
    count = -(-rows // (size_of(op, small, "N") or size_of(op, small, "B")))
    slots = min(max(_SLOT_BUDGET // width["R"], _FEWEST_OF_THE_MOST_SLOTS), _MOST_SLOTS)
    used = point.get("slots used", "few")
    return Copies(min(count, 2) if is_slow else count, 0 if used == "few" else slots, used == "scattered")


def _check(number: int, point: Point, context: CaseContext) -> None:
    op = context.op
    if context.is_slow and number >= _CASES_IF_SLOW:
        raise context.too_slow("the pairs after an op's first three")
    batch = Batch(_shape(op, point, context.is_slow), f"{op} pairs {number}")
    small = _call(op, point, batch, set())
    copies = _copies(op, point, small, context.is_slow)
    try:
        context.check(op, copies, **small)
    except Fallback as fallback:  # The other pairs of the case still count.
        context.check(op, copies, **context.nearest(_call(op, point, batch, context.lacking)))
        raise Fallback(f"{fallback}; it passed on the nearest call that it takes") from None


for _op, _points in stored_points().items():
    for _number, _point in enumerate(_points):
        case(_op, "differential", f"pairs-{_number:02}")(partial(_check, _number, _point))
