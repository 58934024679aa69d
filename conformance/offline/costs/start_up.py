"""The CPU time from `select` to a default sampler's first step. The time that the emulator takes is left out."""

import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

import portable_sampling as ps

from .results import VOCAB, StartUp

#: The most CPU-seconds that each start may take. They run in this order, and share a cache that starts empty.
TARGETS = {"cold": 45.0, "from the cache": 5.0}
_REQUESTS, _MAX_LENGTH = 256, 4096


def _cpu_seconds() -> float:
    used = os.times()
    return used.user + used.system + used.children_user + used.children_system


def measure(name: str, cache: str) -> StartUp:
    """Call it in a new process: importing Triton is part of the start."""
    os.environ["TRITON_CACHE_DIR"] = cache
    warnings.simplefilter("error", ps.FallbackWarning)  # A fallback would time another backend.
    logits, began = torch.randn(1, VOCAB).bfloat16(), _cpu_seconds()
    emulating: list[float] = []

    def off_the_clock(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.thread_time()
            result = function(*arguments)
            emulating.append(time.thread_time() - start)
            return result

        return call

    from ..cuda.toolchain import Emulated

    driver = Emulated()
    runner = off_the_clock(driver.runner)
    vars(driver)["runner"] = lambda variant: off_the_clock(runner(variant))
    driver.install()
    sampler = ps.Sampler(ps.select("cpu", backend="cuda"), VOCAB, _REQUESTS, _MAX_LENGTH)
    sampler.warm_up(logits.dtype)
    slot = sampler.add([1, 2, 3], ps.SamplingParams(temperature=0.7, top_k=50, top_p=0.9))
    sampler.step(logits, [slot])
    seconds = _cpu_seconds() - began - sum(emulating)
    variants = sum(file.endswith(".cubin") for _, _, files in os.walk(cache) for file in files)
    return StartUp(name=name, cpu_seconds=round(seconds, 2), variants=variants, target=TARGETS[name])
