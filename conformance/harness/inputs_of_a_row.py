"""For a message: every argument that decides one wrong element of a result."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, clean, unpack_bits

from .axes import ROW_NUMBERS, axis_of, op_named, rows_by_request, size_of, tensors_by_path

#: A longer list is shown by its two ends.
_FIRST_SHOWN, _LAST_SHOWN = 4, 12
#: If the fault may lie in any row, this many rows are shown.
_MOST_ROWS = 12
# By list: the table that says how many of its entries are in use.
_LENGTHS = {
    "history": "lengths",
    "bias_ids": "num_bias",
    "bias_values": "num_bias",
    "allowed_ids": "num_allowed",
    "stop_ids": "num_stop_ids",
    "stop_sequences": "num_stop_entries",
}
_BITSETS = ("seen", "dry_breakers", "mask")
#: The tensors that have an entry for each token, and what one entry is called.
_BY_TOKEN = {"logits": "logit", "counts": "count", "draft_logits": "draft logits", "draft_columns": "draft column"}


@dataclass(frozen=True)
class Culprit:
    """Whose an element is. None is for what does not apply."""

    request: int | None
    row: int | None
    slot: int | None


def show(value: Tensor) -> str:
    return f"{value.item():.9g}" if value.is_floating_point() else str(value.item())


def culprit_of(op: str, given: Arguments, path: str, index: tuple[int, ...]) -> Culprit:
    axis, requests = axis_of(op, path), rows_by_request(op, given)
    slots = given["slots"].tolist() if "slots" in given else []
    request = row = None
    if axis == "B":
        request, rows = index[0], requests[index[0]]
        row = rows[min(index[1], len(rows) - 1) if len(index) > 1 else 0] if rows else None
    elif axis == "N" or (axis == "R" and index[0] in slots):
        row = index[0] if axis == "N" else slots.index(index[0])
        request = next((request for request, rows in enumerate(requests) if row in rows), None)
    slot = index[0] if axis == "R" else slots[row] if slots and row is not None else None
    return Culprit(request, row, slot)


def inputs_of(op: str, given: Arguments, culprit: Culprit, tokens: list[int]) -> list[str]:
    """A line each for the row, its request, its slot and the whole call, and for what they hold for these tokens."""
    is_padding = culprit.slot is not None and not 0 <= culprit.slot < size_of(op, given, "R")
    places = {"N": culprit.row, "B": culprit.request, "R": None if is_padding else culprit.slot}
    parts: dict[str, dict[str, Tensor]] = {"N": {}, "B": {}, "R": {}, "": {}}
    for path, tensor in tensors_by_path(given).items():
        axis, name = axis_of(op, path), path.rpartition(".")[2]
        if axis not in (*places, "M"):
            parts[""][name] = tensor
        elif (place := places.get(axis)) is not None:
            parts[axis][name] = tensor[place : place + 2] if name == "row_starts" else tensor[place]
    if culprit.request is not None and len(rows := rows_by_request(op, given)[culprit.request]) > 1:
        by_row = (name for name, entry in parts["N"].items() if entry.ndim == 0)
        parts["B"] |= {name: given[name][rows.start : rows.stop] for name in by_row}
    parts["N"] |= _mask_of(given, culprit.row)

    lines = {
        f"row {culprit.row}": _entries(parts["N"]),
        f"request {culprit.request}": _entries(parts["B"]),
        f"slot {culprit.slot}": ["it is padding"] if is_padding else _entries(parts["R"]),
        "the call": _entries(parts[""]) + _plain_values(op, given),
    }
    own = parts[""] | parts["R"] | parts["N"]
    lines |= {f"token {token}": _of_token(own, token) for token in tokens if token >= 0}
    return [f"{label}: {', '.join(facts)}" for label, facts in lines.items() if facts]


def inputs_of_call(op: str, given: Arguments, element: tuple[str, tuple[int, ...]] | None) -> list[str]:
    """The inputs of the rows that `Failure.element` points to. If there are none, a line with the call's shapes."""
    if element is None or not (culprits := _suspects(op, given, *element)):
        tensors = (f"{path} {list(each.shape)} {_dtype(each)}" for path, each in tensors_by_path(given).items())
        return [f"the call of {op}: {', '.join((*tensors, *_plain_values(op, given)))}"]
    lines = dict.fromkeys(line for each in culprits[:_MOST_ROWS] for line in inputs_of(op, given, each, []))
    return [*lines, *[f"and {len(culprits) - _MOST_ROWS} more rows"] * (len(culprits) > _MOST_ROWS)]


def _suspects(op: str, given: Arguments, path: str, index: tuple[int, ...]) -> list[Culprit]:
    """A write outside a tensor may come from the nearest row, or from a row whose slot is out of range."""
    axis, slots = axis_of(op, path), given["slots"].tolist() if "slots" in given else []
    if index and axis in ("N", "B", "R") and (size := size_of(op, given, axis)):
        places = [index[0]] * (axis == "R" and index[0] in slots) + [min(max(index[0], 0), size - 1)]
        return [culprit_of(op, given, path, (place, *index[1:])) for place in dict.fromkeys(places)]
    by_row = next((name for name in tensors_by_path(given) if axis_of(op, name) == "N"), None)
    if by_row is None:
        return [Culprit(request, None, None) for request in range(size_of(op, given, "B"))]
    return [culprit_of(op, given, by_row, (row,)) for row in range(size_of(op, given, "N"))]


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _mask_of(given: Arguments, row: int | None) -> dict[str, Tensor]:
    """The row's mask, and the places in the list of masked rows that name the row."""
    if given.get("mask") is None or row is None:
        return {}
    name = next((name for name in ROW_NUMBERS if given.get(name) is not None), None)
    if name is None:
        return {"mask": given["mask"][row]}
    places = (given[name] == row).nonzero().flatten()
    return {f"its places in {name}": places} | ({"mask": given["mask"][places[0]]} if len(places) else {})


def _plain_values(op: str, given: Arguments) -> list[str]:
    values = {name: given.get(name, op_named(op).defaults.get(name)) for name in op_named(op).kinds}
    for stage, tables in (getattr(given.get("state"), "stages", None) or {}).items():
        values |= {f"{name} of {stage}": value for name, value in tables.items()}
    return [f"{name} {value}" for name, value in values.items() if isinstance(value, int | float)]


def _entries(own: dict[str, Tensor]) -> list[str]:
    return [f"{name} {described(name, entry, own)}" for name, entry in own.items()]


def described(name: str, entry: Tensor, own: Mapping[str, Tensor] = MappingProxyType({})) -> str:
    """One row's entry of an argument. `own` has the row's other entries, which may say how long a list is."""
    if entry.ndim == 0:
        return _short(entry)
    if name in _BITSETS:
        return f"with the tokens {_listed(unpack_bits(entry, 32 * entry.shape[-1]).nonzero()[:, -1])}"
    if name == "counts":
        return f"for the tokens {_listed(entry.nonzero().flatten())}"
    if name.endswith("logits"):
        return " and ".join(map(_summary, entry.reshape(-1, entry.shape[-1])[:_FIRST_SHOWN])) or "[]"
    if entry.ndim > 1:
        return f"of shape {list(entry.shape)}"
    return _listed(entry[: max(int(own[_LENGTHS[name]]), 0)] if _LENGTHS.get(name) in own else entry)


def _summary(row: Tensor) -> str:
    values, size = clean(row), f"{len(row)} {_dtype(row)}"
    if not len(live := (values > BANNED).nonzero().flatten()):
        return f"({size}, all banned)"
    where = f"{len(live)} unbanned from id {int(live[0])} to {int(live[-1])}"
    best = f"best {_short(row[values.argmax()])} at {int(values.argmax())}"
    return f"({size}, {where}, least {_short(values[live].min())}, {best})"


def _short(value: Tensor) -> str:
    return f"{value.item():.7g}" if value.is_floating_point() else show(value)


def _listed(entries: Tensor) -> str:
    if (hidden := len(entries) - _FIRST_SHOWN - _LAST_SHOWN) <= 1:
        return f"[{', '.join(map(_short, entries))}]"
    shown = [*map(_short, entries[:_FIRST_SHOWN]), f"({hidden} more)", *map(_short, entries[-_LAST_SHOWN:])]
    return f"[{', '.join(shown)}]"


def _of_token(own: dict[str, Tensor], token: int) -> list[str]:
    facts = []
    for name, label in _BY_TOKEN.items():
        column = (
            int(own["draft_columns"][token]) if name == "draft_logits" and _has(own, "draft_columns", token) else token
        )
        if _has(own, name, column):
            entry = own[name][..., column]
            facts.append(f"{label} {_listed(entry) if entry.ndim else show(entry)}")
    for name in _BITSETS:
        if _has(own, name, token // 32):
            facts.append(f"{name} bit {int(own[name][token // 32]) >> token % 32 & 1}")
    for name in ("bias_ids", "allowed_ids", "stop_ids"):
        if name in own and len(places := torch.nonzero(own[name][: max(int(own[_LENGTHS[name]]), 0)] == token)):
            bias = f" with the bias {_short(own['bias_values'][places[0]])}" if name == "bias_ids" else ""
            facts.append(f"entry {int(places[0])} of {name}{bias}")
    return facts


def _has(own: dict[str, Tensor], name: str, index: int) -> bool:
    return name in own and 0 <= index < own[name].shape[-1]
