"""Registers our sampler with SGLang, without importing either SGLang's sampler or ours."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ..patching import call_after
from .arguments import NAME, allow_block_verification, allow_watermark

_SAMPLER_MODULE = "sglang.srt.layers.sampler"


def register() -> None:
    """Add our backend to SGLang's choices. SGLang calls this in every process.

    Importing SGLang's sampler module would load much of the engine, so we wait until SGLang imports it.
    """
    from sglang.srt.arg_groups.choices import SAMPLING_BACKEND_CHOICES
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    SAMPLING_BACKEND_CHOICES.add(NAME)
    _after_import(_SAMPLER_MODULE, _register_sampler)
    _after_import("sglang.srt.arg_groups.validation_hook", allow_watermark)
    register_resolution_hook("handle_speculative_decoding")(allow_block_verification)


def _after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, action))


class _ImportHook:
    """Calls `action` with the module of this name, as soon as that has loaded."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        call_after(spec.loader, "exec_module", self._action)  # No other module uses this loader object.
        return spec


def _register_sampler(module: ModuleType) -> None:
    # An SGLang without this function refuses our backend by name, and its own backends still work.
    if hasattr(module, "register_sampler_backend"):
        module.register_sampler_backend(NAME, _make_sampler)


def _make_sampler() -> Any:
    from .start import make_sampler

    return make_sampler()
