"""Plain torch on any device: the default on a CPU, and every other backend's fallback."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import portable_sampling as ps

from ..collect import functions_in


class Eager(ps.Backend):
    name = "eager"
    priority = 0
    fuses = (*ps.Backend.fuses, "soft_cap", "top_p_over")
    traceable = True

    def implementations(self, device: torch.device) -> Mapping[str, Callable[..., Any]]:
        return functions_in(__name__)

    def proven(self, device: torch.device) -> bool:
        return device.type == "cpu"
