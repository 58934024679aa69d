"""The SGLang plugin. It only adds a choice: nothing more loads until `--sampling-backend portable` picks it."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

NAME = "portable"
_SAMPLER_MODULE = "sglang.srt.layers.sampler"


def register() -> None:
    """SGLang calls this in every process. Its sampler module loads much of the engine, so we do not import it."""
    from sglang.srt.arg_groups.choices import SAMPLING_BACKEND_CHOICES

    SAMPLING_BACKEND_CHOICES.add(NAME)
    if _SAMPLER_MODULE in sys.modules:
        sys.modules[_SAMPLER_MODULE].register_sampler_backend(NAME, _make_sampler)
    else:
        sys.meta_path.insert(0, _RegisterOnImport())


class _RegisterOnImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _SAMPLER_MODULE or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader  # Made for this module alone.
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if hasattr(module, "register_sampler_backend"):  # If not, SGLang refuses our name and is otherwise whole.
                module.register_sampler_backend(NAME, _make_sampler)

        loader.exec_module = execute_and_register
        return spec


def _make_sampler() -> Any:
    from .start import make_sampler

    return make_sampler()
