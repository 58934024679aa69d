"""Compare a sharded step with gathering the logits, on gloo ranks over loopback. See docs/tensor-parallel.md."""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import portable_sampling as ps

VOCAB = 151_936
WARM_UP_STEPS = 3
PARAMS = ps.SamplingParams(temperature=0.8, top_k=50, top_p=0.9)
ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"

Step = Callable[[], Tensor]


def make_steps(batch: int, options: argparse.Namespace) -> dict[str, Step]:
    """Return a function for each way to sample from this rank's slice. Each makes a step and returns its tokens."""
    ops, size = ps.select("cpu", backend=options.backend), dist.get_world_size()
    width = -(-VOCAB // size)
    start = dist.get_rank() * width
    logits = torch.randn((batch, size * width), generator=torch.Generator().manual_seed(0)) * 3
    own = logits[:, start : start + width].bfloat16().contiguous()

    def gathered() -> Tensor:
        slices = own.new_empty((size * batch, width))
        getattr(dist, ALL_GATHER)(slices, own)
        return torch.cat(slices.split(batch), dim=1)[:, :VOCAB]

    def step_of(ops: ps.Ops | ps.VocabShard, get_logits: Callable[[], Tensor]) -> Step:
        max_len = options.steps + WARM_UP_STEPS + 8
        sampler = ps.Sampler(ops, VOCAB, batch, max_len, seed=0, max_logprobs=options.logprobs)
        slots = torch.tensor([sampler.add([1, 2, 3], PARAMS) for _ in range(batch)])
        return lambda: sampler.step(get_logits(), slots).tokens

    shard = ps.VocabShard(ops, VOCAB, start, width, host_group=dist.new_group())
    return {"VocabShard": step_of(shard, lambda: own), "gathering": step_of(ops, gathered)}


def count(step: Step) -> dict[str, int]:
    """Count what one step sends and launches, apart from the consistency check, which runs on the host."""
    # These are imported late, so that an older release can be timed without them.
    from portable_sampling.decode.sharded.link import Link
    from portable_sampling_conformance.offline.costs.torch_calls import TorchCalls
    from portable_sampling_conformance.probes.numba_calls import watching_calls

    calls, kernels, received = TorchCalls(), [], []

    def watched(name: str) -> contextlib.AbstractContextManager[object]:
        collective = getattr(dist, name)

        def run(output: Tensor, *rest: Any) -> None:
            before = calls.count
            collective(output, *rest)
            calls.count = before
            received.append(output.nbytes - output.nbytes // dist.get_world_size())

        return mock.patch.object(dist, name, run)

    with (
        mock.patch.object(Link, "_compare", return_value=[]),
        watched("all_to_all_single"),
        watched(ALL_GATHER),
        watching_calls(lambda name, types: kernels.append(name)),
        calls,
    ):
        step()
    return {
        "collectives": len(received),
        "bytes received": sum(received),
        "torch calls": calls.count,
        "kernels": len(kernels),
    }


def median_milliseconds(steps: dict[str, Step], repeats: int) -> dict[str, float]:
    """The ways take turns, so that a change in the machine's load affects them alike."""
    seconds: dict[str, list[float]] = {way: [] for way in steps}
    for _ in range(repeats):
        for way, step in steps.items():
            dist.barrier()
            started = time.perf_counter()
            step()
            seconds[way].append(time.perf_counter() - started)
    return {way: 1000 * statistics.median(each) for way, each in seconds.items()}


def run_rank(rank: int, options: argparse.Namespace, store: Path) -> None:
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=options.ranks)
    for batch in options.batch:
        steps = make_steps(batch, options)
        for _ in range(WARM_UP_STEPS):
            if not torch.equal(*(step() for step in steps.values())):
                raise RuntimeError("the two ways gave different tokens")
        if options.counts:
            figures = {
                way: ", ".join(f"{n:,} {name}" for name, n in count(step).items()) for way, step in steps.items()
            }
        else:
            figures = {way: f"{each:.3f} ms" for way, each in median_milliseconds(steps, options.steps).items()}
        for way, figure in figures.items() if rank == 0 else ():
            print(f"batch {batch}, {way}: {figure}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--logprobs", type=int, help="also report this many of the best tokens")
    parser.add_argument("--steps", type=int, default=100, help="how many steps to time")
    parser.add_argument("--counts", action="store_true", help="count collectives, bytes and launches, and time nothing")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, Path(folder) / "store"), options.ranks)


if __name__ == "__main__":
    main()
