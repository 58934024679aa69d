"""For each op, calls that have every pair of levels of its dimensions, up to serving sizes.

`pairs.json` holds the covering arrays, and `make pairs` extends them.
"""

import json
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments

from ...harness.axes import axis_of, one_request, rows_by_request, size_of, tensors_by_path
from ...harness.case import case
from ...harness.context import CaseContext
from ...harness.copies import Copies
from ...harness.dimensions import OFF, ROW_SHAPES, Point
from ...harness.inputs_of_a_row import culprit_of
from ...harness.matching import outputs
from ...harness.points import call_from, check_what_it_takes, values_at
from ...inputs.batches import Batch, Shape

ARRAYS = Path(__file__).with_suffix(".json")

_MOST_ROWS, _FEWEST_OF_THE_MOST = 4200, 300
_MOST_SLOTS, _FEWEST_OF_THE_MOST_SLOTS = 70_000, 4200
# In elements: what the rows of a call fill, and what its widest slot table spans, unless the fewest need more.
_ROW_BUDGET, _SLOT_BUDGET = 36 * 10**6, 2**28
_LARGEST_TABLE = 2**32  # Only 33 drafts' logits would pass it.
# Each further mix of options is one more kernel to compile.
_CASES_IF_SLOW = 3
_ATTEMPTS = 10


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
        rows=rows,
        dtype=getattr(torch, point.get("dtype", "float32")),
        index_dtype=getattr(torch, point.get("index type", "int64")),
        styles=("peaked", "broad", "peaked", "tied", "flat"),
        row_shapes=ROW_SHAPES[point.get("row shape", "whole")],
        drafts=drafts,
        history=history,
        listed=int(point.get("list size", 6)),
        runs=runs,
        rare=True,
        crowded=True,
    )


def _copies(op: str, point: Point, small: Arguments, is_slow: bool) -> Copies:
    tensors = tensors_by_path(small)
    width = {
        axis: max([1, *(t[0].numel() for path, t in tensors.items() if axis_of(op, path) == axis)]) for axis in "NR"
    }
    most = min(max(_ROW_BUDGET // max(width.values()), _FEWEST_OF_THE_MOST), _MOST_ROWS)
    rows = {"hundred": 100, "most": most}.get(point["batch"], 1)
    count = -(-rows // (size_of(op, small, "N") or size_of(op, small, "B")))
    slots = min(max(_SLOT_BUDGET // width["R"], _FEWEST_OF_THE_MOST_SLOTS), _MOST_SLOTS)
    slots = min(slots, _LARGEST_TABLE // width["R"])
    count = min(count, max(_LARGEST_TABLE // 8 // (width["R"] * max(size_of(op, small, "R"), 1)), 1))
    used = point.get("slots used", "few")
    return Copies(min(count, 2) if is_slow else count, 0 if used == "few" else slots, used == "scattered")


def _busy_requests(context: CaseContext, call: Arguments) -> list[int]:
    """Those for which the reference writes something, or gives more than padding."""
    op, before = context.op, tensors_by_path(call)
    found = []
    for path, after in outputs(op, context.reference(op, call)).items():
        idle = before.get(path, 0 if after.is_floating_point() else after.clamp(max=0))
        shows = after != idle
        places = shows.reshape(len(shows), -1).any(1).nonzero().flatten().tolist()
        found += [culprit_of(op, call, path, (place,)).request for place in places]
        if places:
            break
    return [request for request in dict.fromkeys(found) if request is not None] or [0] * bool(found)


def _check(number: int, point: Point, context: CaseContext) -> None:
    op = context.op
    if context.is_slow and number >= _CASES_IF_SLOW:
        raise context.too_slow("the pairs after an op's first three")
    # A call that does nothing, above all in its last rows, would cover its pairs in name only.
    for attempt in range(_ATTEMPTS):
        values = values_at(op, point, Batch(_shape(op, point, context.is_slow), f"{op} pairs {number} {attempt}"))
        small = call_from(op, values)
        busy = _busy_requests(context, small)
        if busy and (max(busy) == len(rows_by_request(op, small)) - 1 or "logits" not in OPS[op].writes):
            break

    def make(lacking: Collection[str]) -> Arguments:
        call = call_from(op, values, lacking) if lacking else small
        return one_request(op, call, max(busy, default=0)) if point["batch"] == "one" else call

    check_what_it_takes(context, make, _copies(op, point, small, context.is_slow))


for _op, _points in stored_points().items():
    for _number, _point in enumerate(_points):
        case(_op, "differential", f"pairs-{_number:02}")(partial(_check, _number, _point))
