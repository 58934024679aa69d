"""Native code for a CPU, which Numba compiles on first use."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from portable_sampling import Backend
from portable_sampling.registry.errors import describe

from ..collect import functions_in
from ..triton_builds import at_least

_OLDEST_NUMBA, _FIRST_UNTESTED = (0, 65), (0, 69)
_INSTALL = "install this package's `cpu` extra, or pip install 'numba>={}.{}'".format(*_OLDEST_NUMBA)


class Cpu(Backend):
    name = "cpu"
    priority = 1  # This is just above `eager`, so that a vendor's backend for a CPU wins.
    fuses = (
        *Backend.fuses,
        "soft_cap",
        *("penalty_window", "dry", "no_repeat_ngram"),
        *("top_n_sigma", "top_p_over", "typical_p", "xtc", "temperature_last"),
    )

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return "it runs on a CPU only"
        try:
            numba = importlib.import_module("numba")
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "numba":
                return f"Numba is not installed: {_INSTALL}"
            return f"Numba fails to import ({describe(error)}): {_INSTALL}"
        if not at_least(numba.__version__, *_OLDEST_NUMBA):
            return f"Numba {numba.__version__} is too old: {_INSTALL}"
        if numba.config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set, and its kernels cannot run as Python"
        return None

    def implementations(self, device: torch.device) -> Mapping[str, Callable[..., Any]]:
        return functions_in(f"{__name__}.ops")

    def proven(self, device: torch.device) -> bool:
        """The kernels use Numba's internals, so on a later release an op that fails gives way to `eager`'s."""
        return not at_least(importlib.import_module("numba").__version__, *_FIRST_UNTESTED)
