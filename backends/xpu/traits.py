"""Launch shapes, from the device's limits on sub-groups and work-groups."""

import dataclasses
import importlib
from collections.abc import Collection

import torch

from portable_sampling.ops.stream import TILE

from ..chip import Chip
from ..triton_builds import interpreting, mock_driver

# A thread's registers hold 64 floats for each work-item at this width on DG2, and half that at 32, which spills.
_SUB_GROUP = 16
# Work-items, and the tokens that each holds at once: in a pass over the vocabulary, and in a kernel that takes a row.
_BLOCK_ITEMS, _BLOCK_SHARE = 256, 4
_ROW_ITEMS, _ROW_SHARE = 512, 2


@dataclasses.dataclass(frozen=True)
class Limits:
    """Named as `torch.xpu.get_device_properties` names them."""

    sub_group_sizes: Collection[int] = (16, 32)
    max_work_group_size: int = 1024
    max_num_sub_groups: int = 64


def limits_of(device: torch.device) -> Limits:
    names = [field.name for field in dataclasses.fields(Limits)]
    if device.type != "xpu":
        return Limits(*(mock_driver("xpu").target.arch[name] for name in names))
    properties = torch.xpu.get_device_properties(device)
    return Limits(*(getattr(properties, name) for name in names))


def width_option() -> str:
    """The launch option that sets the sub-group's size. Its name depends on the release of Intel's Triton."""
    options = importlib.import_module("triton.backends.intel.compiler").XPUOptions
    return "threads_per_warp" if hasattr(options, "threads_per_warp") else "warp_size"


def chip_for(name: str, limits: Limits, option: str) -> Chip:
    """`option` is the `width_option`. A device with smaller work-groups gets shorter blocks, not fuller registers."""
    width = min(limits.sub_group_sizes, key=lambda size: abs(size - _SUB_GROUP))
    most = min(limits.max_work_group_size, limits.max_num_sub_groups * width)
    block_items, row_items = (1 << (min(wanted, most).bit_length() - 1) for wanted in (_BLOCK_ITEMS, _ROW_ITEMS))
    return Chip(
        architecture=name,
        block_tiles=max(block_items * _BLOCK_SHARE // TILE, 4),  # A summary is written four tiles at a time.
        block_warps=block_items // width,
        row_tiles=row_items * _ROW_SHARE // TILE,
        row_warps=row_items // width,
        summary_chunk=row_items * _ROW_SHARE,
        max_programs=(2**31 - 1) // max(block_items, row_items),  # A launch counts work-items in 32 bits.
        options={"enable_fp_fusion": False, option: width},
        # Triton renamed the mode with twice the registers in the release in which it renamed the width.
        roomy_options={"grf_mode": "large" if option == "threads_per_warp" else "256"},
    )


def chip_of(device: torch.device) -> Chip:
    """Longer blocks may spill, but a newer GPU or driver may well have room for them."""
    if interpreting():
        return chip_for("interpreter", Limits(), "warp_size")
    name = torch.xpu.get_device_name(device) if device.type == "xpu" else "stand-in"
    chip = chip_for(name, limits_of(device), width_option())
    choices = {field: [getattr(chip, field) * n for n in (1, 2, 4)] for field in ("block_tiles", "row_tiles")}
    choices |= {field: [max(getattr(chip, field) // n, 1) for n in (2, 1)] for field in ("block_warps", "row_warps")}
    return dataclasses.replace(chip, choices=choices)
