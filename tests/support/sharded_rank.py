"""One of four real processes: `sharded_rank.py RANK FOLDER`. It saves what it saw, and test_processes.py checks it."""

import contextlib
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from sharded_threads import columns, even_slices, slices_between

import portable_sampling as ps

WORLD = 4
SHORT_TIME_OUT = 5
VOCAB = 5003


def serving_batch():
    """bfloat16 logits from flat to peaked, with top-k 50 and top-p 0.9."""
    slots, ones = torch.arange(8), torch.ones(8)
    logits = torch.randn((8, VOCAB), generator=torch.Generator().manual_seed(0)) * (slots % 4)[:, None] ** 2 / 2
    state = ps.SlotState(temperature=ones * 0.8, seeds=slots + 100, top_k=torch.full((8,), 50), top_p=ones * 0.9)
    return logits.bfloat16(), {"slots": slots, "positions": slots + 7, "state": state}


def serve(ops, group, rank, size):
    logits, arguments = serving_batch()
    start, width = even_slices(VOCAB, size)[rank]
    shard, own = ps.VocabShard(ops, VOCAB, start, width, group=group), columns(logits, start, width)
    tokens = shard.sample(own, **arguments).tokens
    return {"tokens": tokens, "logprobs": shard.topk_logprobs(own, tokens, 5)}


def generate(ops, cut=lambda logits: logits, seed=None):
    sampler = ps.Sampler(ops, 1000, 2, 32, max_logprobs=2, seed=seed)
    slots = [sampler.add([1, 2], ps.SamplingParams(top_p=p, presence_penalty=1.0)) for p in (0.8, 1.0)]
    steps = torch.randn((4, 2, 1000), generator=torch.Generator().manual_seed(0))
    return sampler.seed, [sampler.step(cut(logits), slots).tokens.tolist() for logits in steps]


def step_with_prompt(shard, prompt, width):
    sampler = ps.Sampler(shard, 1000, 1, 8, seed=0)
    return sampler.step(torch.zeros(1, width), [sampler.add(prompt)])


def outcome(call):
    started = time.monotonic()
    try:
        return call().tokens.tolist(), 0.0
    except (ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}", time.monotonic() - started


def small_call(ops, group, rank):
    start, width = even_slices(1000, dist.get_world_size(group))[rank]
    shard = ps.VocabShard(ops, 1000, start, width, group=group)
    state = ps.SlotState(temperature=torch.zeros(1), seeds=torch.zeros(1).long(), top_p=torch.ones(1))

    def call(rows=2, extra_columns=0):
        logits, zeros = torch.arange(1000.0).expand(rows, -1), torch.zeros(rows).long()
        return outcome(lambda: shard.sample(columns(logits, start, width + extra_columns), zeros, zeros, state))

    return call


def main(rank, folder):
    patience = timedelta(seconds=300)
    dist.init_process_group("gloo", (folder / "store").as_uri(), patience, WORLD, rank)
    ops, seen = ps.select("cpu", backend="eager"), {}
    groups = {size: dist.new_group(list(range(size)), patience) for size in (2, 3)} | {WORLD: None}
    for size, group in groups.items():
        if rank < size:
            seen[size] = serve(ops, group, rank, size)
        dist.barrier()

    start, width = slices_between(0, 3, 3, 700, 1024)[rank]
    shard = ps.VocabShard(ops, 1000, start, width, host_group=dist.new_group(timeout=patience))
    seen["sampler"] = generate(shard, lambda logits: columns(logits, start, width))

    seen["other prompt"] = outcome(lambda: step_with_prompt(shard, [1, 2 + (rank == 3)], width))

    call = small_call(ops, None, rank)
    seen["other rows"] = call(rows=2 + (rank == 1))
    seen["other width"] = call(extra_columns=int(rank == 2))
    seen["no rows"] = call(rows=0)
    seen["afterwards"] = call()

    # A failure spoils its group, so each has its own.
    members = range(WORLD), range(WORLD), range(WORLD - 1)
    groups = [dist.new_group(list(ranks), timedelta(seconds=SHORT_TIME_OUT)) for ranks in members]
    silent, dies_inside, dies_before = (
        small_call(ops, group, rank) if rank in ranks else None for group, ranks in zip(groups, members, strict=True)
    )

    def leave(*_):
        torch.save(seen, folder / f"{rank}.pt")
        os._exit(0)

    if rank != 3:
        seen["silent"] = silent()
        seen["after silence"] = silent()
    dist.barrier()
    with mock.patch.object(dist, "all_to_all_single", leave) if rank == 3 else contextlib.nullcontext():
        seen["dies inside"] = dies_inside()
    if rank != 2:
        seen["dies before"] = dies_before()
    leave()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
