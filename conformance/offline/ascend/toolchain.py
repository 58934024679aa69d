"""Huawei's compiler: triton-ascend lowers a kernel to linalg, and AscendNPU-IR plans its memory for a chip."""

import functools
import importlib.metadata
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from triton.backends import Backend, backends
from triton.backends.compiler import GPUTarget

from ..mock_driver import Argument, Compiled, MockDriver, Runner, Variant
from ..tools import ToolError, cached, run
from . import hivm
from .simulator import Program

# What triton-ascend passes for these chips.
_FEATURES = ("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile")
_PASS_CONSTANT = "TILES"  # Kernels that go through the whole vocabulary in blocks have this constant.
_PLANNED = "module.hivm.opt.mlir"

_ADAPTER_SECONDS = 60  # It needs under a second, but loops for ever on some kernels.
_STOCK = backends["ascend"].compiler.add_stages.__globals__  # That module is not in `sys.modules`.

CHIPS = ("Ascend910B4", "Ascend910_9391")


class _StopAtLinalg(backends["ascend"].compiler):  # type: ignore[misc]
    """triton-ascend, with the linalg IR as its binary. The stage that it leaves out needs CANN."""

    def add_stages(self, stages: dict[str, Any], options: Any) -> None:
        def keep(linalg: str, metadata: dict[str, Any]) -> bytes:
            linalg, _ = _STOCK["_parse_linalg_metadata"](linalg, metadata)
            return linalg.encode()

        super().add_stages(stages, options)
        stages["npubin"] = keep

    def hash(self) -> str:
        return f"linalg for {self.target}"


class Toolchain(MockDriver):
    stands_for = "npu"
    evidence = "simulated"
    chips = CHIPS

    def __init__(self) -> None:
        super().__init__()
        self.target = GPUTarget("npu", CHIPS[0], 0)  # The linalg IR is the same for the whole family.
        self.properties = {"max_shared_mem": 1, "num_aicore": 20, "num_vectorcore": 40}

    def install(self) -> None:
        backends["ascend"] = Backend(_StopAtLinalg, backends["ascend"].driver)
        _STOCK["subprocess"] = SimpleNamespace(run=functools.partial(subprocess.run, timeout=_ADAPTER_SECONDS))
        super().install()

    def arguments(self, source: Any, values: Sequence[Any]) -> list[Argument]:
        """This Triton passes the constants that it folded, such as None and 1, but not the `constexpr` ones."""
        named = zip(source.signature.items(), values, strict=True)
        return [(kind, value) for (name, kind), value in named if name not in source.constants]

    def runner(self, variant: Variant) -> Runner:
        kinds = {name: kind for name, kind in variant.source.signature.items() if name not in variant.source.constants}
        return Program(variant.kernel, variant.binary.decode(), list(kinds), list(kinds.values()))

    def compile_for(self, variant: Variant, chip: str) -> Compiled:
        planned = plan_memory(variant.binary, chip)
        figures = {"buffer_bytes": hivm.buffer_bytes(planned), "buffer_limit": hivm.buffer_limit(planned)}
        scalar = hivm.scalar_routines(planned)
        if longest := hivm.longest_scalar_loop(planned):
            scalar.append(f"a loop over {longest} elements")
        remark = f"on the scalar unit: {', '.join(scalar)}" if scalar else ""
        faults = ["takes a lock, which can hang a device, as `atomic_or` does"] if hivm.takes_a_lock(planned) else []
        if remark and _PASS_CONSTANT in variant.source.constants:
            faults.append(f"is a pass over the whole vocabulary, yet has work {remark}")
        return Compiled(figures, faults, remark)


def plan_memory(linalg: bytes, chip: str) -> str:
    """The kernel as HIVM, with every buffer placed."""
    package = importlib.metadata.distribution("ascendnpu-ir")

    def plan(folder: Path) -> None:
        (folder / "kernel.mlir").write_bytes(linalg)
        compiler = package.locate_file("ascendnpuir/bin/bishengir-compile")
        flags = f"--target={chip}", *(f"--enable-{feature}=true" for feature in _FEATURES), "--save-temps=."
        # With an empty PATH it always stops at `hivmc`, the closed last stage, so its exit status says nothing.
        log = run(compiler, "kernel.mlir", *flags, "-o", "kernel", cwd=folder, env={"PATH": ""}, check=False)
        if "Cannot find hivmc" in log and "External hivmc run fails" in log and (folder / _PLANNED).exists():
            return
        if overflow := re.search(r"ub overflow, requires (\d+) bits while (\d+) bits", log):
            needed, available = (int(bits) // 8 for bits in overflow.groups())
            raise ToolError(f"needs {needed} bytes of unified buffer, and there are {available}")
        errors = dict.fromkeys(re.findall(r"(?:error|ERROR): (.*)", log))
        raise ToolError("the compiler crashed" if "Stack dump" in log else ("; ".join(errors) or log.strip())[:1000])

    return cached(_PLANNED, plan, linalg, chip, package.version, *_FEATURES).read_text()


def toolchains() -> list[MockDriver]:
    return [Toolchain()]


def versions() -> dict[str, str]:
    return {"ascendnpu-ir": importlib.metadata.version("ascendnpu-ir")}
