"""The selected ops for each device, which all adapters share."""

import functools

import torch

from ..registry.api import Ops, select


@functools.cache
def ops_for(device: torch.device) -> Ops:
    """Select the ops at first use, because a plugin loads before its process knows which device it will drive."""
    return select(device)
