"""Timing the host's part of uncaptured calls, side by side. Launches reach a libcuda that does nothing."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..cuda.stub_driver import StubDriver
from .results import VOCAB, HostCost

_FIRST_CALLS = 4  # They compile, and fill what later ones keep.
_ROUNDS, _CALLS_PER_ROUND = 100, 20


class Contender(NamedTuple):
    call: Callable[[], object]
    #: Called before each of its turns, off the clock.
    prepare: Callable[[], object] = lambda: None


def host_costs(driver: StubDriver, contenders: Sequence[Contender]) -> list[HostCost]:
    """Each one's best round. They take turns, so that a busy spell affects all alike."""
    launches, best = [_launches(driver, each) for each in contenders], [float("inf")] * len(contenders)
    for _ in range(_ROUNDS):
        for at, (call, prepare) in enumerate(contenders):
            prepare()
            start = time.thread_time_ns()
            for _ in range(_CALLS_PER_ROUND):
                call()
            best[at] = min(best[at], (time.thread_time_ns() - start) / _CALLS_PER_ROUND / 1000)
    return [HostCost(microseconds=round(us, 1), launches=count) for us, count in zip(best, launches, strict=True)]


def _launches(driver: StubDriver, contender: Contender) -> int:
    call, prepare = contender
    prepare()
    for _ in range(_FIRST_CALLS):
        before = driver.launches
        call()
    by_triton = driver.launches - before
    by_torch = _TorchLaunches()
    with by_torch:  # Only now: under a dispatch mode, a step is made as for a capture.
        call()
    return by_triton + by_torch.count


class _TorchLaunches(TorchDispatchMode):
    """Counts the torch ops that would launch a kernel, and refuses any whose work would pass for host time."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or "empty" in func.__name__):
            self.count += 1
            if any(isinstance(x, torch.Tensor) and x.numel() >= VOCAB for x in (*args, result)):
                raise RuntimeError(f"{func} works on a whole row of logits, which the CPU would do on the clock")
        return result
