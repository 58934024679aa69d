"""Whether the calls made now are being recorded, to be repeated without the Python around them."""

import functools
from collections.abc import Callable

import torch


@functools.cache
def _question(device_type: str) -> Callable[[], bool] | None:
    # A CPU and MPS have no graphs, and torch gave an XPU its graphs together with the question.
    otherwise = (lambda: False) if device_type in ("cpu", "mps", "xpu") else None
    return getattr(getattr(torch, device_type, None), "is_current_stream_capturing", otherwise)


def is_capturing(device: torch.device) -> bool:
    """Whether the device is known to be capturing a graph."""
    return not torch.compiler.is_compiling() and (ask := _question(device.type)) is not None and ask()


def is_exporting() -> bool:
    """`torch.compiler.is_exporting` is absent from torch 2.6, and in some releases true under `torch.compile` too."""
    return getattr(torch.compiler, "_is_exporting_flag", False)


def may_be_recorded(device_type: str) -> bool:
    """True in a capture or a trace, and on a device that cannot say. Not for use under `torch.compile`."""
    ask = _question(device_type)
    return ask is None or ask() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
