"""Counts the calls into Ascend's library of vector routines that each kernel of a step holds, in its compiled IR."""

from collections.abc import Sequence

import torch

import portable_sampling as ps

from ...bench import runner
from ..ascend import hivm
from . import other_python, steps
from .results import KernelCounts

SCENARIOS = {step.name: step for step in (steps.TOP_K_TOP_P, steps.PENALTIES)}
_TARGETS = {"_summarize": 25}


def measure(names: Sequence[str]) -> tuple[KernelCounts, ...]:
    """Returns a row for each kernel variant, under the first scenario that launches it. It needs Ascend's compiler."""
    from ..ascend.toolchain import CHIPS, Toolchain, plan_memory

    driver = Toolchain()
    driver.executes = False
    driver.install()
    ops, workload_for = ps.select("cpu", backend="ascend", verify=False), runner.workloads(torch.device("cpu"), None)
    found = {}
    for name in names:
        call = SCENARIOS[name].call(ops, workload_for(SCENARIOS[name].case("normal")))
        driver.launched.clear()
        call()
        for variant in (each for each in driver.launched if each not in found):
            found[variant] = KernelCounts(
                backend="ascend",
                name=name,
                kernel=variant.kernel,
                library_calls=hivm.library_calls(plan_memory(variant.binary, CHIPS[0])),
                targets={"library_calls": _TARGETS[variant.kernel]} if variant.kernel in _TARGETS else {},
            )
    return tuple(found.values())


def measure_with(python: str, names: Sequence[str]) -> tuple[KernelCounts, ...]:
    """Runs `measure` in a Python that has Ascend's compiler."""
    return other_python.rows_from(python, __name__, names, KernelCounts)


if __name__ == "__main__":
    other_python.serve(measure)
