"""Whether torch has an Ascend device, and what is missing if not. Nothing here imports torch_npu."""

import os
from typing import Any

import torch

from portable_sampling.registry.errors import describe

from ..packages import installed, mismatch


def npu() -> Any:
    """Returns `torch.npu`, or None if torch_npu has not been loaded."""
    return getattr(torch, "npu", None)


def why_no_device() -> str | None:
    if npu() is not None:
        try:
            return None if npu().is_available() else "torch_npu finds no device: see whether `npu-smi info` lists one"
        except Exception as error:
            return f"torch_npu is broken ({describe(error)}): check that it, CANN and the driver are matching releases"
    if (version := installed("torch_npu")) is None:
        return "torch_npu is not installed: install CANN, then the torch_npu of this torch's release"
    if wrong := mismatch("torch_npu"):
        return f"{wrong}: install the one with the same first two numbers"
    if not {"ASCEND_HOME_PATH", "ASCEND_OPP_PATH"} & os.environ.keys():
        return f"torch_npu {version} is installed, but CANN is not set up: install it and source its set_env.sh"
    return f"torch_npu {version} is not loaded: import it first, or unset TORCH_DEVICE_BACKEND_AUTOLOAD"
