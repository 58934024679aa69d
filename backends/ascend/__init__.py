"""Huawei's Ascend NPUs: Triton kernels where triton-ascend can compile them, and torch_npu's operators elsewhere."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from portable_sampling.registry.tuning import Shape, Tuning

from ..chip import Chip
from ..triton_backend import Functions, TritonBackend
from .chips import A2_VECTOR_CORES, has_triton, is_a2_or_a3
from .detection import npu, why_no_device

_NATIVE_CUTOFF = "native_cutoff"


class Ascend(TritonBackend):
    name = "ascend"
    priority = 50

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

    def _shared_tuning(self, device: torch.device) -> Tuning:
        """Where torch_npu has `npu_top_k_top_p`, the launch shape also says whether that finds the cutoffs."""
        kernels = super()._shared_tuning(device)
        if not self._has_native_cutoff(device):
            return kernels
        from .native_cutoff import with_native_cutoff

        def implementations(shape: Shape) -> Functions:
            functions = kernels.implementations({name: shape[name] for name in kernels.choices})
            return with_native_cutoff(functions, self.fuses) if shape[_NATIVE_CUTOFF] else functions

        return dataclasses.replace(
            kernels,
            defaults={**kernels.defaults, _NATIVE_CUTOFF: 0},
            choices={**kernels.choices, _NATIVE_CUTOFF: (0, 1)},
            implementations=implementations,
        )

    def _has_native_cutoff(self, device: torch.device) -> bool:
        is_supported = device.type == "npu" and is_a2_or_a3(npu().get_device_name(device))
        return is_supported and hasattr(torch.ops.npu, "npu_top_k_top_p")

    def notes(self, device: torch.device) -> Mapping[str, str]:
        if not (reason := self._why_torch(device)):
            is_native = self._has_native_cutoff(device) and self._shared_tuning(device).shape()[_NATIVE_CUTOFF]
            return {"apply_top_k_top_p": "with npu_top_k_top_p, as the launch shapes say"} if is_native else {}
        from .torch_route import route

        functions, native = route(npu().get_device_name(device))
        notes = {name: f"torch ops, with {native[name]}" if name in native else "torch ops" for name in functions}
        return notes | {"sample": type(reason)(f"torch ops, because {reason}")}

    def _why_torch(self, device: torch.device) -> str | None:
        if device.type != "npu":
            return None
        name = npu().get_device_name(device)
        return self._why_no_triton() if has_triton(name) else f"there is no Triton for {name}"
