"""`top_p_over` keeps the same tokens on every route, and needs nothing new of a backend."""

import functools

import pytest
import torch

import portable_sampling as ps
from portable_sampling.ops.rows import unpack_bits

P = ps.SamplingParams
EAGER, REFERENCE = ps.select("cpu", backend="eager"), ps.select("cpu", backend="reference")
ROW = torch.tensor([0.24, 0.2, 0.16, 0.15, 0.13, 0.12]).log()
CUTS = {"top_k": 5, "min_p": 0.6}
#: Each request's settings, and how many of the best tokens it keeps.
REQUESTS = [
    ({"top_p": 0.48, "top_p_over": "all"}, 3),
    ({"top_p": 0.55, "top_p_over": "top_k"}, 3),
    ({"top_p": 0.48, "top_p_over": "top_k"}, 2),
    ({"top_p": 0.55}, 2),
    ({"top_p": 0.95, "top_p_over": "all"}, 4),
    ({"top_p": 0.55, "top_p_over": "top_k", "min_p": 0}, 3),
    *[({"top_p": 0.2}, 1)] * 4,
]


class Released(ps.Backend):
    """A backend that was written before the setting existed."""

    name = "released"

    def __init__(self, has_sample):
        self.has_sample = has_sample

    def implementations(self, device):
        def apply_top_k_top_p(logits, slots, temperature, top_k=None, top_p=None):
            EAGER.apply_top_k_top_p(logits, slots, temperature, top_k, top_p)

        def sampling_mask(logits, slots, temperature, top_k=None, top_p=None, min_p=None):
            return EAGER.sampling_mask(logits, slots, temperature, top_k, top_p, min_p)

        @functools.wraps(EAGER.sample)
        def sample(**given):
            assert given["state"].stages is None
            return EAGER.sample(**given)

        functions = {name: getattr(EAGER, name) for name in EAGER.providers if name != "sample"}
        functions |= {"apply_top_k_top_p": apply_top_k_top_p, "sampling_mask": sampling_mask}
        return functions | ({"sample": sample} if self.has_sample else {})


BACKENDS = {
    "eager": lambda: EAGER,
    "released": lambda: ps.select("cpu", backend=Released(True), strict=True, verify=False),
    "released, with single ops": lambda: ps.select("cpu", backend=Released(False), strict=True, verify=False),
}


def steps(ops, count, **options):
    sampler = ps.Sampler(ops, len(ROW), len(REQUESTS), 100, **options)
    slots = [sampler.add([0], P(seed=seed, **CUTS | own)) for seed, (own, _) in enumerate(REQUESTS)]
    return [sampler.step(ROW.repeat(len(slots), 1), slots) for _ in range(count)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_request_draws_from_its_own_set(backend):
    ops = BACKENDS[backend]()
    tokens = torch.stack([out.tokens[:, 0] for out in steps(ops, 30)])
    assert (tokens.amax(0) + 1).tolist() == [count for _, count in REQUESTS]
    assert tokens[:5].equal(torch.stack([out.tokens[:, 0] for out in steps(REFERENCE, 5)]))
    (out,) = steps(ops, 1, sampling_mask=True)
    assert unpack_bits(out.sampling_mask, len(ROW)).sum(1).tolist() == [count for _, count in REQUESTS]


def test_a_direct_call_with_the_new_keywords_goes_to_the_next_backend():
    ops, logits = ps.select("cpu", backend=Released(True), verify=False), ROW[None].clone()
    tables = torch.ones(1), torch.tensor([5]), torch.tensor([0.48]), torch.tensor([0.6]), torch.tensor([2]).int()
    assert ops.sampling_mask(logits, torch.tensor([0]), *tables).item() == 0b111
    ops.apply_top_k_top_p(logits, torch.tensor([0]), *tables)
    assert logits.isfinite().sum() == 3


@pytest.mark.parametrize(
    "own", [{"top_p": 0.5}, {"top_k": 3, "min_p": 0.1}, {"top_p": 0.5, "top_k": 3, "top_p_over": "top_k"}]
)
def test_it_costs_nothing_where_it_cannot_change_the_total(own):
    sampler = ps.Sampler(EAGER, len(ROW), 1, 8)
    sampler.step(ROW[None], [sampler.add([0], P(**{"top_p_over": "all"} | own))])
    assert "top_p_over" not in sampler.explain() and sampler.state.stages is None


def test_another_word_is_refused():
    with pytest.raises(ValueError, match="top_p_over must be 'kept' or 'top_k' or 'all', not 'top-k'"):
        P(top_p_over="top-k")
