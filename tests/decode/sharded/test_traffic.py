"""What a sharded step sends and launches."""

import pytest
import torch
from sharded_threads import columns, even_slices, on_ranks

import portable_sampling as ps
from portable_sampling_conformance.offline.costs.torch_calls import TorchCalls

EAGER = ps.select("cpu", backend="eager")
VOCAB, CHECK = 512, ("all_reduce", 32)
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
    wanted = [CHECK, ("all_to_all", window * VOCAB * 2), ("all_gather", window * 8)]
    assert on_first_rank(size, sent, rows, drafts=drafts) == wanted


def test_side_outputs_take_no_further_collective():
    per_row = 8 + (12 * 4 + 8) + 4 * 2 + 4 + VOCAB // 8
    wanted = [CHECK, ("all_to_all", 2 * VOCAB * 2), ("all_gather", 2 * per_row)]
    assert on_first_rank(2, sent, 4, **EVERY_OUTPUT) == wanted


@pytest.mark.parametrize(("options", "most"), [({}, 3), ({"max_logprobs": 3, "drafts": 1}, 11)])
def test_few_torch_calls_beside_the_backends_kernels(options, most):
    def count(step, group):
        step()
        with TorchCalls() as calls:
            step()
        return calls.count

    assert on_first_rank(2, count, 32, ps.select("cpu", backend="cpu"), **options) <= most
