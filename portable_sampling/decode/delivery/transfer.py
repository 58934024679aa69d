"""Copies between host and device that never make the caller wait."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_THREAD_LOCAL = 1  # This capture mode has the same number in each vendor's runtime.
#: By device type: a torch extension that is linked to the runtime, and the names of the function that swaps the mode.
_EXCHANGES = {
    "cuda": ("torch._C", ("cudaThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode")),
    "npu": ("torch_npu._C", ("aclmdlRICaptureThreadExchangeMode",)),
}


@functools.cache
def stream_module(device: torch.device) -> Any:
    """Return torch's module for the device, such as `torch.cuda`, or None if it has no streams and pinned memory."""
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "Stream") else None


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. torch's allocator keeps the pinned copy alive until the device has read it."""
    if stream_module(device) is None:
        return values.to(device)
    return values.pin_memory().to(device, non_blocking=True)


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=True)


class Downloader:
    """Starts copies to pinned memory on a side stream, where they do not hold up the next step."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, stream_module(device)
        self._side = self._streams and self._streams.Stream(device)

    def start(self, tensors: Mapping[str, Tensor]) -> "Download":
        """The tensors are packed on the current stream first, so the next step may overwrite them."""
        widest_first = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # Keeps each one aligned.
        layout = [(name, tensor.dtype, tensor.shape) for name, tensor in widest_first]
        packed = torch.cat([_bytes_of(tensor) for _, tensor in widest_first])
        if self._streams is None:
            return Download(layout, packed, None, None)
        arrived, event = _pinned_like(packed), self._streams.Event()
        self._side.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._side):
            arrived.copy_(packed, non_blocking=True)
            event.record(self._side)
        return Download(layout, arrived, event, packed)


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach() if tensor.requires_grad else tensor
    if flat.stride() != (1,):
        flat = flat.contiguous().as_strided((flat.numel(),), (1,))  # Even a contiguous lone element has any stride.
    return flat.view(torch.uint8)


class Download:
    """Tensors on their way to the host."""

    def __init__(
        self, layout: list[tuple[str, torch.dtype, torch.Size]], data: Tensor, event: Any, source: Tensor | None
    ) -> None:
        self._layout, self._data, self._event = layout, data, event
        self._source = source  # Its memory must not be reused while the side stream reads it.

    def wait(self) -> dict[str, Tensor]:
        """Wait for the copy, and return the tensors. They are views of one buffer, so clone any that you keep."""
        if self._event is not None:
            self._event.synchronize()
        parts = self._data.cpu().split([dtype.itemsize * shape.numel() for _, dtype, shape in self._layout])
        return {
            name: part.view(dtype).view(shape) for (name, dtype, shape), part in zip(self._layout, parts, strict=True)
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
    """Let this thread wait for the device while another thread captures a graph.

    By default a capture forbids every thread of the process to wait for an event, and fails if one does. A thread may
    exempt itself from other threads' captures. torch lacks that call, so it is taken from the vendor's runtime.
    """
    if (exchange := _exchange(device.type)) is None:
        yield
        return
    mode = ctypes.c_int(_THREAD_LOCAL)
    with getattr(torch, device.type).device(device):  # Otherwise a new thread starts a context on the first device.
        exchanged = exchange(ctypes.byref(mode)) == 0
        try:
            yield
        finally:
            if exchanged:
                exchange(ctypes.byref(mode))
