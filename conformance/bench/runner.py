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
from . import peers, warm_up
from .clocks import Clock, clock_for
from .logits import Pool
from .measuring import describe, measure
from .results import Benchmark, Case, Measurement, Source, Timing
from .suites import Suite, uncovered
from .targets import VOCAB
from .workload import Workload

_COPY_BYTES = 2**28  # Several times any cache.


def current_commit() -> str | None:
    """Of the repository that holds the working folder, marked if it has changes."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=10", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    return None


def heading(ops: Ops, suite: str, commit: str | None) -> Benchmark:
    """A result that has no measurements yet."""
    return Benchmark(
        backend=ops.backend,
        evidence=ops.evidence,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        commit=commit,
        environment=environment.capture(ops.device),
        threads=torch.get_num_threads() if ops.device.type == "cpu" else None,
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
    """A clock, unless the backend runs on a stand-in, whose times would mean nothing."""
    gc.freeze()  # Each graph capture collects garbage, and would walk every imported module.
    try:
        with torch.no_grad(), clock_for(ops.device) as clock:
            yield clock if ops.evidence == "device" else None
    finally:
        gc.unfreeze()


def run(
    ops: Ops,
    suite: Suite,
    *,
    model: Tensor | None = None,
    peer_names: Sequence[str] = peers.NAMES,
    commit: str | None = None,
    progress: Callable[[Measurement], None] = lambda measurement: None,
) -> Benchmark:
    deadline, result = time.monotonic() + suite.seconds, heading(ops, suite.name, commit)
    names = [name for name in peer_names if ops.evidence == "device" and name not in suite.without]
    rivals, versions, errors = peers.load(ops.device, names)
    missing = uncovered() | {name: f"it cannot be imported: {describe(error)}" for name, error in errors.items()}
    workload_of, measurements, warm_ups = workloads(ops.device, model), [], dict[str, float]()
    with contextlib.ExitStack() as stack:
        clock = stack.enter_context(session(ops))
        if suite.name == "targets" and clock and ops.device.type != "cpu":
            stack.enter_context(warm_up.empty_compiler_cache())
            try:
                for name in ("cold", "cached"):
                    warm_ups[name] = warm_up.seconds(ops, VOCAB)
            except RuntimeError as error:
                missing["warm_up"] = str(error)
        bandwidth = _bandwidth(ops.device, clock) if clock else None
        for case in suite.cases:
            if time.monotonic() > deadline:
                missing[str(case)] = f"the suite's {suite.seconds:g} seconds ran out"
                continue
            try:
                made = measure(ops, workload_of(case), () if case in suite.solo else rivals, clock, suite.effort)
            except (RuntimeError, MemoryError) as error:  # No memory for the inputs, or a lost device: keep the rest.
                made = Measurement(case=case, ours=Timing(who=ops.backend, outcome="raised", message=describe(error)))
            measurements.append(made)
            progress(measurements[-1])
            gc.collect()  # Frees this case's tensors and graphs.
    return dataclasses.replace(
        result,
        environment=dataclasses.replace(result.environment, libraries=versions | result.environment.libraries),
        bandwidth=bandwidth,
        warm_up_cold=warm_ups.get("cold"),
        warm_up_cached=warm_ups.get("cached"),
        missing=missing,
        measurements=tuple(measurements),
    )


def _bandwidth(device: torch.device, clock: Clock) -> float:
    source, target = torch.zeros((2, _COPY_BYTES // 4), device=device)
    timer = clock.timer(lambda: target.copy_(source), True)
    return float(f"{2 * _COPY_BYTES / min(timer.run() for _ in range(5)) * 1e6:.4g}")
