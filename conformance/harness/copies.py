"""A call at serving size, made of copies of a small one. Only the small one needs the reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments

from ..inputs.exact import bits
from .axes import ROW_NUMBERS, axis_of, size_of
from .matching import Got, outputs
from .op_names import known_ops
from .outcomes import Failure
from .placement import map_named, reserve

# The results that hold numbers of slots, and of rows.
_SLOT_RESULTS = known_ops({"gather_inputs": "result[2]", "begin_step": "result[0]"})
_ROW_RESULTS = known_ops({"accept_tree": "result[2]"})
_MOST_COMPARED = 4


@dataclass(frozen=True)
class Copies:
    """Each copy of the requests gets rows and slots of its own."""

    count: int
    #: The slot tables have at least this many entries. The copies take the highest, or lie all over them.
    num_slots: int = 0
    scattered: bool = False


class Copied:
    """The large call, on the device. The rows of unused slots are never touched, so a CPU only lends the addresses."""

    def __init__(self, op: str, small: Arguments, device: torch.device, copies: Copies) -> None:
        self._op, self._small, self._device, self._count = op, small, device, copies.count
        self._rows, slots = size_of(op, small, "N"), size_of(op, small, "R")
        self._num_slots = max(copies.num_slots, slots * copies.count)
        self._gap = self._num_slots // max(slots * copies.count, 1) if copies.scattered else 1
        from_the_top = torch.arange(slots * copies.count).flip(0).view(copies.count, slots)
        #: [copy, slot of the small call]
        self._slots = self._num_slots - 1 - self._gap * from_the_top
        self._used = small["slots"][small["slots"] >= 0].unique().long() if slots else torch.arange(0)
        self.arguments = map_named(small, self._large)

    @property
    def repeats(self) -> int:
        """How often the reference must run: an op that writes to a table of all requests does so for each copy."""
        written = (name for name in OPS[self._op].writes if self._small.get(name) is not None)
        return 1 if all(axis_of(self._op, name) in ("N", "R") for name in written) else self._count

    def _large(self, path: str, tensor: Tensor) -> Tensor:
        axis, first_rows = axis_of(self._op, path), torch.arange(self._count)[:, None] * self._rows
        if path == "slots" and self._slots.numel():
            large = torch.where(tensor < 0, tensor, self._slots[:, tensor.long()]).flatten()
        elif path == "row_starts":
            large = torch.cat([tensor[:1], (tensor[1:] + first_rows).flatten()])
        elif path in ROW_NUMBERS:
            large = (tensor + first_rows).flatten()
        elif axis == "R":
            return self._slot_table(tensor.to(self._device))
        elif axis in ("N", "B", "M"):
            return torch.cat([tensor.to(self._device)] * self._count)
        else:
            large = tensor.clone()
        return large.to(self._device, tensor.dtype)

    def _slot_table(self, table: Tensor) -> Tensor:
        large = reserve(self._num_slots * table[0].numel(), table.dtype, self._device)
        large = large.view(self._num_slots, *table.shape[1:])
        if table.ndim == 1:
            large.copy_(table[torch.arange(self._num_slots) % len(table)])
        for slot in self._used.tolist():
            first, step = int(self._slots[0, slot]), self._gap * len(table)
            large[first : first + step * self._count : step] = table[slot]
        return large

    def distinct_copies(self, result: Any) -> Iterator[tuple[str, Got]]:
        """As if of the small call: the last copy, and the first few that differ from it. Each says where it lies."""
        large = outputs(self._op, Got(result, self.arguments))
        for path, tensor in large.items():
            if tensor.device != self._device:
                raise Failure(f"{path} is on {tensor.device}, but must be on {self._device}")
        last = self._count - 1
        model, compared = self._copy(large, last), 0
        for copy in (last, *range(last)):
            own = model if copy == last else self._copy(large, copy)
            if copy == last or any(not torch.equal(bits(own[path]), bits(model[path])) for path in own):
                yield self._where(copy), self._got(result, own)
                if (compared := compared + 1) == _MOST_COMPARED:
                    return

    def _copy(self, large: dict[str, Tensor], copy: int) -> dict[str, Tensor]:
        own = {}
        for path, tensor in large.items():
            axis = axis_of(self._op, path)
            if axis == "R":
                tensor = tensor[self._slots[copy, self._used]]
            elif axis in ("N", "B") and tensor.ndim:
                size = -(-len(tensor) // self._count)
                tensor = tensor[copy * size : (copy + 1) * size]
            tensor = tensor.cpu()
            if path == _ROW_RESULTS.get(self._op):
                tensor = torch.where(tensor < 0, tensor, tensor - copy * self._rows)
            if path == _SLOT_RESULTS.get(self._op) and tensor.ndim == 1:
                is_own = tensor[:, None] == self._slots[copy]
                # Any other slot stays out of the small call's range, and so is wrong there too.
                other = torch.where(tensor < 0, tensor, tensor + is_own.shape[1])
                tensor = torch.where(is_own.any(1), is_own.int().argmax(1), other).to(tensor.dtype)
            own[path] = tensor
        return own

    def _got(self, result: Any, own: dict[str, Tensor]) -> Got:
        def written(path: str, tensor: Tensor) -> Tensor:
            if path in own and axis_of(self._op, path) == "R":
                return tensor.index_copy(0, self._used, own[path])
            return own.get(path, tensor)

        result = map_named({"result": result}, lambda path, _: own[path])["result"]
        return Got(result, map_named(self._small, written))

    def _where(self, copy: int) -> str:
        size = self._rows or size_of(self._op, self._small, "B")
        where = f"where row i is row {copy * size} + i of {self._count * size}"
        if self._slots.numel():
            step = f"{self._gap} s" if self._gap > 1 else "s"
            where += f" and slot s is slot {int(self._slots[copy, 0])} + {step} of {self._num_slots}"
        return where
