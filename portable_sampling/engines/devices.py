"""One selection per device, shared by the adapters."""

import functools

import torch

from ..registry.selection import Ops, select


@functools.cache
def ops_for(device: torch.device) -> Ops:
    """Chosen at first use: a plugin loads before its process knows which device it will drive."""
    return select(device)
