"""Count the work of the Triton backends, and measure the cuda backend's host time and start-up, with no accelerator.

Each figure is shown beside its target. None is a device's time: `bench` measures that. It needs Triton, and C and C++
compilers.
"""

import argparse
import multiprocessing
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timezone
from fnmatch import fnmatch
from typing import Any, TypeVar

from ..errors import UsageError
from ..offline import vendors
from ..offline.costs.results import Costs, StepCounts, write_costs
from ..offline.costs.tables import render
from ..offline.tools import ToolError
from ..reports.files import check_writable

Result = TypeVar("Result")

_PARTS = ("host-time", "steps", "kernels", "instructions", "start-up")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", action="append", choices=_PARTS, help="only this part; may be repeated")
    add("--row", default="*", metavar="PATTERN", help="only these rows, such as 'step*'")
    add("--logits", metavar="FILE", help="a model's logits, [rows, tokens], written by torch.save")
    add("--peers", metavar="FOLDER", help="the pack that holds vLLM's kernels, from tools/pack_peers.py")
    add("--vllm", metavar="PYTHON", help="a Python that has vLLM and this project, to time a step through the plugin")
    add("--ascend", metavar="PYTHON", help="a Python that has Ascend's compiler, to count its library calls")
    add("--by-kernel", action="store_true", help="also show each kernel's share of the longest path")
    add("--json", metavar="FILE", help="write the figures")


def run(options: argparse.Namespace) -> int:
    _check(options)
    from ..offline.costs.instructions import FAULT

    empty = costs = _heading()
    measures = _host_time, _steps, _kernels, _instructions, _start_up
    for part, measure in zip(_PARTS, measures, strict=True):
        if part in (options.only or _PARTS):
            costs = measure(costs, options)
    if costs == empty:
        raise UsageError(f"no row matches {options.row!r}")
    if options.json:
        write_costs(options.json, costs)
    print(render(costs, options.by_kernel))
    return int(any(reason.startswith(FAULT) for reason in costs.missing.values()))


def _host_time(costs: Costs, options: argparse.Namespace) -> Costs:
    from ..offline.costs import host_time, vllm_step

    if names := _chosen(host_time.SCENARIOS, options):
        costs = replace(costs, host_times=_in_new_process("host time", host_time.measure, names, options.peers))
        if not options.peers:
            costs = _lacking(costs, {"vLLM's host time": "it needs vLLM's kernels: give --peers"})
    if names := _chosen(host_time.STEPS, options):
        costs = replace(costs, batch_sizes=_in_new_process("new batch sizes", host_time.measure_new_batch_sizes, names))
    if names := _chosen(vllm_step.SCENARIOS, options):
        if not options.vllm:
            return _lacking(costs, {"vLLM's step": "it needs a Python that has vLLM: give --vllm"})
        times = _in_new_process("vLLM's step", vllm_step.measure_with, options.vllm, names)
        costs = replace(costs, host_times=costs.host_times + times)
    return costs


def _steps(costs: Costs, options: argparse.Namespace) -> Costs:
    from ..offline.costs import step_counts

    def measure(backend: str) -> tuple[StepCounts, ...]:
        return _in_new_process(f"steps on {backend}", step_counts.measure, backend, wanted[backend], options.logits)

    wanted = {
        backend: names
        for backend in step_counts.BACKENDS
        if (names := [name for name in step_counts.NAMES if fnmatch(f"{backend}, {name}", options.row)])
    }
    if not options.logits:
        return _lacking(
            costs, {f"steps on {backend}": "it needs a model's logits: give --logits" for backend in wanted}
        )
    with ThreadPoolExecutor() as pool:  # Counts do not depend on the machine's load.
        return replace(costs, steps=sum(pool.map(measure, wanted), costs.steps))


def _kernels(costs: Costs, options: argparse.Namespace) -> Costs:
    from ..offline.costs import ascend_kernels, cuda_kernels

    if names := _chosen(cuda_kernels.SCENARIOS, options):
        costs = replace(costs, kernels=_in_new_process("SASS", cuda_kernels.measure, names))
    if names := _chosen(ascend_kernels.SCENARIOS, options):
        if not options.ascend:
            return _lacking(costs, {"library calls on ascend": "it needs Ascend's compiler: give --ascend"})
        rows = _in_new_process("Ascend's library calls", ascend_kernels.measure_with, options.ascend, names)
        costs = replace(costs, kernels=costs.kernels + rows)
    return costs


def _instructions(costs: Costs, options: argparse.Namespace) -> Costs:
    from ..offline.costs import instructions

    if not (names := _chosen((scenario.name for scenario in instructions.SCENARIOS), options)):
        return costs
    work, left_out = _in_new_process("instructions", instructions.measure, names, options.logits)
    return _lacking(replace(costs, work=work), left_out)


def _start_up(costs: Costs, options: argparse.Namespace) -> Costs:
    from ..offline.costs import start_up

    if not _chosen(start_up.TARGETS, options):
        return costs
    with tempfile.TemporaryDirectory() as cache:  # Both are always measured, because the first fills the cache.
        both = (_in_new_process(f"start-up, {name}", start_up.measure, name, cache) for name in start_up.TARGETS)
        return replace(costs, start_ups=tuple(both))


def _chosen(names: Iterable[str], options: argparse.Namespace) -> list[str]:
    return [name for name in names if fnmatch(name, options.row)]


def _lacking(costs: Costs, reasons: dict[str, str]) -> Costs:
    return replace(costs, missing=costs.missing | reasons)


def _check(options: argparse.Namespace) -> None:
    if options.json:
        check_writable(options.json)
    for flag, python in (("--vllm", options.vllm), ("--ascend", options.ascend)):
        if python and not shutil.which(python):
            raise UsageError(f"{flag}: {python} is not a program")
    vendors.toolchains_of("cuda")
    from ..bench.logits import read_model_logits
    from ..offline.costs import vllm_pack

    if options.logits:
        read_model_logits(options.logits)
    if options.peers:
        vllm_pack.check(options.peers)


def _heading() -> Costs:
    import torch

    from ..bench.runner import current_commit
    from ..reports.environment import capture

    created = datetime.now(timezone.utc).isoformat(timespec="seconds")
    environment = vendors.with_toolchain(capture(torch.device("cpu")), "cuda")
    return Costs(created=created, commit=current_commit(), environment=environment)


def _in_new_process(what: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Each measurement needs its own process, because a process has one Triton driver and keeps what it compiles."""
    print(f"Measuring {what} ...", file=sys.stderr, flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except ToolError as error:
            raise UsageError(str(error)) from None
