"""What a sharded step sends and launches."""

import threading
from collections import Counter
from unittest import mock

import pytest
import torch
from sharded_threads import columns, even_slices, on_ranks

import portable_sampling as ps
from portable_sampling.decode.sharded import step as sharded_step
from portable_sampling_conformance.offline.costs.torch_calls import TorchCalls
from portable_sampling_conformance.probes.numba_calls import watching_calls

EAGER = ps.select("cpu", backend="eager")
VOCAB, CHECK = 512, ("all_gather", 16)
EVERY_OUTPUT = {"max_logprobs": 3, "max_logprob_token_ids": 2, "entropy": True, "sampling_mask": True}


def step_of(ops, logits, rows, drafts=0, **options):
    """A function that makes a step with `rows` rows."""
    sampler, requests = ps.Sampler(ops, VOCAB, rows, 32, max_drafts=drafts, seed=0, **options), rows // (drafts + 1)
    params = ps.SamplingParams(top_k=50, top_p=0.9, frequency_penalty=1)
    slots = torch.tensor([sampler.add([1], params) for _ in range(requests)]).repeat_interleave(drafts + 1)
    given = {"drafts": torch.zeros(requests, drafts).long(), "row_starts": torch.arange(0, rows + 1, drafts + 1)}
    return lambda: sampler.step(logits, slots, **given if drafts else {})


def on_first_rank(size, measure, rows, ops=EAGER, **options):
    def work(group):
        start, width = even_slices(VOCAB, size)[group.rank]
        own = columns(torch.zeros(rows, VOCAB, dtype=torch.bfloat16), start, width)
        return measure(step_of(ps.VocabShard(ops, VOCAB, start, width, group=group), own, rows, **options), group)

    return on_ranks(size, work)[0]


def sent(step, group):
    before = len(group.sent)
    step()
    return group.sent[before:]


@pytest.mark.parametrize(
    ("size", "rows", "drafts", "window"),
    [(2, 1, 0, 1), (2, 32, 0, 16), (8, 32, 0, 4), (64, 32, 0, 1), (4, 9, 0, 3), (8, 128, 3, 21), (2, 4, 3, 4)],
)
def test_a_rank_gets_only_the_rows_of_its_window(size, rows, drafts, window):
    exchange = ("all_gather", rows * VOCAB * 2 // size) if window == rows else ("all_to_all", window * VOCAB * 2)
    compared = 2 * rows + (rows + 1 if drafts else 0)  # Slots and positions, and then drafts and row starts.
    wanted = [CHECK, exchange, ("all_gather", (window + compared) * 8)]
    assert on_first_rank(size, sent, rows, drafts=drafts) == wanted


def test_side_outputs_take_no_further_collective():
    per_row = 8 + (12 * 4 + 8) + 4 * 2 + 4 + VOCAB // 8
    wanted = [CHECK, ("all_to_all", 2 * VOCAB * 2), ("all_gather", 2 * per_row + 4 * 16)]
    assert on_first_rank(2, sent, 4, **EVERY_OUTPUT) == wanted


@pytest.mark.parametrize(
    ("size", "rows", "options", "most"),
    [(2, 1, {}, 8), (2, 32, {}, 9), (8, 32, {"max_logprobs": 3, "drafts": 1}, 17), (3, 32, EVERY_OUTPUT, 25)],
)
def test_a_step_makes_few_launches(size, rows, options, most):
    """The count has the kernels, and the torch calls that an accelerator would make."""

    def count(step, group):
        step()
        before = kernels[threading.get_ident()]
        with TorchCalls() as calls:
            step()
        return kernels[threading.get_ident()] - before, calls.count

    kernels, ops = Counter(), ps.select("cpu", backend="cpu")
    with (
        mock.patch.object(sharded_step, "on_host", lambda tensor: False),
        watching_calls(lambda *_: kernels.update([threading.get_ident()])),
    ):
        num_kernels, num_torch_calls = on_first_rank(size, count, rows, ops, **options)
    assert num_kernels >= 3 and num_kernels + num_torch_calls <= most
