"""Working on lists of unequal length, so that a long one does not make its neighbours pay its price."""

import torch
from torch import Tensor

from portable_sampling.batched.devices import on_host

from .host_or_device import chunks

# Up to this many entries, a call of its own costs more than the padding.
_SHORT = 256


def by_length(lengths: Tensor, capacity: int, scratch: int = 1, fixed: int = 0) -> list[tuple[Tensor | slice, int]]:
    """Rows to work on in turn, and a width that holds their lists.

    Each entry needs `scratch` entries of scratch, and a row at least `fixed`. On a CPU, empty lists are left out, and a
    long list is padded to less than twice its length. Elsewhere no shape may depend on a value, so every row has the
    table's whole width.
    """
    if not on_host(lengths):
        return [(part, capacity) for part in chunks(lengths, max(capacity * scratch, fixed))] if capacity else []
    groups: dict[int, list[int]] = {}
    sizes = lengths.clamp(0, capacity).tolist()
    for row, size in enumerate(sizes):
        if size:
            groups.setdefault(((size - 1) // _SHORT).bit_length(), []).append(row)
    parts: list[tuple[Tensor | slice, int]] = []
    for group in groups.values():
        rows, width = torch.tensor(group, device=lengths.device), max(sizes[row] for row in group)
        parts += [(rows[part], width) for part in chunks(rows, max(width * scratch, fixed))]
    return parts
