"""Intel's compilers: its Triton lowers a kernel to SPIR-V, and `ocloc` builds that for a GPU."""

import functools
import importlib.metadata
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from triton.backends import Backend, backends
from triton.backends.compiler import GPUTarget

from ..mock_driver import Compiled, MockDriver, Runner, Variant
from ..tools import HOME, ToolError, cached, run
from .simulator import Program

CHIPS = ("pvc", "dg2")  # Data Center GPU Max, and Arc A-series.

# The limits that both chips share, under the names that `torch.xpu.get_device_properties` gives them.
_DEVICE = {
    "sub_group_sizes": [16, 32],
    "max_work_group_size": 1024,
    "max_num_sub_groups": 64,
    "gpu_subslice_count": 32,
    "has_fp64": False,
    "has_bfloat16_conversions": False,
}
_LOCAL_BYTES = 64 * 1024


class _WithoutSycl(backends["intel"].compiler):  # type: ignore[misc]
    """Intel's compiler, less the SYCL program that it builds only to learn the GPU's name."""

    def __init__(self, target: Any) -> None:
        self.target, self.binary_ext, self.device_arch = target, "spv", None
        self.properties = self.parse_target(target.arch)


class Toolchain(MockDriver):
    stands_for = "xpu"
    evidence = "simulated"
    chips = CHIPS

    def __init__(self) -> None:
        super().__init__()
        self.target = GPUTarget("xpu", _DEVICE, 32)
        self.properties = {"max_shared_mem": _LOCAL_BYTES}

    def install(self) -> None:
        backends["intel"] = Backend(_WithoutSycl, backends["intel"].driver)
        os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")  # Equal code is then equal content, and is built once.
        super().install()

    def runner(self, variant: Variant) -> Runner:
        return Program(variant.binary, variant.metadata)

    def compile_for(self, variant: Variant, chip: str) -> Compiled:
        spilled = spill_bytes(variant.binary, chip, variant.metadata.build_flags)
        figures = {"spills": spilled, "buffer_bytes": variant.metadata.shared, "buffer_limit": _LOCAL_BYTES}
        return Compiled(figures, [f"spills {spilled} bytes a thread"] if spilled else [])


def _ocloc(folder: Path, *arguments: str) -> None:
    """The toolchain's own copy if it has one. It leaves its listings in the folder."""
    unpacked = HOME / "ocloc/usr"
    env = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    if unpacked.exists():
        env["LD_LIBRARY_PATH"] = str(unpacked / "lib/x86_64-linux-gnu")
    run(shutil.which("ocloc", path=unpacked / "bin") or "ocloc", *arguments, cwd=folder, env=env)


def spill_bytes(spirv: bytes, chip: str, flags: str) -> int:
    """Build machine code for the chip. The compiler prints nothing about spills, so read its assembly listing."""

    def build(folder: Path) -> None:
        (folder / "kernel.spv").write_bytes(spirv)
        _ocloc(folder, "compile", "-spirv_input", "-file", "kernel.spv", "-device", chip, "-options", flags)
        listing = "\n".join(path.read_text() for path in folder.glob("*.asm"))
        if not listing:
            raise ToolError("ocloc wrote no machine code")
        (folder / "spills.txt").write_text(
            " ".join(["0", *re.findall(r"^//\.spill size (\d+)", listing, re.MULTILINE)])
        )

    return max(map(int, cached("spills.txt", build, spirv, chip, flags, *versions().values()).read_text().split()))


def toolchains() -> list[MockDriver]:
    return [Toolchain()]


@functools.cache
def versions() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        _ocloc(Path(folder), "query", "OCL_DRIVER_VERSION")
        driver = Path(folder, "OCL_DRIVER_VERSION").read_text().strip("\0\n")
    return {"ocloc": driver, "intel-opencl-rt": importlib.metadata.version("intel-opencl-rt")}
