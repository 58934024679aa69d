"""Huawei's Ascend NPUs: Triton kernels where triton-ascend can compile them, and torch_npu's operators elsewhere."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from portable_sampling.registry.tuning import Tuning

from ..chip import Chip
from ..triton_backend import TritonBackend
from .chips import A2_VECTOR_CORES, has_triton
from .detection import npu, why_no_device


class Ascend(TritonBackend):
    name = "ascend"
    priority = 50
    fuses = ("mask", "logit_bias", "min_tokens", "penalties", "bad_words", "forced_tokens", "min_p", "top_k_top_p")

    device_type = "npu"
    triton_compiler = "ascend"
    triton_package = "triton-ascend"
    oldest_triton = (3, 2)

    def why_no_device(self) -> str | None:
        return why_no_device()

    def unavailable(self, device: torch.device) -> str | None:
        """A real device is available even without Triton, because it can use the torch route."""
        return self.why_no_device() if device.type == "npu" else super().unavailable(device)

    def chip(self, device: torch.device) -> Chip:
        from .traits import chip_for, chip_of

        return chip_for("interpreter", A2_VECTOR_CORES) if self._interprets_device_shapes else chip_of(device)

    def implementations(self, device: torch.device) -> Mapping[str, Callable[..., Any]]:
        if not self._why_torch(device):
            return super().implementations(device)
        from .torch_route import route

        return route(npu().get_device_name(device))[0]

    def tuning(self, device: torch.device) -> Tuning | None:
        return None if self._why_torch(device) else super().tuning(device)

    def notes(self, device: torch.device) -> Mapping[str, str]:
        if not (reason := self._why_torch(device)):
            return {}
        from .torch_route import route

        functions, native = route(npu().get_device_name(device))
        notes = {name: f"torch ops, with {native[name]}" if name in native else "torch ops" for name in functions}
        return notes | {"sample": type(reason)(f"torch ops, because {reason}")}

    def _why_torch(self, device: torch.device) -> str | None:
        if device.type != "npu":
            return None
        name = npu().get_device_name(device)
        return self._why_no_triton() if has_triton(name) else f"there is no Triton for {name}"
