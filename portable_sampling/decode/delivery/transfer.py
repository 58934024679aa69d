"""Copies between host and device that never make the caller wait."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


@functools.cache
def stream_module(device: torch.device) -> Any:
    """torch's module for the device if it has streams and pinned memory, such as `torch.cuda`; or else None."""
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "Stream") else None


def upload(values: Tensor, device: torch.device) -> Tensor:
    """torch's allocator keeps the pinned copy alive until the device has read it."""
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
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # A lone element may have any stride.


class Download:
    """Tensors on their way to the host."""

    def __init__(
        self, layout: list[tuple[str, torch.dtype, torch.Size]], data: Tensor, event: Any, source: Tensor | None
    ) -> None:
        self._layout, self._data, self._event = layout, data, event
        self._source = source  # Its memory must not be reused while the side stream reads it.

    def wait(self) -> dict[str, Tensor]:
        """Views of one buffer: clone whatever is kept."""
        if self._event is not None:
            self._event.synchronize()
        parts = self._data.cpu().split([dtype.itemsize * shape.numel() for _, dtype, shape in self._layout])
        return {
            name: part.view(dtype).view(shape) for (name, dtype, shape), part in zip(self._layout, parts, strict=True)
        }
