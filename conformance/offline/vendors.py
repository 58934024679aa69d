"""Finding a vendor's toolchain. Each is the module `toolchain` of the package named after its backend.

That module has `toolchains()`, and `versions()` for the tools that a report would not otherwise name.
"""

import dataclasses
import importlib
from collections.abc import Collection
from types import ModuleType
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..reports.environment import Environment
from .tools import ToolError

if TYPE_CHECKING:
    from .mock_driver import MockDriver

VENDORS = ("ascend", "xpu", "cuda")


def _module_of(vendor: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__package__}.{vendor}.toolchain")
    except (ImportError, KeyError) as error:  # Triton's backends are a dict.
        raise UsageError(
            f"this Python does not have the {vendor} toolchain ({error!r}): "
            f"`make toolchain-{vendor}` puts one that does in .venvs/{vendor}"
        ) from None


def toolchains_of(vendor: str, chips: Collection[str] = ()) -> "list[MockDriver]":
    """The mock drivers for a vendor's chips, or for some of them."""
    toolchains: list[MockDriver] = _module_of(vendor).toolchains()
    known = [chip for toolchain in toolchains for chip in toolchain.chips]
    if unknown := [chip for chip in chips if chip not in known]:
        raise UsageError(f"there is no {vendor} chip {unknown[0]!r}. The chips are: {', '.join(known)}")
    for toolchain in toolchains:
        toolchain.chips = tuple(chip for chip in toolchain.chips if chip in (chips or known))
    return [toolchain for toolchain in toolchains if toolchain.chips]


def with_toolchain(environment: Environment, vendor: str) -> Environment:
    """The environment with the tools that were used, and without a Triton that the toolchain's own one hides."""
    libraries = {name: version for name, version in environment.libraries.items() if name != "triton"}
    return dataclasses.replace(environment, libraries=libraries | _module_of(vendor).versions())


def ascend() -> None:
    """For `check --setup`."""
    toolchains_of("ascend")[0].install()


def xpu() -> None:
    """For `check --setup`."""
    toolchains_of("xpu")[0].install()


def cuda() -> None:
    """For `check --setup`."""
    toolchains_of("cuda")[0].install()
    from .cuda import emulator

    try:
        emulator.library()
    except ToolError as error:
        raise UsageError(f"the PTX emulator needs a C++ compiler, and --compile-only does not: {error}") from None
