"""Executing triton-ascend's linalg IR on the CPU, with every access to global memory checked.

The adapter that writes this IR drops some masks: it loads every lane of a masked gather, and turns a store under a
data-dependent mask into a rewrite of the whole block. So the checks are of bounds, and of two programs storing to
one place.
"""

import ctypes
import functools
import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..mock_driver import Argument, Grid, MemoryFault
from ..tools import HOME, ToolError, cached, native, run

_MLIR = HOME / "mlir"
_LOWERING = (
    *("convert-elementwise-to-linalg", "linalg-generalize-named-ops", "empty-tensor-to-alloc-tensor"),
    "one-shot-bufferize=allow-return-allocs-from-loops=true",
    *("buffer-deallocation-pipeline", "convert-bufferization-to-memref", "convert-linalg-to-loops"),
    *("expand-strided-metadata", "lower-affine", "convert-scf-to-cf", "convert-math-to-llvm", "convert-math-to-libm"),
    *("convert-to-llvm", "reconcile-unrealized-casts"),
)
_READ, _WRITE, _ATOMIC = range(3)
_OUT_OF_BOUNDS = 1
_MEMREF = r"memref<(?:[^<>]|<[^<>]*>)*>"
_RANK = 3


@functools.cache
def _runtime() -> Path:
    return native(Path(__file__).with_name("runtime.c"), "runtime.o", "-c")


class Program:
    """One kernel, built for this CPU. Calling it runs a grid."""

    def __init__(self, name: str, linalg: str, parameters: Sequence[str], kinds: Sequence[str]) -> None:
        def build(folder: Path) -> None:
            (folder / "kernel.mlir").write_text(checked)
            (folder / "entry.c").write_text(_entry(kinds))
            passes = (f"--{name}" for name in _LOWERING)
            run(
                _MLIR / "bin/mlir-opt",
                "kernel.mlir",
                "--mlir-disable-threading",
                *passes,
                "-o",
                "llvm.mlir",
                cwd=folder,
            )
            run(_MLIR / "bin/mlir-translate", "--mlir-to-llvmir", "llvm.mlir", "-o", "kernel.ll", cwd=folder)
            run(_MLIR / "bin/llc", "-O1", "--filetype=obj", "--relocation-model=pic", "kernel.ll", cwd=folder)
            casts = next(_MLIR.glob("lib/libmlir_float16_utils.so*"))
            inputs = "kernel.o", "entry.c", runtime, casts, "-lm"
            run(
                "cc",
                "-shared",
                "-fPIC",
                *inputs,
                f"-Wl,-Bsymbolic,-rpath,{casts.parent}",
                "-o",
                "kernel.so",
                cwd=folder,
            )

        if routines := re.findall(r"func\.func private @(\w+)", linalg):
            raise ToolError(f"{name} calls {', '.join(routines)}, which only the closed part of the compiler has")
        self.name, self.parameters = name, parameters
        checked = "\n".join(_with_checks(linalg.replace(f"@{name}(", "@kernel(", 1)))
        runtime = _runtime()
        self._launch = ctypes.CDLL(str(cached("kernel.so", build, checked, runtime.name, *kinds, *_LOWERING))).launch

    def __call__(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        words, names = [], []
        regions: list[tuple[int, ...]] = []  # As `Region` in the C file.
        firsts: dict[int, int] = {}
        for name, (kind, value) in zip(self.parameters, arguments, strict=True):
            if kind.startswith("*"):
                storage = value.untyped_storage()
                first = firsts.setdefault(storage.data_ptr(), len(regions))
                regions.append((value.data_ptr(), storage.data_ptr(), storage.nbytes(), first, 0))
                names.append(name)
                value = value.data_ptr()
            words.append(struct.pack("f4x", value) if kind == "fp32" else struct.pack("Q", value % 2**64))
        table, fault = np.array(regions, np.int64), np.zeros(5, np.int64)
        self._launch(b"".join(words), struct.pack("3i", *grid), table.ctypes, ctypes.c_int64(len(table)), fault.ctypes)
        code, region, offset, mode, program = fault.tolist()
        if code:
            place = f"byte {offset} of {names[region] if region >= 0 else 'a pointer that it made'}"
            problem = (
                "outside the tensor" if code == _OUT_OF_BOUNDS else "in a block that another program also stores to"
            )
            raise MemoryFault(f"{self.name}: program {program} {'writes' if mode else 'reads'} {place}, {problem}")


def _entry(kinds: Sequence[str]) -> str:
    """C that calls the kernel with packed arguments. A memref is two pointers, an offset, a size and a stride."""

    def memref(pointer: str) -> list[tuple[str, str]]:
        return [("int64_t", value) for value in (pointer, pointer, "0", "0", "1")]

    passed = memref("0") * 2  # The adapter's lock and workspace.
    for index, kind in enumerate(kinds):
        scalar = ("float", f"*(float *)(a + {index})") if kind == "fp32" else ("int64_t", f"a[{index}]")
        passed += memref(f"a[{index}]") if kind.startswith("*") else [scalar]
    passed += [("int32_t", value) for value in ("g[0]", "g[1]", "g[2]", "x", "y", "z")]
    types, values = (", ".join(column) for column in zip(*passed, strict=True))
    return (
        f"#include <stdint.h>\nvoid kernel({types});\n"
        f"void run_program(const int64_t *a, const int32_t *g, int32_t x, int32_t y, int32_t z)\n"
        f"{{ kernel({values}); }}\n"
    )


def _with_checks(linalg: str) -> Iterator[str]:
    """The IR with a call to `touch` before each access to memory that the kernel did not allocate."""
    local: set[str] = set()
    labels = itertools.count()
    for line in linalg.splitlines():
        if defined := re.match(r"\s*(%\w+) = (\S+) ?(%\w+)?", line):
            result, operation, source = defined.groups()
            is_view = operation.startswith("memref.") and source in local
            is_new = operation.startswith(("memref.alloc", "bufferization.to_memref"))
            (local.add if is_view or is_new else local.discard)(result)
        for memref, kind, mode in _accesses(line):
            if memref not in local:
                yield from _touch(f"%check{next(labels)}", memref, kind, mode)
        if "gpu.barrier" not in line:  # One thread has nothing to wait for.
            yield line
        if line.startswith("module"):
            yield f"func.func private @touch({', '.join(['index'] * (4 + 2 * _RANK))})"


def _accesses(line: str) -> list[tuple[str, str, int]]:
    """Each memref that an operation accesses, with its type and the mode."""
    names, kinds = re.findall(r"%\w+(?:#\d+)?", line), re.findall(_MEMREF, line)
    if "memref.copy" in line:
        return [(names[0], kinds[0], _READ), (names[1], kinds[1], _WRITE)]
    if re.search(r"(memref|affine)\.load|bufferization\.to_tensor", line):
        return [(names[1], kinds[0], _READ)]
    if re.search(r"(memref|affine)\.store|materialize_in_destination", line) and kinds:
        return [(names[1], kinds[0], _WRITE)]
    if target := re.search(rf"outs\((%\w+) : ({_MEMREF})", line):
        return [(target[1], target[2], _ATOMIC if "Atomic" in line else _WRITE)]
    return []


def _touch(label: str, memref: str, kind: str, mode: int) -> Iterator[str]:
    *shape, element = kind.removeprefix("memref<").split(",")[0].rstrip(">").replace("index", "i64").split("x")
    rank, width = len(shape), max(int(element.lstrip("bfi")) // 8, 1)
    if rank > _RANK:
        raise ToolError(f"the simulator checks accesses of up to {_RANK} dimensions, not {kind}")
    results = ", ".join([f"memref<{element}>", *["index"] * (1 + 2 * rank)])
    yield f"{label}:{2 + 2 * rank} = memref.extract_strided_metadata {memref} : {kind} -> {results}"
    yield f"{label}_at = memref.extract_aligned_pointer_as_index {memref} : {kind} -> index"
    yield from (f"{label}_{name} = arith.constant {n} : index" for name, n in (("w", width), ("m", mode), ("one", 1)))
    padding = [f"{label}_one"] * (_RANK - rank)
    sizes, strides = ([*padding, *(f"{label}#{first + axis}" for axis in range(rank))] for first in (2, 2 + rank))
    values = [f"{label}_at", f"{label}#1", f"{label}_w", f"{label}_m", *sizes, *strides]
    yield f"func.call @touch({', '.join(values)}) : ({', '.join(['index'] * len(values))}) -> ()"
