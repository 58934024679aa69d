"""A GPU's runtime: the default traits, the launch shapes worth tuning, and this package's own kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton

from ..chip import Chip, traits_of
from ..collect import functions_in
from ..kernels.common.launch import Kernel, Runtime
from ..kernels.sample.draw import _draw as shared_draw
from ..triton_builds import at_least, interpreting
from . import fused, logprobs, summary

_CHOICES = {
    "block_tiles": (8, 16, 32, 64, 128),
    "block_warps": (2, 4, 8),
    "row_tiles": (8, 16, 32, 64),
    "summary_chunk": (512, 1024, 2048),
    "row_warps": (4, 8, 16),
}
_ROOMY_REGISTERS, _REGISTERS_PER_PROGRAM = 168, 2**16
_SPILL_BEFORE_3_7 = "_emit", "_score", "_choose", "_fill_tables"


class GpuRuntime(Runtime):
    reads_own_stores = True

    def implementations(self) -> dict[str, Callable[..., Any]]:
        """This package's own ops replace the shared ones."""
        return super().implementations() | {name: self.bind(own) for name, own in functions_in(__package__).items()}

    def options_for(self, kernel: Kernel, warps: int) -> Mapping[str, Any]:
        """The assembler spills in some kernels, to save registers, unless it is told how many to use."""
        options = super().options_for(kernel, warps)
        spills_before_3_7 = kernel.name in _SPILL_BEFORE_3_7 and not at_least(triton.__version__, 3, 7)
        if self.architecture.startswith("sm_") and (kernel is shared_draw or spills_before_3_7):
            return {**options, "maxnreg": min(_ROOMY_REGISTERS, _REGISTERS_PER_PROGRAM // (32 * warps))}
        return options


def chip_of(device: torch.device) -> Chip:
    return Chip(architecture=_architecture(device), choices=_CHOICES)


def runtime_for(chip: Chip, device: torch.device) -> Runtime:
    own: dict[str, Any] = {"summarize": summary.summarize, "cut_and_draw": fused.cut_and_draw}
    return GpuRuntime(**traits_of(chip), **own, device=device, raw_scorer=logprobs)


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
