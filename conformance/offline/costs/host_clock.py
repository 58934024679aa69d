"""Timing the host's part of uncaptured calls, side by side. Launches reach a libcuda that does nothing."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..cuda.stub_driver import StubDriver
from .results import VOCAB, HostCost
from .torch_calls import TorchCalls

_FIRST_CALLS = 4  # These calls compile the kernels and fill the caches.
_ROUNDS, _CALLS_PER_ROUND = 100, 20


class Contender(NamedTuple):
    call: Callable[[], object]
    #: This is called before each of the contender's turns, and is not timed.
    prepare: Callable[[], object] = lambda: None


def host_costs(driver: StubDriver, contenders: Sequence[Contender]) -> list[HostCost]:
    """Returns each contender's best round. They take turns, so that a busy machine slows all of them alike."""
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
        call()
    before, by_torch = driver.launches, TorchCalls()
    with by_torch:
        call()
    if by_torch.largest >= VOCAB:
        raise RuntimeError("a torch op works on a whole row of logits, and the CPU's work would count as host time")
    return driver.launches - before + by_torch.count
