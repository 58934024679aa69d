"""For a message: the inputs that decide one wrong element of a result."""

from dataclasses import dataclass

from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments

from .axes import ROW_NUMBERS, axis_of, rows_by_request, size_of, tensors_by_path

_MOST_LISTED = 6
# By list: the table that says how many of its entries are in use.
_LENGTHS = {
    "history": "lengths",
    "bias_ids": "num_bias",
    "bias_values": "num_bias",
    "allowed_ids": "num_allowed",
    "stop_ids": "num_stop_ids",
    "stop_sequences": "num_stop_entries",
}
_BITSETS = ("seen", "dry_breakers")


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
    if axis == "B" and requests[index[0]]:
        rows = requests[index[0]]
        request, row = index[0], rows[min(index[1], len(rows) - 1) if len(index) > 1 else 0]
    elif axis == "N" or (axis == "R" and index[0] in slots):
        row = index[0] if axis == "N" else slots.index(index[0])
        request = next((request for request, rows in enumerate(requests) if row in rows), None)
    slot = index[0] if axis == "R" else slots[row] if slots and row is not None else None
    return Culprit(request, row, slot)


def inputs_of(op: str, given: Arguments, culprit: Culprit, tokens: list[int]) -> list[str]:
    """The entries of the row, its request and its slot; and what the tables hold for these tokens."""
    tensors = {path: tensor for path, tensor in tensors_by_path(given).items() if path not in ("slots", "row_starts")}
    by_axis: dict[str, dict[str, Tensor]] = {"N": {}, "B": {}, "R": {}}
    is_padding = culprit.slot is not None and not 0 <= culprit.slot < size_of(op, given, "R")
    places = {"N": culprit.row, "B": culprit.request, "R": None if is_padding else culprit.slot}
    for path, tensor in tensors.items():
        if (place := places.get(axis := axis_of(op, path))) is not None:
            by_axis[axis][path.rpartition(".")[2]] = tensor[place]
    own = by_axis["N"] | by_axis["B"] | by_axis["R"]
    if (mask := _mask_of(given, culprit.row)) is not None:
        own["mask"] = mask

    slot = [] if culprit.slot is None else [f"slot {culprit.slot}" + ", which is padding" * is_padding]
    plain = [f"{name} {value}" for name, value in given.items() if OPS[op].kinds[name] in (bool, int, float) and value]
    groups = [
        slot + _entries(by_axis["R"]),
        _entries(by_axis["N"] | by_axis["B"]) + plain,
        *(_of_token(own, token) for token in dict.fromkeys(tokens) if token >= 0),
    ]
    return [", ".join(group) for group in groups if group]


def _mask_of(given: Arguments, row: int | None) -> Tensor | None:
    if given.get("mask") is None or row is None:
        return None
    numbers = next((given[name].tolist() for name in ROW_NUMBERS if given.get(name) is not None), None)
    place = row if numbers is None else numbers.index(row) if row in numbers else None
    return None if place is None else given["mask"][place]


def _entries(own: dict[str, Tensor]) -> list[str]:
    numbers = [f"{name} {_short(entry)}" for name, entry in own.items() if entry.ndim == 0]
    lists = {name: entry[: max(int(own[_LENGTHS[name]]), 0)] for name, entry in own.items() if name in _LENGTHS}
    lists |= {name: own[name] for name in ("drafts", "parents", "tokens") if name in own and own[name].ndim == 1}
    return numbers + [f"{name} {_ending(entries)}" for name, entries in lists.items() if len(entries)]


def _short(value: Tensor) -> str:
    return f"{value.item():.7g}" if value.is_floating_point() else show(value)


def _ending(entries: Tensor) -> str:
    shown = ["..."] * (len(entries) > _MOST_LISTED) + [_short(entry) for entry in entries[-_MOST_LISTED:]]
    return f"[{', '.join(shown)}]"


def _of_token(own: dict[str, Tensor], token: int) -> list[str]:
    facts = []
    for name, label in (("logits", "logit"), ("counts", "count")):
        if token < len(own.get(name, ())):
            facts.append(f"{label} {show(own[name][token])}")
    for name in (*_BITSETS, "mask"):
        if token // 32 < len(own.get(name, ())):
            facts.append(f"{name} bit {int(own[name][token // 32]) >> token % 32 & 1}")
    if "bias_ids" in own and token in (ids := own["bias_ids"][: max(int(own["num_bias"]), 0)].tolist()):
        facts.append(f"bias {_short(own['bias_values'][ids.index(token)])}")
    return [f"token {token} has {facts[0]}", *facts[1:]] if facts else []
