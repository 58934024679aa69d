"""Intel's GPUs, through `torch.xpu` and Intel's Triton."""

import os
from collections.abc import Mapping

import torch

from portable_sampling.registry.errors import InstallHint

from ..chip import Chip
from ..triton_backend import TritonBackend
from ..triton_builds import at_least
from .detection import load_extension, why_no_device
from .traits import chip_of


class Xpu(TritonBackend):
    name = "xpu"
    priority = 50

    device_type = "xpu"
    triton_compiler = "intel"
    triton_package = "triton-xpu"
    oldest_triton = (3, 3)
    _triton_with_torch = "2.7"

    def why_no_device(self) -> str | None:
        return why_no_device()

    def unavailable(self, device: torch.device) -> str | None:
        if (reason := super().unavailable(device)) or device.type != "xpu":
            return reason
        return _why_wrong_card(device) or _why_fast_math()

    def chip(self, device: torch.device) -> Chip:
        if device.type == "xpu":
            load_extension()
        return chip_of(device)

    def notes(self, device: torch.device) -> Mapping[str, str]:
        return {"sample": load_extension()} if device.type == "xpu" else {}


def _why_wrong_card(device: torch.device) -> str | None:
    """Intel's Triton 3.3 loads every kernel on card 0, and then launches it on the current card's queue."""
    import triton

    if at_least(triton.__version__, 3, 4):
        return None
    index = torch.xpu.current_device() if device.index is None else device.index
    if index == 0:
        return None
    return InstallHint(
        f"Triton {triton.__version__} builds kernels only for xpu:0: install torch 2.8 or newer for this device, "
        f"or set ZE_AFFINITY_MASK so that the process sees only this card"
    )


def _why_fast_math() -> str | None:
    """Fast math lets the compiler assume that no value is infinite, but a banned token's logit is -inf."""
    import triton

    # Since Triton 3.8, the setting also follows TORCHINDUCTOR_USE_FAST_MATH.
    knobs = getattr(getattr(triton, "knobs", None), "intel", None)
    is_requested = os.environ.get("TRITON_INTEL_FAST_MATH", "").lower() in ("1", "true", "on")
    if not getattr(knobs, "fast_math", is_requested):
        return None
    return InstallHint("fast math is on, and it would break the kernels' infinities: set TRITON_INTEL_FAST_MATH=0")
