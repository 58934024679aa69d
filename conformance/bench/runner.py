"""Running a suite on one backend."""

import contextlib
import dataclasses
import functools
import gc
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone

import torch
from torch import Tensor

from portable_sampling import Ops

from ..reports import environment
from . import peers, start_up
from .clocks import Clock, clock_for
from .logits import Pool
from .measuring import describe, measure
from .results import Benchmark, Case, Measurement, Source, Timing
from .step_costs import StepCosts
from .suites import Suite, uncovered
from .targets import step_costs
from .verdict import VOCAB
from .workload import Workload

_COPY_BYTES = 2**28  # Several times any cache.
_START_UP_SECONDS = 150
_START_UP = "start-up"


def current_commit() -> str | None:
    """Of the repository that holds the working folder, marked if it has changes."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=10", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    return None


def heading(ops: Ops, suite: str, commit: str | None, threads: int | None = None) -> Benchmark:
    """A result that has no measurements yet."""
    return Benchmark(
        backend=ops.backend,
        evidence=ops.evidence,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        commit=commit,
        environment=environment.capture(ops.device),
        threads=(threads or torch.get_num_threads()) if ops.device.type == "cpu" else None,
        suite=suite,
        measurements=(),
    )


def workloads(device: torch.device, model: Tensor | None) -> Callable[[Case], Workload]:
    @functools.lru_cache(maxsize=6)
    def pool(source: Source, vocab: int, dtype: str) -> Pool:
        return Pool(source, vocab, getattr(torch, dtype), device, model)

    return lambda case: Workload(case, pool(case.source, case.vocab, case.dtype))


@contextlib.contextmanager
def session(ops: Ops) -> Iterator[Clock | None]:
    """A clock, unless the backend runs on a simulator, whose times would mean nothing."""
    gc.freeze()  # Each graph capture collects garbage, and would walk every imported module.
    try:
        with torch.no_grad(), clock_for(ops.device) as clock:
            yield clock if ops.evidence == "device" else None
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    if count is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run(
    ops: Ops,
    suite: Suite,
    *,
    model: Tensor | None = None,
    peer_names: Sequence[str] = peers.NAMES,
    commit: str | None = None,
    progress: Callable[[Benchmark], None] = lambda so_far: None,
) -> Benchmark:
    """`progress` gets the result so far after each case, with the cases still to come listed as missing."""
    deadline, result = time.monotonic() + suite.seconds, heading(ops, suite.name, commit, suite.threads)
    names = [name for name in peer_names if ops.evidence == "device" and name not in suite.without]
    rivals, versions, errors = peers.load(ops.device, names)
    missing = uncovered() | {name: f"it cannot be imported: {describe(error)}" for name, error in errors.items()}
    missing |= {str(case): "the run was stopped first" for case in suite.cases}
    workload_of = workloads(ops.device, model)
    with session(ops) as clock, _threads(suite.threads):
        result = dataclasses.replace(
            result,
            environment=dataclasses.replace(result.environment, libraries=versions | result.environment.libraries),
            bandwidth=_bandwidth(ops.device, clock) if clock else None,
        )
        costs = StepCosts(ops, workload_of, clock, suite.effort)

        def measured(case: Case) -> Measurement:
            if case.setting in step_costs.SETTINGS:
                return costs.measure(case)
            return measure(ops, workload_of(case), () if case in suite.solo else rivals, clock, suite.effort)

        for done, case in enumerate(suite.cases):
            if (left := deadline - time.monotonic()) <= 0:
                missing[str(case)] = f"the suite's {suite.seconds:g} seconds ran out"
                continue
            if clock and done == suite.start_up_after:
                try:
                    timeout = min(_START_UP_SECONDS, left)
                    cold, cached = start_up.cold_and_cached(ops.backend, str(ops.device), VOCAB, timeout)
                    result = dataclasses.replace(result, start_up_cold=cold, start_up_cached=cached)
                except RuntimeError as error:
                    missing[_START_UP] = str(error)
            try:
                with _threads(case.threads):
                    made = measured(case)
            except (RuntimeError, MemoryError) as error:  # No memory for the inputs, or a lost device: keep the rest.
                made = Measurement(case=case, ours=Timing(who=ops.backend, outcome="raised", message=describe(error)))
            del missing[str(case)]
            result = dataclasses.replace(result, measurements=(*result.measurements, made), missing=dict(missing))
            progress(result)
            gc.collect()  # Frees this case's tensors and graphs.
    return dataclasses.replace(result, missing=missing)


def _bandwidth(device: torch.device, clock: Clock) -> float:
    source, target = torch.zeros((2, _COPY_BYTES // 4), device=device)
    timer = clock.timer(lambda: target.copy_(source), True)
    return float(f"{2 * _COPY_BYTES / min(timer.run() for _ in range(5)) * 1e6:.4g}")
