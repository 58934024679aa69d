"""Triton kernels for NVIDIA GPUs, and for AMD GPUs under ROCm."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from portable_sampling import Backend
from portable_sampling.ops.state import STATE_FIELDS
from portable_sampling.registry.backend import Evidence
from portable_sampling.registry.tuning import Tuning

from ..triton_builds import Build, cpu_evidence


class Cuda(Backend):
    name = "cuda"
    priority = 50
    state_fields = STATE_FIELDS

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cuda" and not (device.type == "cpu" and cpu_evidence("cuda")):
            return "it needs a CUDA or ROCm device, or TRITON_INTERPRET=1 to interpret its kernels on a CPU"
        return Build("amd" if torch.version.hip else "nvidia", "triton", (3, 6)).problem()

    def implementations(self, device: torch.device) -> Mapping[str, Callable[..., Any]]:
        from .plans import plan_for

        return plan_for(device).implementations()

    def tuning(self, device: torch.device) -> Tuning:
        from .plans import tuning_for

        return tuning_for(device)

    def evidence(self, device: torch.device) -> Evidence:
        return cpu_evidence("cuda") or "device"
