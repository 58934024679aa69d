"""How long a new process takes to its first step: `python -m ...start_up BACKEND DEVICE VOCAB` prints it.

The clock starts after `import torch`, so this module imports the core only once it runs.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

from .results import StartUp

_REQUESTS, _MAX_LENGTH = 32, 8192
_CACHES = ("TRITON_CACHE_DIR", "NUMBA_CACHE_DIR")


def cold_and_cached(backend: str, device: str, vocab: int, timeout: float) -> tuple[StartUp, StartUp]:
    """With empty compiler caches, and again with what that left. Raises a `RuntimeError` on a failure or a timeout."""
    command = [sys.executable, "-m", __name__, backend, device, str(vocab)]
    deadline, found = time.monotonic() + timeout, []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            environment, left = os.environ | dict.fromkeys(_CACHES, cache), deadline - time.monotonic()
            try:
                done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=left)
            except subprocess.TimeoutExpired:
                raise RuntimeError(f"it took over {timeout:.0f} seconds") from None
            if done.returncode:
                raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
            seconds, cpu_seconds = map(float, done.stdout.split()[-2:])
            found.append(StartUp(seconds=seconds, cpu_seconds=cpu_seconds))
    return found[0], found[1]


def _cpu_seconds() -> float:
    used = os.times()
    return used.user + used.system + used.children_user + used.children_system


def main(backend: str, device: str, vocab: str) -> None:
    on_cpu = torch.device(device).type == "cpu"
    logits = torch.randn(1, int(vocab), device=device, dtype=torch.float32 if on_cpu else torch.bfloat16)
    logits[0, 0].item()  # Starting the device is not part of it.
    began, used = time.perf_counter(), _cpu_seconds()

    import portable_sampling as ps

    sampler = ps.Sampler(ps.select(device, backend=backend), int(vocab), _REQUESTS, _MAX_LENGTH)
    if not on_cpu:  # An engine there compiles ahead for whatever a request may ask.
        sampler.warm_up(logits.dtype)
    slot = sampler.add([1, 2, 3], ps.SamplingParams(temperature=0.7, top_k=50, top_p=0.9))
    sampler.step(logits, [slot]).tokens.tolist()
    print(f"{time.perf_counter() - began:.2f} {_cpu_seconds() - used:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
