"""Devices: the one that a user names, and whether the calls made now are being captured for a later replay."""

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


def resolve_device(device: torch.device | str | None) -> torch.device:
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
