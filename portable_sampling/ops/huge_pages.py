"""Large CPU tensors in huge pages, which are quicker both to map and to read from end to end."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2**21


def large_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.zeros`. On a CPU under Linux, it asks for transparent huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may be built without them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
