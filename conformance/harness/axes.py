"""What each tensor of a call has one entry for: a row (N), a request (B), a masked row (M) or a slot (R)."""

import torch
from torch import Tensor

from portable_sampling.ops import FUSED_OPS, OPS, Op
from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.nested import named_tensors
from portable_sampling.ops.rows import request_rows
from portable_sampling.ops.tensors import Layout

from .op_names import known_ops
from .placement import map_named

#: The arguments that hold numbers of rows.
ROW_NUMBERS = ("rows", "mask_rows")

_RESULTS_BY_REQUEST = known_ops(("accept_drafts", "accept_tree", "rejection_sample", "end_step", "suffix_drafts"))


def op_named(name: str) -> Op:
    return OPS.get(name) or FUSED_OPS[name]


def axis_of(op: str, path: str) -> str:
    """The first dimension of an argument or result, such as `state.seeds` or `result[1]`."""
    if path.startswith("result"):
        return "B" if op in _RESULTS_BY_REQUEST else "N"
    if path.startswith("state."):
        return "R"
    layout = op_named(op).kinds[path]
    assert isinstance(layout, Layout)
    return layout.dims[0][0]


def tensors_by_path(arguments: Arguments) -> dict[str, Tensor]:
    return {path: tensor for name, value in arguments.items() for path, tensor in named_tensors(value, name)}


def size_of(op: str, given: Arguments, axis: str) -> int:
    """0 if the op has no such axis."""
    tensors = tensors_by_path(given)
    return next((len(tensors[path]) for path in tensors if path != "row_starts" and axis_of(op, path) == axis), 0)


def rows_by_request(op: str, given: Arguments) -> list[range]:
    """Where there is no `row_starts`, each request has one row."""
    if given.get("row_starts") is not None:
        return request_rows(given["row_starts"], size_of(op, given, "N"))
    return [range(row, row + 1) for row in range(size_of(op, given, "N") or size_of(op, given, "B"))]


def one_request(op: str, given: Arguments, request: int) -> Arguments:
    """The call with only this request, and only its slot."""
    rows, num_slots = rows_by_request(op, given)[request], size_of(op, given, "R")
    own_rows = slice(rows.start, rows.stop)
    slots = given["slots"][own_rows] if "slots" in given else torch.zeros(0)
    kept_slots = slots[(slots >= 0) & (slots < num_slots)].unique().long()
    numbers = next((given[name] for name in ROW_NUMBERS if given.get(name) is not None), None)
    masked = own_rows if numbers is None else (numbers >= rows.start) & (numbers < rows.stop)
    kept = {"N": own_rows, "B": slice(request, request + 1), "M": masked, "R": kept_slots}

    def cut(path: str, tensor: Tensor) -> Tensor:
        if path == "row_starts":
            return tensor.new_tensor([0, len(rows)])
        if path == "slots":
            return torch.where(torch.isin(slots, kept_slots), torch.searchsorted(kept_slots, slots), -1).to(slots.dtype)
        part = tensor[kept.get(axis_of(op, path), slice(None))]
        return part - rows.start if path in ROW_NUMBERS else part.clone()

    return map_named(given, cut)
