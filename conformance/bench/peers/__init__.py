"""The samplers that we are timed against. Each module has one, with its quickest routes to the same result."""

import contextlib
import importlib
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import Any

import torch

from ...harness.op_names import known_ops
from ..results import STEP
from ..routes import Route
from ..settings import DRAWS
from ..workload import Workload

#: By name: the module here, the distribution, and the type of device, if it runs on only one.
_PEERS = {
    "torch": ("plain", "torch", None),
    "numpy": ("numpy_rows", "numpy", "cpu"),
    "transformers": ("processors", "transformers", None),
    "llama.cpp": ("llama_chain", "llama.cpp", "cpu"),
    "vllm": ("vllm_kernels", "vllm", "cuda"),
    "flashinfer": ("flashinfer_kernels", "flashinfer-python", "cuda"),
}
NAMES = tuple(_PEERS)


class Peer:
    """A method that has an op's name yields the routes for that op; `step` is for the whole step.

    Any other method must be private: a name that no op has is refused.
    """

    name: str
    #: For one that is not a Python distribution.
    version: str | None = None
    #: False if torch does not see what it allocates, so that its memory cannot be measured.
    allocates_with_torch = True
    #: The settings besides `DRAWS` that its draw serves.
    rules: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        methods = [name for name, member in vars(cls).items() if callable(member) and not name.startswith("_")]
        known_ops(methods, also=("step", "routes"))

    def routes(self, workload: Workload) -> list[Route]:
        op = workload.case.op
        if op in ("sample", STEP) and workload.case.setting not in (*DRAWS, *self.rules):
            return []  # These are compared with our own draws.
        method: Callable[[Workload], Iterable[Route]] | None = getattr(self, "step" if op == STEP else op, None)
        return list(method(workload)) if method else []


def load(device: torch.device, names: Iterable[str] = NAMES) -> tuple[list[Peer], dict[str, str], dict[str, Exception]]:
    """The peers for this device that can be imported, their versions, and the errors of those that cannot."""
    peers, versions, errors = [], {}, {}
    for name in names:
        module, distribution, only_on = _PEERS[name]
        if only_on not in (None, device.type):
            continue
        try:
            found: Any = importlib.import_module(f"{__name__}.{module}")
            peers.append(found.PEER())
        except Exception as error:  # A peer's import can fail in any way.
            errors[name] = error
            continue
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[distribution] = peers[-1].version or metadata.version(distribution)
    return peers, versions, errors
