"""Measure the cuda backend's host time, instruction counts and start-up, with no GPU.

Each figure is shown beside its target. None is a GPU's time: `bench` measures that. It needs Triton, and C and C++
compilers.
"""

import argparse
import multiprocessing
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import datetime, timezone
from fnmatch import fnmatch
from typing import Any, TypeVar

from ..errors import UsageError
from ..offline import vendors
from ..offline.costs.results import Costs, write_costs
from ..offline.costs.tables import render
from ..offline.tools import ToolError
from ..reports.files import check_writable

Result = TypeVar("Result")

_PARTS = ("host-time", "instructions", "start-up")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", action="append", choices=_PARTS, help="only this part; may be repeated")
    add("--row", default="*", metavar="PATTERN", help="only these rows, such as 'step*'")
    add("--logits", metavar="FILE", help="a model's logits, [rows, tokens], written by torch.save")
    add("--peers", metavar="FOLDER", help="the pack that holds vLLM's kernels, from tools/pack_peers.py")
    add("--vllm", metavar="PYTHON", help="a Python that has vLLM and this project, to time a step through the plugin")
    add("--by-kernel", action="store_true", help="also show each kernel's share of the longest path")
    add("--json", metavar="FILE", help="write the figures")


def run(options: argparse.Namespace) -> int:
    _check(options)
    from ..offline.costs import host_time, instructions, start_up, vllm_step

    def chosen(part: str, names: Iterable[str]) -> list[str]:
        return [name for name in names if part in (options.only or _PARTS) and fnmatch(name, options.row)]

    calls, steps = chosen("host-time", host_time.SCENARIOS), chosen("host-time", vllm_step.SCENARIOS)
    counted = chosen("instructions", (scenario.name for scenario in instructions.SCENARIOS))
    starts = chosen("start-up", start_up.TARGETS)
    if not (calls or steps or counted or starts):
        raise UsageError(f"no row matches {options.row!r}")

    costs, missing = _heading(), {}
    if calls:
        costs = replace(costs, host_times=_in_new_process("host time", host_time.measure, calls, options.peers))
        if not options.peers:
            missing["vLLM's host time"] = "it needs vLLM's kernels: give --peers"
    if steps and options.vllm:
        times = _in_new_process("vLLM's step", vllm_step.measure_with, options.vllm, steps)
        costs = replace(costs, host_times=costs.host_times + times)
    elif steps:
        missing["vLLM's step"] = "it needs a Python that has vLLM: give --vllm"
    if counted:
        work, left_out = _in_new_process("instructions", instructions.measure, counted, options.logits)
        costs, missing = replace(costs, work=work), missing | left_out
    if starts:  # The second needs the first.
        with tempfile.TemporaryDirectory() as cache:
            both = (_in_new_process(f"start-up, {name}", start_up.measure, name, cache) for name in start_up.TARGETS)
            costs = replace(costs, start_ups=tuple(both))
    costs = replace(costs, missing=missing)
    if options.json:
        write_costs(options.json, costs)
    print(render(costs, options.by_kernel))
    return int(any(reason.startswith(instructions.FAULT) for reason in missing.values()))


def _check(options: argparse.Namespace) -> None:
    if options.json:
        check_writable(options.json)
    if options.vllm and not shutil.which(options.vllm):
        raise UsageError(f"--vllm: {options.vllm} is not a program")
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
    """A process has one Triton driver, and keeps whatever it has compiled."""
    print(f"Measuring {what} ...", file=sys.stderr, flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except ToolError as error:
            raise UsageError(str(error)) from None
