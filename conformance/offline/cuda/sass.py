"""Figures about a kernel's machine code (SASS) for sm_90."""

import re
from collections.abc import Iterable
from pathlib import Path

import triton
from triton.backends.nvidia.compiler import CUDABackend

from ..mock_driver import Variant
from ..tools import cached, run
from .toolchain import ptx_of

WARP = 32

# The limits of one sm_90 multiprocessor. Its registers are split among four partitions, and a warp lives in one.
_PARTITIONS, _REGISTERS_PER_PARTITION, _REGISTER_STEP = 4, 16_384, 8
_MOST_WARPS, _MOST_PROGRAMS = 64, 32
_SHARED_BYTES, _SHARED_BYTES_RESERVED = 228 * 1024, 1024


def resident_programs(registers: int, warps: int, shared_bytes: int) -> int:
    """How many programs fit a multiprocessor at once, given a thread's registers and a program's warps and memory."""
    registers_per_warp = -(-registers // _REGISTER_STEP) * _REGISTER_STEP * WARP
    resident_warps = min(_REGISTERS_PER_PARTITION // registers_per_warp * _PARTITIONS, _MOST_WARPS)
    return min(resident_warps // warps, _SHARED_BYTES // (shared_bytes + _SHARED_BYTES_RESERVED), _MOST_PROGRAMS)


def count_instructions(variant: Variant, skipped_lines: Iterable[int]) -> int:
    """Counts the SASS instructions on one path through a kernel. A loop's body counts once.

    Nothing here can run SASS. So each line of PTX that the emulator skipped becomes a trap, the assembler drops the
    code behind the traps, and what is left is counted.
    """
    lines = ptx_of(variant).splitlines()
    for number in skipped_lines:
        lines[number] = f"trap; {lines[number]}"
    ptx, options = "\n".join(lines), variant.metadata

    def assemble(folder: Path) -> None:
        cubin = CUDABackend(options.target).make_cubin(ptx, {}, options, options.target.arch)
        (folder / "kernel.cubin").write_bytes(cubin)
        sass = run(triton.knobs.nvidia.nvdisasm.path, "--print-code", "kernel.cubin", cwd=folder)
        (folder / "kernel.sass").write_text(sass)

    sass = cached("kernel.sass", assemble, ptx, options.hash).read_text()
    instructions = re.findall(r"^\s*/\*[0-9a-f]{4,}\*/\s+(.*?);", sass, flags=re.MULTILINE)
    # Padding follows the last exit, and so does the assembler's routine for divisions of extreme values.
    end = max(place for place, text in enumerate(instructions) if "EXIT" in text)
    return sum("BPT.TRAP" not in text for text in instructions[: end + 1])
