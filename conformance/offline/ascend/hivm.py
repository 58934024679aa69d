"""Reading the memory-planned HIVM that Ascend's compiler writes for a kernel."""

import math
import re

# Library routines that step through their input one element at a time.
_SCALAR_ROUTINE = re.compile(r"call @(\w*(?:cumsum|cumprod|gather|sort|mulext|vmod)\w*|v(?!cast)\w*int64_t\w*)\(")


def buffer_bytes(hivm: str) -> int:
    """Where the highest buffer that is planned in the unified buffer ends."""
    addresses = {name: int(value) for name, value in re.findall(r"(%\w+) = arith\.constant (\d+) : i64", hivm)}
    ends = [0]
    for copies, shape, bits in re.findall(r"pointer_cast\(([^)]*)\).*memref<([\dx]*)[a-z]+(\d+).*space<ub>", hivm):
        size = -(-math.prod(int(n) for n in shape.split("x") if n) * int(bits) // 8)
        ends += [addresses[name] + size for name in copies.split(", ")]
    return max(ends)


def buffer_limit(hivm: str) -> int:
    """The size of the chip's unified buffer in bytes, from the compiler's own description of the chip."""
    return int(re.findall(r'"UB_SIZE", (\d+)', hivm)[0]) // 8


def takes_a_lock(hivm: str) -> bool:
    return bool(re.search(r"(@|hivm\.hir\.)sync_block_lock", hivm))


def library_calls(hivm: str) -> int:
    """How many calls the kernel's text holds. Every operation on a vector is one call."""
    return len(re.findall(r"\bcall @", hivm))


def scalar_routines(hivm: str) -> list[str]:
    return sorted(set(_SCALAR_ROUTINE.findall(hivm)))


def longest_scalar_loop(hivm: str) -> int:
    """The most elements that one nest of loops moves through the scalar unit, or 0 if none does.

    Such loops have constant bounds and load or store single elements. The kernel's own loops have run-time bounds.
    """
    constants = {name: int(value) for name, value in re.findall(r"(%\w+) = arith\.constant (\d+) : index", hivm)}
    nest: list[tuple[int, int]] = []  # The indentation and trip count of each enclosing loop.
    longest = 0
    for line in hivm.splitlines():
        depth = len(line) - len(line.lstrip())
        nest = [loop for loop in nest if loop[0] < depth]
        if loop := re.search(r"scf\.for %\w+ = (%\w+) to (%\w+) step (%\w+)", line):
            if all(name in constants for name in loop.groups()):
                nest.append((depth, len(range(*(constants[name] for name in loop.groups())))))
        elif nest and re.search(r"memref\.(load|store)", line):
            longest = max(longest, math.prod(trips for _, trips in nest))
    return longest
