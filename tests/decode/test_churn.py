"""Requests come, move and go for a long time, and memory stays flat."""

import gc
import random
import sys
from collections import deque
from pathlib import Path

import pytest
import torch

import portable_sampling as ps

P = ps.SamplingParams
VOCAB, SLOTS = 8, 3
LEAN = {"penalties": False, "cuts": False, "max_logit_bias": 0, "max_allowed_token_ids": 0, "max_bad_word_tokens": 0}
SIDE = {"max_logprobs": 1, "max_logprob_token_ids": 1, "entropy": True, "sampling_mask": True}
LISTS = {"max_logit_bias": 1, "max_allowed_token_ids": 7, "max_bad_word_tokens": 2, "max_stop_sequence_tokens": 2}
FULL = SIDE | LISTS | {"logprobs_mode": "processed", "think_start": [1], "think_end": [2, 3]}
WISHES = [
    P(stop_token_ids=[0], min_tokens=2, top_k=6, top_p=0.9, min_p=0.01, logprobs=1, logprob_token_ids=[4]),
    P(stop_sequences=[[2, 3]], thinking_budget=2, presence_penalty=1, frequency_penalty=0.1, repetition_penalty=1.1),
    P(temperature=0, max_tokens=6, logit_bias={5: 0.5}, allowed_token_ids=range(7), bad_words=[[5, 5]]),
    P(pooling=True),
]


def churn(everything):
    """Yields the sampler after every step. Without `everything`, requests are greedy and only stop, move and route."""
    ops, rng, noise = ps.select("cpu", backend="eager"), random.Random(0), torch.Generator().manual_seed(0)
    drafter = ps.SuffixDrafter(ops, max_drafts=1, max_depth=2, store_tokens=32) if everything else None
    sampler = ps.Sampler(ops, VOCAB, SLOTS, 16, seed=0, routing=True, drafter=drafter, **(FULL if everything else LEAN))
    outputs, slots = ps.OutputQueue(sampler), torch.arange(SLOTS)
    row_slots, wishes = slots.repeat_interleave(1 + everything), [P(temperature=0, stop_token_ids=[0])]
    while True:
        while sampler.num_free_slots:
            sampler.add([rng.randrange(VOCAB)], rng.choice(WISHES if everything else wishes))
        run, routing = {}, row_slots
        if everything:
            run = {"drafts": sampler.draft(slots), "row_starts": torch.arange(SLOTS + 1) * 2}
            routing = sampler.next_inputs(row_slots, **run)[0]
            run |= {"mask": torch.tensor([[0x7F]], dtype=torch.int32), "mask_rows": slots[:1], "pooled": slots}
        out = sampler.step(torch.rand(len(row_slots), VOCAB, generator=noise), row_slots, routing=routing, **run)
        outputs.put(out, [sampler.request(slot) for slot in range(SLOTS)])
        slot, event = rng.randrange(SLOTS), rng.randrange(50)
        if event == 0:
            sampler.resume(sampler.preempt(slot))
        elif event == 1:
            sampler.preempt(slot)  # And never resumed.
        elif event == 2:
            sampler.remove(slot)
        elif event == 3:
            data = sampler.export_request(slot)
            sampler.remove(slot)
            sampler.import_request(data)
        for delta in outputs.get() if len(outputs) > 2 else ():
            if delta.finish and delta.request.slot is not None:
                sampler.remove(delta.request.slot)
        yield sampler


def resident_bytes():
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * 4096 if statm.exists() else 0


def census():
    """Python's live allocations, the entries of its containers, and live tensors and requests."""
    gc.collect()
    used = {"blocks": sys.getallocatedblocks(), "entries": 0, "tensors": 0, "requests": 0}
    for each in gc.get_objects():
        used["entries"] += len(each) if type(each) in (list, dict, set, deque) else 0
        used["tensors"] += type(each) is torch.Tensor
        used["requests"] += type(each) is ps.Request
    return used


def excess(steps, everything, each_step=lambda sampler: None):
    """What grew, in four fifths of `steps` after a warm-up, by more than the requests in progress can account for."""
    running = churn(everything)

    def run(count):
        for _ in range(count):
            each_step(next(running))

    # A census lists every object in the process, which takes megabytes, so none falls between the resident readings.
    run(max(steps // 5, 600 * everything))  # The bounded caches of every feature take 600 steps to fill.
    early = census() | {"resident": resident_bytes()}
    run(steps - steps // 5)
    late = {"resident": resident_bytes()} | census()
    bounds = {"blocks": 600, "entries": 300, "tensors": 100, "requests": 3 * SLOTS, "resident": 2**22}
    print({name: late[name] - early[name] for name in bounds})
    return {name: late[name] - early[name] for name, bound in bounds.items() if late[name] - early[name] > bound}


@pytest.mark.parametrize(
    ("steps", "everything"),
    [
        pytest.param(1_000, True, id="1,000 steps with every feature"),
        pytest.param(20_000, True, id="20,000 steps with every feature", marks=pytest.mark.long),
        pytest.param(100_000, False, id="100,000 lean steps", marks=pytest.mark.long),
    ],
)
def test_memory_stays_flat(steps, everything):
    assert excess(steps, everything) == {}


def test_a_leak_would_show():
    kept = []
    assert {"entries", "requests"} <= excess(600, False, lambda s: kept.extend(s._requests.values())).keys()


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
def test_a_leak_of_native_memory_would_show():
    kept = []
    assert "resident" in excess(10, False, lambda _: kept.append(torch.ones(2**23)))
