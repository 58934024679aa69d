"""Launch shapes, from a table by architecture. An entry that was never tuned leaves the plan's defaults."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

from portable_sampling.registry.tuning import Shape, Tuning

from ..collect import functions_in
from ..kernels.common.launch import Plan
from ..triton_builds import interpreting
from . import fused

_CHOICES = {
    "block_tiles": (8, 16, 32, 64, 128),
    "block_warps": (2, 4, 8),
    "row_tiles": (8, 16, 32, 64),
    "summary_chunk": (512, 1024, 2048),
    "row_warps": (4, 8, 16),
}


class GpuPlan(Plan):
    def implementations(self) -> dict[str, Callable[..., Any]]:
        """This package's own ops replace the shared ones."""
        return super().implementations() | {name: self.bind(own) for name, own in functions_in(__package__).items()}


def plan_for(device: torch.device) -> Plan:
    return _plan(device, tuning_for(device).shape())


def tuning_for(device: torch.device) -> Tuning:
    untuned = _plan(device, {})
    return Tuning(
        backend="cuda",
        architecture=_architecture(device),
        defaults={name: getattr(untuned, name) for name in _CHOICES},
        choices=_CHOICES,
        implementations=lambda shape: _plan(device, shape).implementations(),
        table=Path(__file__).with_name("launch_shapes.json"),
    )


def _plan(device: torch.device, shape: Shape) -> Plan:
    plan: Plan = GpuPlan(device=device, draw=fused.draw, cut=fused.cut)
    changes = dict[str, Any](shape)
    if interpreting():
        from ..kernels.common.interpreter import interpreted

        plan = interpreted(plan)
    elif device.type == "cuda" and torch.cuda.device_count() > 1:  # Triton launches on the current device.
        changes["guard"] = functools.partial(torch.cuda.device, device.index)
    return dataclasses.replace(plan, **changes)


def _architecture(device: torch.device) -> str:
    if interpreting():
        return "interpreter"
    if device.type != "cuda":  # The offline compiler's driver names the chip that it stands in for.
        target = triton.runtime.driver.active.get_current_target()
        return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)
    properties = torch.cuda.get_device_properties(device)
    return (
        str(properties.gcnArchName).partition(":")[0]
        if torch.version.hip
        else f"sm_{properties.major}{properties.minor}"
    )
