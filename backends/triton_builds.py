"""Which Triton is installed, and what its launches on CPU tensors would do.

NVIDIA's, Huawei's and Intel's builds all take the import name `triton`, so only what was imported can tell them apart.
"""

import dataclasses
import importlib
import os
import sys
from importlib import metadata
from typing import Any

from torch.torch_version import TorchVersion

from portable_sampling.registry.backend import Evidence
from portable_sampling.registry.errors import describe


@dataclasses.dataclass(frozen=True)
class Build:
    """A vendor's Triton: its key in `triton.backends`, its package, and the oldest release that we support."""

    compiler: str
    package: str
    oldest: tuple[int, int]
    #: The first torch that installs such a release, if torch installs it. That torch pins its Triton's version.
    with_torch: str | None = None

    @property
    def install_hint(self) -> str:
        if self.with_torch:
            return f"install torch {self.with_torch} or newer for this device, which brings its Triton on Linux"
        return f"pip install '{self.package}>={self.oldest[0]}.{self.oldest[1]}'"

    def problem(self) -> str | None:
        """Why the installed Triton cannot compile for this vendor, or None."""
        try:
            triton, compilers = importlib.import_module("triton"), importlib.import_module("triton.backends").backends
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "triton":
                return f"Triton is not installed: {self.install_hint}"
            return f"Triton fails to import ({describe(error)}): uninstall every build, then {self.install_hint}"
        if self.compiler not in compilers and not interpreting():
            return (
                f"this Triton compiles for {', '.join(sorted(compilers)) or 'nothing'}, not for {self.compiler}: "
                f"uninstall it, then {self.install_hint}"
            )
        if not at_least(triton.__version__, *self.oldest):
            return f"Triton {triton.__version__} is too old: {self.install_hint}"
        if interpreting() and not at_least(triton.__version__, 3, 7) and at_least(metadata.version("numpy"), 2, 4):
            return f"the interpreter of Triton {triton.__version__} needs an older NumPy: pip install 'numpy<2.4'"
        return None


def at_least(version: str, major: int, minor: int) -> bool:
    """Whether a package's version is that release or a later one. Its pre-releases count, such as 3.3.0b1 for 3.3."""
    return bool(TorchVersion(version) >= f"{major}.{minor}.dev0")


def mock_driver(*targets: str) -> Any:
    """Returns the active Triton driver if it is a mock driver for one of these targets, such as "npu", or else None.

    A mock driver's class has `evidence` and `stands_for`. This function imports nothing and starts no real driver.
    """
    drivers = getattr(sys.modules.get("triton.runtime"), "driver", None)
    held = vars(drivers).values() if drivers else ()
    return next((driver for driver in held if getattr(type(driver), "stands_for", None) in targets), None)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def cpu_evidence(*targets: str) -> Evidence | None:
    """The kind of evidence that a launch on CPU tensors would give, or None if such a launch cannot run."""
    if interpreting():
        return "interpreted"
    evidence: Evidence | None = getattr(mock_driver(*targets), "evidence", None)
    return evidence
