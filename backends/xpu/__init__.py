"""Intel's GPUs, through `torch.xpu` and Intel's Triton."""

from collections.abc import Mapping

import torch

from ..chip import Chip
from ..triton_backend import TritonBackend
from .detection import load_extension, why_no_device
from .traits import chip_of


class Xpu(TritonBackend):
    name = "xpu"
    priority = 50
    fuses = ("mask", "logit_bias", "min_tokens", "penalties", "bad_words", "forced_tokens", "min_p", "top_k_top_p")

    device_type = "xpu"
    triton_compiler = "intel"
    triton_package = "triton-xpu"
    oldest_triton = (3, 3)
    _triton_with_torch = "2.7"

    def why_no_device(self) -> str | None:
        return why_no_device()

    def chip(self, device: torch.device) -> Chip:
        if device.type == "xpu":
            load_extension()
        return chip_of(device)

    def notes(self, device: torch.device) -> Mapping[str, str]:
        return {"sample": load_extension()} if device.type == "xpu" else {}
