"""Which Triton is installed, and what its launches on CPU tensors would do.

NVIDIA's, Huawei's and Intel's builds all take the import name `triton`, so only what was imported can tell them apart.
"""

import dataclasses
import importlib
import os
import re
import sys
from importlib import metadata
from typing import Any

from portable_sampling.registry.backend import Evidence
from portable_sampling.registry.errors import describe


@dataclasses.dataclass(frozen=True)
class Build:
    """A vendor's Triton: its key in `triton.backends`, the package that has it, and the oldest release we support."""

    compiler: str
    package: str
    oldest: tuple[int, int]
    #: The first torch that brings such a release, if torch does. Its Triton is pinned, and must not be replaced alone.
    with_torch: str | None = None

    @property
    def cure(self) -> str:
        if self.with_torch:
            return f"install torch {self.with_torch} or newer for this device, which brings its Triton on Linux"
        return f"pip install '{self.package}>={self.oldest[0]}.{self.oldest[1]}'"

    def problem(self) -> str | None:
        """Why the installed Triton cannot compile for this vendor, or None."""
        try:
            triton, compilers = importlib.import_module("triton"), importlib.import_module("triton.backends").backends
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "triton":
                return f"Triton is not installed: {self.cure}"
            return f"Triton fails to import ({describe(error)}): uninstall every build, then {self.cure}"
        if self.compiler not in compilers and not interpreting():
            return (
                f"this Triton compiles for {', '.join(sorted(compilers)) or 'nothing'}, not for {self.compiler}: "
                f"uninstall it, then {self.cure}"
            )
        if release(triton.__version__) < self.oldest:
            return f"Triton {triton.__version__} is too old: {self.cure}"
        if interpreting() and release(triton.__version__) <= (3, 6) and release(metadata.version("numpy")) >= (2, 4):
            return f"the interpreter of Triton {triton.__version__} needs an older NumPy: pip install 'numpy<2.4'"
        return None


def release(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def mock_driver(*targets: str) -> Any:
    """The active Triton driver, if it is a mock driver for one of these targets, such as "npu". Else None.

    Its class has `evidence` and `stands_for`. Asking imports nothing and starts no real driver.
    """
    drivers = getattr(sys.modules.get("triton.runtime"), "driver", None)
    held = vars(drivers).values() if drivers else ()
    return next((driver for driver in held if getattr(type(driver), "stands_for", None) in targets), None)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def cpu_evidence(*targets: str) -> Evidence | None:
    """What a launch on CPU tensors would show, or None if it cannot run."""
    if interpreting():
        return "interpreted"
    evidence: Evidence | None = getattr(mock_driver(*targets), "evidence", None)
    return evidence
