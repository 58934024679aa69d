"""The documented traffic is what the collectives are given."""

from pathlib import Path

import pytest
import torch
from sharded_threads import columns, even_slices, on_ranks
from sharded_traffic import CONSISTENCY_CHECK, calculated, gathered, received, serving_batch

import portable_sampling as ps

EAGER = ps.select("cpu", backend="eager")
PAGE = (Path(__file__).parents[3] / "docs" / "tensor-parallel.md").read_text(encoding="utf-8")


def run(size, logits, call):
    """The result on the first rank, and its collectives."""

    def work(group):
        start, width = even_slices(logits.shape[1], size)[group.rank]
        shard = ps.VocabShard(EAGER, logits.shape[1], start, width, group=group)
        before = len(group.sent)
        return call(shard, columns(logits, start, width)), group.sent[before:]

    return on_ranks(size, work)[0]


@pytest.mark.parametrize("size", [2, 3, 4, 8, 64])
def test_the_table_by_ranks(size):
    logits, arguments = serving_batch(2)
    result, sent = run(size, logits, lambda shard, own: shard.sample(own, **arguments))
    assert torch.equal(result.tokens, EAGER.sample(logits, **arguments).tokens)
    assert sum(received(*call, size) for call in sent) == pytest.approx(calculated(size, rows=2))
    ours, gathering = calculated(size), gathered(size)
    assert f"| {size} | {ours:,.0f} | {gathering:,.0f} | {gathering / ours:.1f} |" in PAGE
    assert size > 8 or gathering >= 20 * ours


@pytest.mark.parametrize(
    ("cuts", "top_k", "top_p"),
    [("neither", False, False), ("`top_k`", True, False), ("`top_p`", False, True), ("both", True, True)],
)
def test_the_table_by_features(cuts, top_k, top_p):
    cells = []
    for penalties in (True, False):
        logits, arguments = serving_batch(1, 500, penalties, top_k, top_p)
        _, (check, *reduces, last) = run(2, logits, lambda shard, own, a=arguments: shard.sample(own, **a))
        assert check == ("all_reduce", CONSISTENCY_CHECK) and last == ("all_gather", 48)
        assert {kind for kind, _ in reduces} == {"all_reduce"}
        cells += [len(reduces) + 1, sum(size for _, size in reduces)]
    assert f"| {cuts} | {' | '.join(f'{cell:,}' for cell in cells)} |" in PAGE


@pytest.mark.parametrize(
    ("options", "settings", "collectives"),
    [
        ({}, {}, 2),
        ({}, {"top_p": 0.9}, 6),
        ({}, {"top_p": 0.9, "frequency_penalty": 1}, 11),
        ({"max_logprobs": 3}, {"top_p": 0.9, "frequency_penalty": 1}, 13),
    ],
)
def test_a_sampler_pays_for_what_its_requests_use(options, settings, collectives):
    def step(shard, own):
        sampler = ps.Sampler(shard, 500, 1, 8, **options)
        sent = shard._link._group.sent
        before = len(sent)
        sampler.step(own, [sampler.add([1], ps.SamplingParams(**settings))])
        return len(sent) - before

    assert run(2, serving_batch(1, 500)[0], step)[0] == 1 + collectives


def test_logprobs_take_two_collectives():
    logits, _ = serving_batch(3, 500)
    _, sent = run(2, logits, lambda shard, own: shard.topk_logprobs(own, torch.arange(3), 20))
    assert sent == [("all_reduce", CONSISTENCY_CHECK), ("all_reduce", 3 * 4), ("all_gather", 3 * (8 * 20 + 16))]


def test_values_never_change_the_traffic():
    logits, arguments = serving_batch(2, 500)
    _, usual = run(3, logits, lambda shard, own: shard.sample(own, **arguments))
    arguments["state"].top_k.fill_(499)
    arguments["state"].temperature[0] = 0
    assert run(3, logits * 0, lambda shard, own: shard.sample(own, **arguments))[1] == usual
