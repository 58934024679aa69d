"""Allocating a gradient."""

import ctypes
import mmap
import sys

from torch import Tensor

from ...batched.devices import on_host

_LARGE_BYTES = 2**22


def empty_gradient(like: Tensor) -> Tensor:
    """Return an uninitialized, contiguous tensor of this shape and dtype.

    A large tensor on a CPU is fresh memory from the system, and faulting it in 4 KB at a time takes longer than both
    passes together. So this asks Linux for huge pages, as NumPy does for its large arrays. Linux is free to decline.
    """
    gradient = like.new_empty(like.shape)
    if sys.platform == "linux" and type(gradient) is Tensor and on_host(gradient) and gradient.nbytes >= _LARGE_BYTES:
        skipped = -gradient.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(gradient.data_ptr() + skipped), ctypes.c_size_t(gradient.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return gradient
