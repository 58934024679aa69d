"""The project's speed and memory targets, and whether a result meets each."""

from ..results import Benchmark
from ..verdict import Verdict
from . import cpu, fallback, gpu


def verdicts(result: Benchmark) -> list[Verdict]:
    if result.threads is None:
        return gpu.verdicts(result)
    return cpu.verdicts(result) if result.backend == cpu.BACKEND else fallback.verdicts(result)
