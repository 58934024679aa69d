"""The project's speed and memory targets, and whether a result meets each."""

from dataclasses import replace

from ..results import Benchmark
from ..verdict import Verdict
from . import cpu, fallback, gpu, step_costs


def verdicts(result: Benchmark) -> list[Verdict]:
    of_steps = list(step_costs.verdicts(result))
    if result.suite == step_costs.SUITE:
        return of_steps
    others = tuple(m for m in result.measurements if m.case.setting not in step_costs.SETTINGS)
    device = gpu if result.threads is None else cpu if result.backend == cpu.BACKEND else fallback
    return [*device.verdicts(replace(result, measurements=others)), *of_steps]
