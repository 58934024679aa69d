"""Registers our sampler with SGLang, without importing either SGLang's sampler or ours."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_NAME = "portable"
_SAMPLER_MODULE = "sglang.srt.layers.sampler"


def register() -> None:
    """Add our backend to SGLang's choices. SGLang calls this in every process.

    Importing SGLang's sampler module would load much of the engine, so we wait until SGLang imports it.
    """
    from sglang.srt.arg_groups.choices import SAMPLING_BACKEND_CHOICES

    SAMPLING_BACKEND_CHOICES.add(_NAME)
    if _SAMPLER_MODULE in sys.modules:
        sys.modules[_SAMPLER_MODULE].register_sampler_backend(_NAME, _make_sampler)
    else:
        sys.meta_path.insert(0, _RegisterOnImport())


class _RegisterOnImport:
    """An import hook that registers our sampler as soon as SGLang's sampler module has loaded."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _SAMPLER_MODULE or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader  # No other module uses this loader object.
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            # An SGLang without this function refuses our backend by name, and its own backends still work.
            if hasattr(module, "register_sampler_backend"):
                module.register_sampler_backend(_NAME, _make_sampler)

        loader.exec_module = execute_and_register
        return spec


def _make_sampler() -> Any:
    from .start import make_sampler

    return make_sampler()
