"""The settings of `SamplingParams` that belong to no stage."""

import json

import pytest
import torch

import portable_sampling as ps

P = ps.SamplingParams


def new_sampler():
    return ps.Sampler(ps.select("cpu", backend="eager"), 1000, 4, 8, seed=0)


def run_to_the_end(sampler, slot):
    outs = []
    while not outs or not outs[-1].finish:
        outs.append(sampler.step(torch.zeros(1, 1000), [slot]))
    return [int(out.tokens) for out in outs], ps.Finish(int(outs[-1].finish))


def test_a_seed_of_minus_one_is_no_seed():
    assert P(seed=-1) == P(seed=torch.tensor(-1)) == P()
    assert (P(seed=-2).seed, P(seed=2**64 - 1).seed) == (-2, 2**64 - 1)
    sampler = new_sampler()
    slots = [sampler.add([1], P(seed=-1)) for _ in range(4)]
    assert len(set(sampler.step(torch.zeros(4, 1000), slots).tokens[:, 0].tolist())) == 4


def test_an_export_that_was_seeded_with_minus_one_keeps_its_tokens():
    """Release 0.1 took -1 for a seed. It has the same 64 bits as 2^64 - 1."""
    sampler = new_sampler()
    slot = sampler.add([1], P(seed=2**64 - 1))
    data = json.loads(json.dumps(sampler.export_request(slot)))
    data["seed"] = data["params"]["seed"] = -1
    assert run_to_the_end(sampler, sampler.import_request(data)) == run_to_the_end(sampler, slot)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"max_length": 5}, 2),
        ({"max_length": 5, "max_tokens": 1}, 1),
        ({"max_length": 5, "max_tokens": 4, "min_tokens": 4}, 2),
        ({"max_length": 4096}, 5),
    ],
)
def test_max_length_counts_the_prompt(settings, count):
    sampler = new_sampler()
    slot = sampler.add([1, 2, 3], P(**settings))
    for each in (sampler.import_request(json.loads(json.dumps(sampler.export_request(slot)))), slot):
        tokens, finish = run_to_the_end(sampler, each)
        assert (len(tokens), finish) == (count, ps.Finish.LENGTH)


def test_a_prompt_that_fills_max_length_can_only_be_scored():
    sampler = new_sampler()
    with pytest.raises(ValueError, match="prompt_ids has 3 tokens, but max_length = 3 allows 2"):
        sampler.add([1, 2, 3], P(max_length=3))
    assert sampler.add([1, 2, 3], P(max_length=3, max_tokens=0)) == 0
