"""Print the tables of docs/speculation.md: PYTHONPATH=tests/support python -m drafter.measure."""

import statistics
import time

import torch
from drafter.replay import SCENARIOS, compare, ints, recorded_edits

import portable_sampling as ps


def acceptance(ops):
    tokens = sum(len(output) for _, output in recorded_edits())
    print(f"{tokens} tokens: accepted, by the tree, ratio; drafted, by the tree; tokens per step")
    for name, settings in SCENARIOS.items():
        ours, tree = compare(ops, **settings)
        counts = f"{ours[1]} | {tree[1]} | {ours[1] / tree[1]:.1%} | {ours[0]} | {tree[0]}"
        print(f"| {name} | {counts} | {tokens / ours[2]:.2f} |")


def look_up_time(ops, requests=32):
    """Each store is full: random outputs, and then the recorded ones. The sizes take turns, so they share any noise."""
    traces, generator = recorded_edits(), torch.Generator().manual_seed(0)
    rows = [prompt + output[: 20 + request] for request, (prompt, output) in enumerate((traces * 3)[:requests])]
    history, lengths = ints(*(row + [0] * (512 - len(row)) for row in rows)), ints(*map(len, rows))
    drafters = {size: ps.SuffixDrafter(ops, store_tokens=size) for size in (2**12, 2**15, 2**18, 2**21)}
    for size, drafter in drafters.items():
        for _ in range(size // 4096):
            filler = torch.randint(49152, (1, 4096), generator=generator, dtype=torch.int32)
            drafter.remember(ints(0), filler, ints(0), ints(4096))
        for _, output in traces:
            drafter.remember(ints(0), ints(output), ints(0), ints(len(output)))
    times = {size: [] for size in drafters}
    for _ in range(51):
        for size, drafter in drafters.items():
            start = time.process_time()
            drafter.propose(torch.arange(requests), history, lengths)
            times[size].append(time.process_time() - start)
    for size, samples in times.items():
        print(f"{size} tokens in the store: {statistics.median(samples) * 1000:.1f} ms of CPU time")


if __name__ == "__main__":
    torch.set_num_threads(1)
    eager = ps.select("cpu", backend="eager")
    acceptance(eager)
    look_up_time(eager)
