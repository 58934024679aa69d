"""Counts the sm_90 machine code of the pass over the logits, and how many programs of a kernel fit a multiprocessor."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

import portable_sampling as ps
from portable_sampling.ops.stream import TILE

from ...bench import runner
from ...bench.workload import Workload
from ..cuda import sass
from ..cuda.emulator import Cost
from ..cuda.toolchain import Emulated
from ..mock_driver import Variant
from . import steps
from .results import VOCAB, KernelCounts

_ODD_VOCAB = 151_665
_DRAW = "_draw"
_LEAST_DRAW_PROGRAMS = 2


@dataclass(frozen=True)
class _Scenario:
    step: steps.Step
    #: The most SASS instructions that the pass over the logits may take for each logit.
    target: int
    vocab: int = VOCAB


SCENARIOS = {
    steps.TOP_K_TOP_P.name: _Scenario(steps.TOP_K_TOP_P, 15),
    steps.PENALTIES.name: _Scenario(steps.PENALTIES, 28),
    f"V = {_ODD_VOCAB:,}, with aligned rows": _Scenario(steps.TOP_K_TOP_P, 20, _ODD_VOCAB),
}


def measure(names: Collection[str]) -> tuple[KernelCounts, ...]:
    """Returns two rows for each scenario: the pass over the logits, and the draw. Call it in a new process."""
    driver = Emulated()
    driver.install()
    ops, workload_for = ps.select("cpu", backend="cuda", verify=False), runner.workloads(torch.device("cpu"), None)
    found: list[KernelCounts] = []
    for name in names:
        found += _count(name, driver, ops, workload_for(SCENARIOS[name].step.case("normal")))
    return tuple(found)


def _count(name: str, driver: Emulated, ops: ps.Ops, workload: Workload) -> tuple[KernelCounts, KernelCounts]:
    def counts_of(variant: Variant) -> KernelCounts:
        registers = driver.compile_for(variant, driver.chips[0]).figures["registers"]
        programs = sass.resident_programs(registers, variant.metadata.num_warps, variant.metadata.shared)
        return KernelCounts(backend="cuda", name=name, kernel=variant.kernel, registers=registers, programs=programs)

    scenario = SCENARIOS[name]
    call = scenario.step.call(ops, workload, scenario.vocab)
    launches: list[tuple[Variant, Cost]] = []
    driver.costs = launches
    call()
    driver.costs = None

    logits = workload.logits.untyped_storage().data_ptr()
    whole_pass, cost = max(launches, key=lambda launch: launch[1].bytes_read.get(logits, 0))
    logits_per_thread = whole_pass.constants["TILES"] * TILE / (whole_pass.metadata.num_warps * sass.WARP)
    per_logit = round(sass.count_instructions(whole_pass, cost.skipped_lines) / logits_per_thread, 1)
    draw = next(variant for variant, _ in launches if variant.kernel == _DRAW)
    return (
        replace(
            counts_of(whole_pass), instructions_per_logit=per_logit, targets={"instructions_per_logit": scenario.target}
        ),
        replace(counts_of(draw), targets={"programs": _LEAST_DRAW_PROGRAMS}),
    )
