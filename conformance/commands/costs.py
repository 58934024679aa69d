"""Measure the cuda backend's host time, instruction counts and start-up, with no GPU.

Each figure is shown beside its target. None is a GPU's time: `bench` measures that. It needs Triton, and C and C++
compilers.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import datetime, timezone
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
    if options.json:
        check_writable(options.json)
    vendors.toolchains_of("cuda")
    import torch

    from ..bench.logits import read_model_logits
    from ..bench.runner import current_commit
    from ..offline.costs import host_time, instructions, start_up, vllm_step
    from ..reports.environment import capture

    if options.logits:
        read_model_logits(options.logits)
    parts, created = options.only or _PARTS, datetime.now(timezone.utc).isoformat(timespec="seconds")
    environment = vendors.with_toolchain(capture(torch.device("cpu")), "cuda")
    costs = Costs(created=created, commit=current_commit(), environment=environment)
    if "host-time" in parts:
        times, missing = _in_new_process("host time", host_time.measure, options.row, options.peers)
        steps, no_steps = _in_new_process("vLLM's step", vllm_step.measure_with, options.vllm, options.row)
        costs = replace(costs, host_times=(*times, *steps), missing=missing | no_steps)
    if "instructions" in parts:
        work, missing = _in_new_process("instructions", instructions.measure, options.row, options.logits)
        costs = replace(costs, work=tuple(work), missing=costs.missing | missing)
    if "start-up" in parts and options.row == "*":
        _in_new_process("the emulator", vendors.cuda)
        with tempfile.TemporaryDirectory() as cache:
            starts = (_in_new_process(f"start-up, {name}", start_up.measure, name, cache) for name in start_up.TARGETS)
            costs = replace(costs, start_ups=tuple(starts))
    if not (costs.host_times or costs.work or costs.start_ups or costs.missing):
        raise UsageError(f"no row matches {options.row!r}")
    if options.json:
        write_costs(options.json, costs)
    print(render(costs, options.by_kernel))
    return int(any(reason.startswith(instructions.FAULT) for reason in costs.missing.values()))


def _in_new_process(what: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """A process has one Triton driver, and keeps whatever it has compiled."""
    print(f"Measuring {what} ...", file=sys.stderr, flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except ToolError as error:
            raise UsageError(str(error)) from None
