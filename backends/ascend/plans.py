"""Launch shapes, from the unified buffer's size and the number of vector cores."""

import dataclasses
import functools

import torch
import triton

from portable_sampling.ops.stream import TILE
from portable_sampling.registry.tuning import Tuning

from ..kernels.common.launch import Plan
from ..kernels.sample import direct
from ..triton_builds import interpreting
from .chips import UNIFIED_BUFFER_BYTES, block_length
from .detection import npu

# How many float32 blocks the greediest kernel of each kind holds at once, double buffering included.
_LIVE_IN_A_PASS = 16
_LIVE_IN_A_ROW = 16
_LIVE_IN_A_DRAW = 32

_LENGTHS = ("block_tiles", "row_tiles", "summary_chunk")
_INTERPRETED_CORES = 3  # Few, so that the kernels' loops are exercised.


def plan_for(device: torch.device, vector_cores: int, capacity: int = UNIFIED_BUFFER_BYTES) -> Plan:
    """One program for each core, since more would only queue. Their loops share out the jobs."""
    return Plan(
        device=device,
        draw=direct.draw,
        cut=direct.cut,
        block_tiles=block_length(_LIVE_IN_A_PASS, capacity) // TILE,
        row_tiles=block_length(_LIVE_IN_A_ROW, capacity) // TILE,
        summary_chunk=block_length(_LIVE_IN_A_DRAW, capacity),
        group=32,
        search_group=32,
        max_programs=vector_cores,
        unsigned_multiply=False,
        atomic_or=False,
        has_warps=False,
        vectorize=False,
        options={},
    )


def tuning_for(device: torch.device) -> Tuning:
    """The budget gives the longest blocks, so only shorter ones are worth trying."""
    if interpreting():
        from ..kernels.common.interpreter import interpreted

        return interpreted(plan_for(device, _INTERPRETED_CORES)).tuning("ascend", "interpreter", {})
    driver = triton.runtime.driver.active  # The offline stand-in answers the same questions.
    plan = plan_for(device, driver.utils.get_device_properties(device.index)["num_vectorcore"])
    if device.type == "npu" and npu().device_count() > 1:  # Triton launches on the current device.
        plan = dataclasses.replace(plan, guard=functools.partial(npu().device, device.index))
    choices = {name: (getattr(plan, name) // 2, getattr(plan, name)) for name in _LENGTHS}
    return plan.tuning("ascend", driver.get_current_target().arch, choices)
