"""The ops' definitions as a backend. It is slow and exact, and is used only when asked for by name."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..ops import OPS, Op
from ..ops.nested import to_device
from ..stages.table import STAGES_BY_NAME
from .backend import Backend


class Reference(Backend):
    name = "reference"
    fuses = tuple(STAGES_BY_NAME)  # Its `sample` runs the whole table of stages.

    def implementations(self, device: torch.device) -> Mapping[str, Callable[..., Any]]:
        return {name: _through_host(op, device) for name, op in OPS.items()}

    def proven(self, device: torch.device) -> bool:
        return True


def _through_host(op: Op, device: torch.device) -> Callable[..., Any]:
    @functools.wraps(op.reference)
    def run(**given: Any) -> Any:
        on_host = to_device(given, "cpu")
        with torch.device("cpu"):  # Engines change the default device.
            result = op.reference(**on_host)
        for name in op.writes:
            if given.get(name) is not on_host.get(name):
                given[name].copy_(on_host[name])
        return to_device(result, device)

    return run
