"""Whether torch has an Intel GPU, and whether Intel's extension of torch is safe to import."""

import importlib

import torch

from portable_sampling.registry.errors import describe

from ..packages import installed, mismatch
from ..triton_builds import at_least

_EXTENSION = "intel_extension_for_pytorch"
_FIRST_TORCH_WITHOUT_EXTENSION = (2, 9)


def why_no_device() -> str | None:
    try:
        if torch.xpu.is_available():
            return None
    except Exception as error:
        return f"torch.xpu is broken ({describe(error)}): check Intel's GPU driver and the oneAPI runtime"
    if getattr(torch.version, "xpu", None) is None:
        reason = f"torch {torch.__version__} has no XPU support: install torch's xpu build"
    else:
        reason = "torch.xpu finds no device: see whether `xpu-smi discovery` or `clinfo` lists one"
    return f"{reason}; also, {wrong}" if (wrong := extension_problem()) else reason


def extension_problem() -> str | None:
    """Why an installed extension is not imported. Importing one that does not match torch ends the process."""
    if wrong := mismatch(_EXTENSION):
        ended = at_least(torch.__version__, *_FIRST_TORCH_WITHOUT_EXTENSION)
        return f"{wrong}: " + ("uninstall it, since torch.xpu needs none" if ended else "install the matching one")
    version = installed(_EXTENSION)
    if version is not None and "xpu" not in version:
        return f"{_EXTENSION} {version} is the build for CPUs"
    return None


def load_extension() -> str:
    """Imports the extension if it is installed and matches torch. Returns a note on the outcome, for `explain()`."""
    if wrong := extension_problem():
        return f"native torch.xpu; {wrong}"
    if (version := installed(_EXTENSION)) is None:
        return "native torch.xpu"
    try:
        importlib.import_module(_EXTENSION)
    except (Exception, SystemExit) as error:
        return f"native torch.xpu; {_EXTENSION} {version} fails to import: {describe(error)}"
    return f"torch.xpu with {_EXTENSION} {version}"
