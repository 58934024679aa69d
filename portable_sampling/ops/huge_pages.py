"""Large CPU tensors in huge pages, which are quicker both to map and to read from end to end."""

import contextlib
import math
import mmap
import threading
import weakref

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")
#: glibc reuses smaller blocks itself, and maps larger ones afresh for each allocation.
_LEAST_SCRATCH = 2**25 - 2**12


class _KeptMemory(threading.local):
    memory: mmap.mmap | None = None
    #: It is alive for as long as any tensor views the memory.
    loan: "weakref.ref[memoryview] | None" = None


_kept = _KeptMemory()


def _mapped(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def large_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.zeros`. On a CPU under Linux, it asks for transparent huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 2 * _HUGE_PAGE or not _HAS_HUGE_PAGES:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(_mapped(size), dtype=dtype).view(shape)


def large_scratch(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`like.new_empty(shape)`. Each thread keeps the memory of a large one, and uses it again once it is free."""
    size = math.prod(shape) * like.itemsize
    if size < _LEAST_SCRATCH or not like.is_cpu or not _HAS_HUGE_PAGES:
        return like.new_empty(shape)
    if _kept.memory is None or len(_kept.memory) < size or (_kept.loan is not None and _kept.loan() is not None):
        _kept.memory = _mapped(size)
    loan = memoryview(_kept.memory)[:size]
    _kept.loan = weakref.ref(loan)
    return torch.frombuffer(loan, dtype=like.dtype).view(shape)
