"""Questions about a device: which one a user means, how much memory it has, and whether it is capturing a graph."""

import functools
import os
from collections.abc import Callable

import torch


def resolve_device(device: torch.device | str | None) -> torch.device:
    """Turn what a user calls a device into the device that its tensors report."""
    if device is None:
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    try:
        device = torch.device("cpu" if device is None else device)
    except RuntimeError as error:
        hint = " For Ascend, install CANN and torch_npu." if str(device).startswith("npu") else ""
        raise ValueError(f"torch does not know the device {device!r}.{hint} {error}") from None
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    module = getattr(torch, device.type, None)
    if not hasattr(module, "is_available") or module is None:
        return device
    if not module.is_available():
        raise ValueError(f"torch {torch.__version__} finds no {device.type} device: check the driver and torch's build")
    if device.index is None:
        return torch.device(device.type, module.current_device() if hasattr(module, "current_device") else 0)
    if device.index >= module.device_count():
        raise ValueError(f"there is no device {device}: torch finds {module.device_count()} of that type")
    return device


def total_memory(device: torch.device) -> int | None:
    """The device's memory in bytes, or None if it cannot say."""
    if device.type == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None
    properties = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    return None if properties is None else getattr(properties(device), "total_memory", None)


@functools.cache
def _capture_query(device_type: str) -> Callable[[], bool] | None:
    """The function that says whether a graph is being captured. None if the device has graphs but no such function."""
    module = getattr(torch, device_type, None)
    has_graphs = module is not None and any("graph" in name.lower() for name in dir(module))
    return getattr(module, "is_current_stream_capturing", None if has_graphs else lambda: False)


def is_capturing(device: torch.device) -> bool:
    """Whether the device is known to be capturing a graph."""
    return not torch.compiler.is_compiling() and (ask := _capture_query(device.type)) is not None and ask()


def may_be_recorded(device_type: str) -> bool:
    """Whether the calls made now may be replayed later, without the Python around them.

    That is so under `torch.compile` or a dispatch mode, in a graph capture or a trace, and on a device that has graphs
    but cannot say whether it is capturing one.
    """
    if torch.compiler.is_compiling():
        return True
    ask = _capture_query(device_type)
    return ask is None or ask() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def is_exporting() -> bool:
    """`torch.compiler.is_exporting` is absent from torch 2.6, and some releases set it under `torch.compile` too."""
    return getattr(torch.compiler, "_is_exporting_flag", False)
