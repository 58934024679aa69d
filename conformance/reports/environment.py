"""The machine and the software that a result came from."""

import contextlib
import os
import platform
import subprocess
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_LIBRARIES = (
    *(
        "portable-sampling",
        "numpy",
        "scipy",
        "numba",
        "triton",
        "triton-ascend",
        "triton-xpu",
    ),
    *("pytorch-triton-xpu", "triton-rocm", "pytorch-triton-rocm", "torch-npu", "intel-extension-for-pytorch"),
)


@dataclass(frozen=True, kw_only=True)
class Environment:
    #: As torch names it, such as "cuda:0".
    device: str
    #: The chip, such as "NVIDIA H100 80GB HBM3".
    device_name: str
    #: None on a CPU, and where the vendor's torch does not say.
    driver: str | None = None
    system: str
    #: Versions by name: Python, torch, Triton, vendor packages and every installed backend's package.
    libraries: dict[str, str] = field(default_factory=dict)


def capture(device: "torch.device") -> Environment:
    import torch

    libraries = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)
    for entry in metadata.entry_points(group="portable_sampling.backends"):
        if entry.dist is not None:
            libraries[entry.dist.name] = entry.dist.version
    libraries |= {name: str(v) for name in ("cuda", "hip", "xpu", "cann") if (v := getattr(torch.version, name, None))}

    name, driver = _processor() if device.type == "cpu" else device.type, None
    module = getattr(torch, device.type, None)
    if module is not None and hasattr(module, "get_device_properties"):
        properties = module.get_device_properties(device)
        name, driver = properties.name, getattr(properties, "driver_version", None) or _driver(device.type)
    system = f"{platform.system()} {platform.machine()}"
    return Environment(
        device=str(device), device_name=name, driver=driver and str(driver), system=system, libraries=libraries
    )


def _processor() -> str:
    return _setting(Path("/proc/cpuinfo"), "model name", ":") or platform.processor() or platform.machine()


def _driver(device_type: str) -> str | None:
    if device_type == "npu":
        root = Path(os.environ.get("ASCEND_DRIVER_PATH", "/usr/local/Ascend/driver"))
        return _setting(root / "version.info", "Version", "=")
    if device_type == "cuda":
        with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()[0]
        with contextlib.suppress(OSError):  # ROCm's devices are called "cuda" too.
            return Path("/sys/module/amdgpu/version").read_text().strip()
    return None


def _setting(path: Path, key: str, separator: str) -> str | None:
    with contextlib.suppress(OSError):
        for line in path.read_text(errors="replace").splitlines():
            name, _, value = line.partition(separator)
            if name.strip() == key:
                return value.strip()
    return None
