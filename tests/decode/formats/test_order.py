"""A body that lists its sampling steps is accepted only if we draw from the distribution which that order gives."""

import math
import random

import pytest
import torch

import portable_sampling as ps

P = ps.SamplingParams
LLAMA_CPP = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]


@pytest.mark.parametrize("samplers", [LLAMA_CPP, ";".join(LLAMA_CPP), "edskypmxt"], ids=["list", "names", "letters"])
@pytest.mark.parametrize(
    ("body", "added"),
    [
        ({}, {}),
        ({"temperature": 0.7, "top_k": 40, "repetition_penalty": 1.1, "dry_multiplier": 0.8}, {}),
        ({"temperature": 0.7, "top_k": 40, "min_p": 0.05}, {"temperature_last": True}),
        ({"top_k": 40, "top_p": 0.95, "min_p": 0.05}, {"top_p_over": "top_k"}),
        ({"temperature": 0.8, "top_p": 0.95, "min_p": 0.05}, {"top_p_over": "top_k", "temperature_last": True}),
        ({"temperature": 0, "top_k": 40, "top_p": 0.95, "min_p": 0.05}, {}),
    ],
)
def test_llama_cpps_default_order(samplers, body, added):
    assert P.from_openai(body | {"samplers": samplers}) == P(**body, **added)


@pytest.mark.parametrize(
    "keys",
    [{"n_predict": -1}, {"cache_prompt": True}, {"repeat_penalty": 1}, {"return_logprob": False}, {"options": {}}],
    ids=str,
)
def test_a_key_that_only_one_server_has_does_not_change_the_order(keys):
    cuts = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    assert P.from_openai(cuts | keys) == P(**cuts)
    order = {"top_p_over": "top_k", "temperature_last": True}
    assert P.from_openai(cuts | keys, defaults=P(**order)) == P(**cuts, **order)
    assert P.from_openai(cuts | keys | {"samplers": "mkpt"}, defaults=P(**order)) == P(**cuts, temperature_last=True)


def test_a_step_that_the_list_leaves_out():
    body = {"temperature": 0.5, "top_k": 5, "top_p": 0.9}
    assert P.from_openai(body | {"samplers": ["Top-K"]}) == P(top_k=5)
    assert P.from_openai(body | {"samplers": []}) == P(**body)
    assert P.from_openai(body | {"sampler_priority": ["top_p"]}) == P(**body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"samplers": "mpk", "top_k": 9, "top_p": 0.95, "min_p": 0.05}, "runs top_p before top_k"),
        ({"samplers": LLAMA_CPP, "top_p": 0.95, "min_p": 0.05, "top_p_over": "kept"}, "runs top_p before min_p"),
        ({"samplers": LLAMA_CPP, "temperature": 0, "xtc_probability": 1}, "runs xtc_probability before temperature"),
        ({"samplers": "pp", "top_p": 0.5}, "runs top_p twice"),
        ({"samplers": ["infill"]}, "there is no step 'infill'"),
    ],
)
def test_an_order_that_matters_is_refused(body, message):
    with pytest.raises(ValueError, match=f"cannot honour samplers = .*{message}"):
        P.from_openai(body)


def run_step(name, value, x):
    """One step on one row, written from its definition. The history is the one token 0."""
    probabilities = x.softmax(0)
    if name == "temperature":
        return x / value if value else x.masked_fill(x < x.max(), -math.inf)
    if name == "repetition_penalty":
        return torch.cat([x[:1] / value if x[0] > 0 else x[:1] * value, x[1:]])
    if name == "top_k":
        keep = x >= x.topk(value).values[-1]
    elif name == "min_p":
        keep = probabilities >= value * probabilities.max()
    elif name == "top_p":
        keep = (probabilities * (x > x[:, None])).sum(1) < value
    else:
        keep = x >= x.max() - value * x[x.isfinite()].std(correction=0)
    return x.masked_fill(~keep, -math.inf)


def test_an_accepted_order_gives_its_own_distribution():
    choices = {"temperature": [0, 0.5, 2], "repetition_penalty": [3], "top_k": [1, 6], "min_p": [0.2], "top_p": [0.7]}
    choices["top_n_sigma"] = [1.5]
    options = {"max_logprobs": 12, "logprobs_mode": "processed", "stages": ["top_n_sigma", "temperature_last"]}
    sampler = ps.Sampler(ps.select("cpu", backend="eager"), 12, 1, 8, **options)
    chance, generator, accepted = random.Random(0), torch.Generator().manual_seed(0), 0
    for _ in range(300):
        body = {name: chance.choice(choices[name]) for name in chance.sample(list(choices), chance.randint(2, 4))}
        try:
            params = P.from_openai(body | {"samplers": list(body)})
        except ValueError:
            continue
        accepted += 1
        wanted = logits = torch.randn(12, generator=generator) + 1.5 * torch.eye(12)[0]
        for name, value in body.items():
            wanted = run_step(name, value, wanted)
        out = sampler.step(logits[None], [slot := sampler.add([0], params)])
        got = torch.zeros(12).scatter(0, out.logprob_ids[0, 1:].long(), out.logprobs[0, 1:].exp())
        got = torch.eye(12)[out.tokens.item()] if params.temperature == 0 else got
        assert torch.allclose(got, wanted.softmax(0), atol=1e-5), body
        sampler.remove(slot)
    assert 130 < accepted < 250
