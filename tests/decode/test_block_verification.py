"""Block verification through a `Sampler`, with the drafter's loop of the manual."""

import itertools

import pytest
import torch
from scipy.stats import chisquare

import portable_sampling as ps

TARGET = torch.tensor([[0.5, 0.5], [0.85, 0.15]])
DRAFTER = torch.tensor([[0.85, 0.15], [0.85, 0.15]])
DRAFTS = 3


def decode(ops, requests, verification, seeds_of=lambda sampler: sampler.state.seeds):
    """Each request's first three tokens, and the mean number of tokens that its first step gave."""
    sampler = ps.Sampler(ops, 2, requests, 16, max_drafts=DRAFTS, verification=verification, penalties=False)
    slots = torch.tensor([sampler.add([0], ps.SamplingParams(seed=seed)) for seed in range(requests)])
    state, seeds, made = sampler.state, seeds_of(sampler), []
    rows, row_starts = slots.repeat_interleave(DRAFTS + 1), torch.arange(requests + 1) * (DRAFTS + 1)
    for _ in range(3):
        token, position, _ = sampler.next_inputs(slots)
        inputs = [token]
        for step in range(DRAFTS):
            logits = DRAFTER.log()[inputs[-1]]
            inputs.append(
                ops.gumbel_sample(logits, slots, state.temperature, seeds, position + 1 + step, drafting=True)
            )
        read = torch.stack(inputs, dim=1)
        drafted = {"drafts": read[:, 1:], "row_starts": row_starts, "draft_logits": DRAFTER.log()[read[:, :-1]]}
        made.append(sampler.step(TARGET.log()[read.flatten()], rows, **drafted).num_tokens)
    return state.history[:, 1:4], made[0].float().mean()


def p_value(texts):
    wanted = [TARGET[0, a] * TARGET[a, b] * TARGET[b, c] for a, b, c in itertools.product(range(2), repeat=3)]
    wanted = torch.tensor(wanted).double()
    counts = (texts * torch.tensor([4, 2, 1])).sum(dim=1).bincount(minlength=8)
    return chisquare(counts.double(), wanted / wanted.sum() * len(texts)).pvalue


def test_the_output_follows_the_target_and_more_drafts_are_accepted():
    ops = ps.select("cpu")
    (texts, by_block), (_, by_token) = (decode(ops, 2000, way) for way in ("block", "token"))
    assert p_value(texts) > 1e-3
    assert by_block > by_token + 0.1


def test_a_drafter_that_kept_its_noise_would_bias_the_output():
    texts, _ = decode(ps.select("cpu"), 2000, "block", lambda sampler: torch.arange(2000))
    assert p_value(texts) < 1e-6


def test_after_append_the_drafters_seed_depends_on_no_other_call():
    sampler = ps.Sampler(ps.select("cpu"), 9, 2, 16, max_drafts=DRAFTS, verification="block")
    slot = sampler.add([0], ps.SamplingParams(seed=3))
    sampler.append(slot, [4, 5])
    seed = int(sampler.state.seeds[slot])
    sampler.add([0], ps.SamplingParams())
    assert sampler.state.seeds[slot] == seed
    assert sampler.state.seeds[sampler.resume(sampler.preempt(slot))] == seed


def test_without_draft_logits_a_seed_keeps_its_tokens():
    def tokens(verification):
        sampler = ps.Sampler(ps.select("cpu"), 999, 1, 16, verification=verification)
        slot = sampler.add([0], ps.SamplingParams(seed=3))
        return [sampler.step(torch.zeros(1, 999), [slot]).tokens.item() for _ in range(4)]

    assert tokens("block") == tokens("token")


def test_an_unknown_way_is_refused():
    with pytest.raises(ValueError, match="verification must be 'token' or 'block', not 'blocks'"):
        ps.Sampler(ps.select("cpu"), 2, 1, 16, verification="blocks")
