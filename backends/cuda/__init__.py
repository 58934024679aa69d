"""Triton kernels for NVIDIA GPUs, and for AMD GPUs under ROCm."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..chip import Chip
from ..triton_backend import TritonBackend

if TYPE_CHECKING:
    from ..kernels.common.launch import Runtime


class Cuda(TritonBackend):
    name = "cuda"
    priority = 50

    device_type = "cuda"
    triton_compiler = "amd" if torch.version.hip else "nvidia"
    oldest_triton = (3, 6)
    _triton_with_torch = "2.10"
    launch_shapes = Path(__file__).with_name("launch_shapes.json")

    def unavailable(self, device: torch.device) -> str | None:
        """Only the device is asked, so that selecting on a CPU never starts CUDA's driver."""
        if device.type != "cuda" and not (device.type == "cpu" and self.evidence(device) != "device"):
            return "it needs a CUDA or ROCm device, or TRITON_INTERPRET=1 to interpret its kernels on a CPU"
        return self._why_no_triton()

    def chip(self, device: torch.device) -> Chip:
        from .runtime import chip_of

        return chip_of(device)

    def _runtime_for_chip(self, chip: Chip, device: torch.device) -> "Runtime":
        from .runtime import runtime_for

        return runtime_for(chip, device)
