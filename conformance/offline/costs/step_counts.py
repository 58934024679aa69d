"""Counts the loads, memory traffic, launches and torch calls of a sampler step, in Triton's interpreter.

The kernels run with the block sizes that they have on the backend's chip. The interpreter needs no vendor's compiler,
so one Python counts for all the backends.
"""

import contextlib
import importlib
import math
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from importlib import metadata
from typing import Any
from unittest import mock

import torch

import portable_sampling as ps

from ...bench import logits, runner
from ...bench.workload import Workload
from ...probes.launches import Launch, watching_launches
from . import steps
from .results import StepCounts
from .torch_calls import TorchCalls

BACKENDS = ("cuda", "ascend", "xpu")

#: For each step of the standard settings, the most that its chain, its traffic and its loads may be. The loads are a
#: multiple of those of a step with only a temperature.
_STANDARD = (
    (steps.TOP_K_TOP_P, 200, 1.7, 2),
    (steps.TOP_P, 200, 1.7, 2),
    (steps.PENALTIES, 250, 2.2, 4),
    (steps.BIASES, 300, 2.5, 5),
    (steps.LOGPROBS, 300, 2.0, 3),
    (steps.LARGE_K, 500, 4.0, 5),
)
_MOST_LAUNCHES = 8
_LARGE_BATCH = 256
#: A marked step's chain and traffic may be this many times those of the same step without a watermark.
_MARKED_SHARE = 1.5
#: A soft cap may add this much traffic, because it changes which tiles are opened. Another read would add 1.
_CAPPED_TRAFFIC = 0.1


def _targets() -> Iterator[tuple[steps.Step, dict[str, float]]]:
    """Each step but the temperature's, with the most that its figures may be."""
    for step, chain, traffic, loads in _STANDARD:
        targets = {"chain": chain, "loads": loads, "traffic": traffic, "launches": _MOST_LAUNCHES}
        yield from ((each, targets) for each in (step, step.on("normal"), step.on("flat"), step.at_batch(_LARGE_BATCH)))
    for step in steps.RULES:
        yield step, {"chain": 400, "traffic": 2.5, "torch_calls": 0}
    yield steps.TYPICAL_P, {"chain": 500, "traffic": 4, "torch_calls": 0}
    yield steps.TOP_K_2000, {"chain": 500, "loads": 5, "traffic": 4, "launches": _MOST_LAUNCHES}
    yield steps.TEMPERATURE_LAST, {"chain": 200, "loads": 2, "traffic": 1.7, "launches": _MOST_LAUNCHES}
    for step in steps.SIDE_OUTPUTS:
        yield step, {"traffic": 2.5, "torch_calls": 0}
    for step in steps.TRAINING:
        yield step, {"traffic": 3.5}
    for step in (steps.DRAFT_MODEL, steps.MIN_P, *steps.MARKED, *steps.CAPPED):
        yield step, {"torch_calls": 0}


NAMES = (steps.TEMPERATURE.name, *(step.name for step, _ in _targets()))

_ROWS = 4  # Each figure is the mean over about this many rows of logits.
_ROW_SPACING = 17  # Neighbouring rows of a model's logits are alike.


@dataclass
class _Accesses:
    #: For each launch, how many loads each of its programs made.
    launches: list[Counter[Any]] = field(default_factory=list)
    num_bytes: int = 0


def measure(backend: str, names: Collection[str], model_logits: str) -> tuple[StepCounts, ...]:
    """Counts the named steps, and the temperature step that the targets refer to. Call it in a new process."""
    os.environ["TRITON_INTERPRET"] = "1"
    metadata.entry_points(group="portable_sampling.backends")[backend].load()._interprets_device_shapes = True
    ops = ps.select("cpu", backend=backend, verify=False)
    workload_for = runner.workloads(torch.device("cpu"), logits.read_model_logits(model_logits))
    found = [base := _count(backend, steps.TEMPERATURE, ops, workload_for(steps.TEMPERATURE.case()))]
    for step, targets in _targets():
        if step.name in names:
            scaled = {name: most * (base.loads if name == "loads" else 1) for name, most in targets.items()}
            if (plain := steps.MARKED.get(step)) is not None:
                unmarked = _count(backend, plain, ops, workload_for(plain.case()))
                scaled |= {name: _MARKED_SHARE * getattr(unmarked, name) for name in ("chain", "traffic")}
            if (plain := steps.CAPPED.get(step)) is not None:
                uncapped = _count(backend, plain, ops, workload_for(plain.case()))
                scaled |= {"traffic": round(uncapped.traffic + _CAPPED_TRAFFIC, 2), "launches": uncapped.launches}
            found.append(replace(_count(backend, step, ops, workload_for(step.case())), targets=scaled))
    return tuple(found)


def _count(backend: str, step: steps.Step, ops: ps.Ops, workload: Workload) -> StepCounts:
    """The loads and the traffic are for each row of logits."""
    call, torch_calls = step.call(ops, workload), TorchCalls()
    requests = min(step.batch, steps.COUNTED_REQUESTS)
    rows = requests * workload.run_length
    turns = -(-_ROWS // rows)
    with _counting() as accesses, _only_first_jobs(Fraction(requests, step.batch)):
        for turn in range(turns):
            workload.advance(turn * _ROW_SPACING)
            with torch_calls:
                call()
    return StepCounts(
        backend=backend,
        name=step.name,
        chain=round(sum(max(launch.values(), default=0) for launch in accesses.launches) / turns),
        loads=round(sum(launch.total() for launch in accesses.launches) / (turns * rows)),
        traffic=round(accesses.num_bytes / workload.logits[0].nbytes / (turns * rows), 2),
        launches=round(len(accesses.launches) / turns),
        torch_calls=round(torch_calls.count / turns),
    )


def _only_first_jobs(share: Fraction) -> contextlib.AbstractContextManager[object]:
    """Run only this share of each launch's jobs, which is the work of the batch's first rows.

    The interpreter would take minutes for a large batch. The launchers still see the whole batch, so they choose the
    kernels and the block sizes that they would for all of it.
    """
    runtime_class = importlib.import_module("portable_sampling_backends.kernels.common.launch").Runtime
    launch = runtime_class.launch

    def fewer(runtime: Any, kernel: Any, jobs: int, /, *groups: Any, **named: Any) -> None:
        launch(runtime, kernel, math.ceil(jobs * share), *groups, **named)

    return mock.patch.object(runtime_class, "launch", fewer)


@contextlib.contextmanager
def _counting() -> Iterator[_Accesses]:
    """Counts the interpreter's loads and stores, and hides its own torch calls from torch's modes."""
    from triton.runtime.interpreter import InterpreterBuilder  # Triton must not be imported before the variable is set.

    accesses = _Accesses()
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def add_bytes(pointers: Any, mask: Any) -> None:
        accesses.num_bytes += int(mask.data.sum()) * max(pointers.get_element_ty().primitive_bitwidth // 8, 1)

    def counted_load(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        accesses.launches[-1][builder.grid_idx] += 1
        add_bytes(pointers, mask)
        return load(builder, pointers, mask, *rest)

    def counted_store(builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        add_bytes(pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    def counted_launch(launch: Launch) -> Any:
        accesses.launches.append(Counter())
        return launch.run()

    patch = mock.patch.multiple(InterpreterBuilder, create_masked_load=counted_load, create_masked_store=counted_store)
    with patch, watching_launches(counted_launch):
        yield accesses
