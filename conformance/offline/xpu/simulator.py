"""Executing the SPIR-V of Intel's Triton on Intel's OpenCL CPU runtime, with real work-groups and sub-groups."""

import ctypes
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE, Popen
from typing import TYPE_CHECKING, Any

import numpy as np

from ..tools import HOME, ToolError, cached

if TYPE_CHECKING:
    from ..mock_driver import Argument, Grid

# The runtime's optimizer now and then crashes on a kernel that it builds the next time, so it runs in another process.
_ATTEMPTS = 4

_HEADER_WORDS = 5
_OP_CAPABILITY, _KERNEL_ATTRIBUTES = 17, 5892
_OP_EXECUTION_MODE, _MAX_WORK_GROUP_SIZE = 16, 5893


@functools.cache
def _opencl() -> tuple[Any, Any, Any]:
    os.environ["OCL_ICD_VENDORS"] = str(HOME / "lib/libintelocl.so")  # The wheel's own .icd file has no real path.
    os.environ["PYOPENCL_NO_CACHE"] = "1"
    pyopencl = importlib.import_module("pyopencl")

    context = pyopencl.Context(pyopencl.get_platforms()[0].get_devices())
    return pyopencl, context, pyopencl.CommandQueue(context)


class Program:
    """One kernel, built for this CPU. Calling it runs a grid, directly on the tensors' memory."""

    def __init__(self, spirv: bytes, metadata: Any) -> None:
        cl, context, queue = _opencl()

        def build(folder: Path) -> None:
            (folder / "kernel.spv").write_bytes(_loadable(spirv))
            if not any(_built_apart(folder) for _ in range(_ATTEMPTS)):
                raise ToolError(f"Intel's CPU runtime cannot build {metadata.name}; its own words are on stderr")

        binary = cached("kernel.bin", build, spirv, queue.device.name, queue.device.driver_version).read_bytes()
        self._kernel = cl.Kernel(_build(cl.Program(context, [queue.device], [binary])), metadata.name)
        self._group = metadata.num_warps * metadata.threads_per_warp
        self._local = [cl.LocalMemory(metadata.shared)] if metadata.shared else []

    def __call__(self, grid: "Grid", arguments: "Sequence[Argument]") -> None:
        if all(grid):
            values = [_value(*argument) for argument in arguments] + self._local
            self._kernel(_opencl()[2], (grid[0] * self._group, *grid[1:]), (self._group, 1, 1), *values).wait()


def _build(program: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", _opencl()[0].CompilerWarning)  # It logs successful builds too.
        return program.build()


@functools.cache
def _builder() -> "Popen[str]":
    """This module as a process of its own, which ends with its input."""
    return Popen([sys.executable, "-m", __name__], stdin=PIPE, stdout=PIPE, text=True)


def _built_apart(folder: Path) -> bool:
    builder = _builder()
    assert builder.stdout is not None
    print(folder, file=builder.stdin, flush=True)
    if builder.stdout.readline():
        return True
    builder.communicate()
    _builder.cache_clear()
    return False


def _serve_builds() -> None:
    cl, context, _ = _opencl()
    for line in sys.stdin:
        folder = Path(line.removesuffix("\n"))
        program = _build(cl.Program(context, (folder / "kernel.spv").read_bytes()))
        (folder / "kernel.bin").write_bytes(program.binaries[0])
        print("built", flush=True)


def _value(kind: str, value: Any) -> object:
    if kind.startswith("*"):
        return _opencl()[0].SVM(ctypes.c_char.from_address(value.data_ptr())) if value.data_ptr() else None
    return np.dtype(f"{kind[0]}{max(int(kind.lstrip('iufp')) // 8, 1)}").type(value)


def _loadable(spirv: bytes) -> bytes:
    """The module without its hint of the largest work-group, which only Intel's GPU runtimes know."""
    words = np.frombuffer(spirv, np.uint32)
    keep, at = np.ones(len(words), bool), _HEADER_WORDS
    while at < len(words):
        length, opcode = int(words[at]) >> 16, int(words[at]) & 0xFFFF
        declares = opcode == _OP_CAPABILITY and words[at + 1] == _KERNEL_ATTRIBUTES
        hints = opcode == _OP_EXECUTION_MODE and words[at + 2] == _MAX_WORK_GROUP_SIZE
        keep[at : at + length] = not (declares or hints)
        at += length
    return words[keep].tobytes()


if __name__ == "__main__":
    _serve_builds()
