"""NVIDIA's and AMD's compilers, which come with Triton. What they make for sm_90 runs on the emulator."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from portable_sampling.registry.backend import Evidence

from ..mock_driver import Argument, Compiled, Grid, MockDriver, Runner, Variant
from ..tools import cached, run
from .emulator import Cost, Emulator

_TARGETS = {"sm_90": ("cuda", 90, 32), "sm_80": ("cuda", 80, 32), "gfx942": ("hip", "gfx942", 64)}
_SHARED_BYTES = {"sm_90": 227 * 1024, "sm_80": 163 * 1024, "gfx942": 64 * 1024}
_EMULATED = _MUST_NOT_SPILL = "sm_90"
_MAX_THREADS = 1024


class Toolchain(MockDriver):
    stands_for = "cuda"
    evidence: ClassVar[Evidence] = "compiled"

    def __init__(self, chip: str = "sm_90") -> None:
        super().__init__()
        self.chips = (chip,)  # Triton's own stages depend on the chip, so one mock driver serves one.
        self.target = GPUTarget(*_TARGETS[chip])
        self.properties = {"max_shared_mem": _SHARED_BYTES[chip], "multiprocessor_count": 132}

    def load_binary(self, name: str, binary: bytes, *unused: object) -> tuple[object, ...]:
        return *super().load_binary(name, binary), _MAX_THREADS

    def unload_module(self, module: object) -> None:
        pass

    def compile_for(self, variant: Variant, chip: str) -> Compiled:
        registers, spilled = (
            _amd_usage(variant.binary) if self.target.backend == "hip" else _nvidia_usage(variant.binary)
        )
        faults = [f"spills {spilled} bytes a thread"] if spilled and chip == _MUST_NOT_SPILL else []
        shared = {"buffer_bytes": variant.metadata.shared, "buffer_limit": _SHARED_BYTES[chip]}
        return Compiled({"registers": registers, "spills": spilled, **shared}, faults)


class Emulated(Toolchain):
    """sm_90, where launches also run."""

    evidence = "simulated"

    def __init__(self) -> None:
        super().__init__(_EMULATED)
        #: Set it to a list to have each launch's cost added to it.
        self.costs: list[tuple[Variant, Cost]] | None = None

    def runner(self, variant: Variant) -> Runner:
        metadata = variant.metadata
        emulator = Emulator(metadata.name, ptx_of(variant), metadata.num_warps, metadata.shared)

        def launch(grid: Grid, arguments: Sequence[Argument]) -> None:
            cost = emulator.run(grid, arguments)
            if self.costs is not None:
                self.costs.append((variant, cost))

        return launch


def ptx_of(variant: Variant) -> str:
    return Path(get_cache_manager(variant.metadata.hash).get_file(f"{variant.metadata.name}.ptx")).read_text()


def _nvidia_usage(cubin: bytes) -> tuple[int, int]:
    def dump(folder: Path) -> None:
        (folder / "kernel.cubin").write_bytes(cubin)
        tool = triton.knobs.nvidia.cuobjdump.path
        (folder / "usage.txt").write_text(run(tool, "--dump-resource-usage", "kernel.cubin", cwd=folder))

    usage = dict(re.findall(r"(\w+):(\d+)", cached("usage.txt", dump, cubin).read_text()))
    return int(usage["REG"]), int(usage["STACK"])


def _amd_usage(code_object: bytes) -> tuple[int, int]:
    """From the code object's MessagePack note, where a number follows its key."""

    def number(key: bytes) -> int:
        at = code_object.index(key) + len(key)
        width = {0xCC: 1, 0xCD: 2, 0xCE: 4}.get(code_object[at])
        return int.from_bytes(code_object[at + 1 : at + 1 + width], "big") if width else code_object[at]

    return number(b".vgpr_count"), number(b".private_segment_fixed_size")


def toolchains() -> list[MockDriver]:
    return [Emulated() if chip == _EMULATED else Toolchain(chip) for chip in _TARGETS]


def versions() -> dict[str, str]:
    return {"triton": triton.__version__}
