"""Letting one thread wait for the device while another captures a graph.

By default a capture forbids every thread of the process to wait for an event, and is lost if one does. A thread may
exempt itself from other threads' captures, but torch lacks the call, so it is taken from the vendor's runtime.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

_THREAD_LOCAL = 1  # In each vendor's list of capture modes.
#: By device type: an extension that is linked to the runtime, and the function's names there.
_EXCHANGES = {
    "cuda": ("torch._C", ("cudaThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode")),
    "npu": ("torch_npu._C", ("aclmdlRICaptureThreadExchangeMode",)),
}


@functools.cache
def _exchange(device_type: str) -> Any:
    extension, names = _EXCHANGES.get(device_type, ("", ()))
    if (path := getattr(sys.modules.get(extension), "__file__", None)) is None:
        return None
    library = ctypes.CDLL(path)  # It is loaded already, and a look-up also searches what it is linked to.
    return next((getattr(library, name) for name in names if hasattr(library, name)), None)


@contextlib.contextmanager
def beside_captures(device: torch.device) -> Iterator[None]:
    """Inside, this thread's calls to the device leave other threads' captures alone."""
    if (exchange := _exchange(device.type)) is None:
        yield
        return
    mode = ctypes.c_int(_THREAD_LOCAL)
    with getattr(torch, device.type).device(device):  # Or a new thread would start a context on the first device.
        exchanged = exchange(ctypes.byref(mode)) == 0
        try:
            yield
        finally:
            if exchanged:
                exchange(ctypes.byref(mode))
