"""Launch shapes, from the unified buffer's size and the number of vector cores, and what the compiler lacks."""

import dataclasses

import torch
import triton

from portable_sampling.ops.stream import TILE

from ..chip import Chip
from ..triton_builds import interpreting
from .chips import UNIFIED_BUFFER_BYTES, block_length

# How many float32 blocks the greediest kernel of each kind holds at once, double buffering included.
_LIVE_IN_A_PASS = 16
_LIVE_IN_A_ROW = 16
_LIVE_IN_A_DRAW = 32

_LENGTHS = ("block_tiles", "row_tiles", "summary_chunk")
_INTERPRETED_CORES = 3  # Few, so that the kernels' loops are exercised.


def chip_for(name: str, vector_cores: int, capacity: int = UNIFIED_BUFFER_BYTES) -> Chip:
    """One program for each core, since more would only queue. The manual says why each feature is off."""
    return Chip(
        architecture=name,
        block_tiles=block_length(_LIVE_IN_A_PASS, capacity) // TILE,
        row_tiles=block_length(_LIVE_IN_A_ROW, capacity) // TILE,
        summary_chunk=block_length(_LIVE_IN_A_DRAW, capacity),
        max_programs=vector_cores,
        simt=False,
        has_warps=False,
        vectorize=False,
        umulhi=False,
        join=False,
        atomic_or=False,
        div_rn=False,
        min_max=False,
        carried_addresses=False,
        options={},
    )


def chip_of(device: torch.device) -> Chip:
    """The budget gives the longest blocks, so only shorter ones are worth trying."""
    if interpreting():
        return chip_for("interpreter", _INTERPRETED_CORES)
    driver = triton.runtime.driver.active  # The mock driver answers the same questions.
    cores = driver.utils.get_device_properties(device.index)["num_vectorcore"]
    chip = chip_for(driver.get_current_target().arch, cores)
    choices = {name: (getattr(chip, name) // 2, getattr(chip, name)) for name in _LENGTHS}
    return dataclasses.replace(chip, choices=choices)
