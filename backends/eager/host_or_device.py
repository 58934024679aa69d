"""The two ways an op runs: with short cuts on a CPU, or with fixed shapes and no reads of values anywhere else."""

import torch
from torch import Tensor

from portable_sampling.batched.devices import on_host

# Logits handled at once, which bounds scratch memory. A CPU's chunk fits its cache; a device's hides launch costs.
_HOST_CHUNK = 2**17
_DEVICE_CHUNK = 2**22
_LONG_ROW = 2048


def row_by_row(logits: Tensor) -> bool:
    """Whether a Python loop that reads only part of each row beats whole-batch arithmetic. The batch has no say."""
    return on_host(logits) and logits.shape[1] > _LONG_ROW


def idle(active: Tensor) -> bool:
    """Whether there is nothing to do, and that is free to find out."""
    return on_host(active) and not active.any()


def chunks(rows: Tensor, width: int) -> list[slice]:
    """Slices of `rows` to work on in turn, when each needs `width` entries of scratch."""
    # The compiler fuses scratch away, and would unroll the loop. In a fake op, torch 2.6 shows only by the sizes.
    if torch.compiler.is_compiling() or isinstance(rows.shape[0] + width, torch.SymInt):
        return [slice(None)] if rows.shape[0] else []
    step = max((_HOST_CHUNK if on_host(rows) else _DEVICE_CHUNK) // max(width, 1), 1)
    return [slice(start, start + step) for start in range(0, rows.shape[0], step)]
