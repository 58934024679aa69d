"""`SamplingParams.from_openai`."""

import dataclasses
import json
import math

import pytest
import torch
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

import portable_sampling as ps

P = ps.SamplingParams

#: The sampling fields of llama.cpp's server, turned off as its clients do it.
LLAMA_CPP_NEUTRAL = json.loads("""{
    "dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "n_predict": -1, "seed": -1, "stop": [], "grammar": "",
    "typical_p": 1.0, "repeat_penalty": 1.0, "repeat_last_n": 64, "top_n_sigma": -1.0, "min_keep": 0,
    "dry_multiplier": 0.0, "dry_base": 2, "dry_penalty_last_n": 64, "dry_sequence_breakers": [":", "*"],
    "xtc_probability": 0.0, "xtc_threshold": 0.2, "mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1,
    "logit_bias": [], "n_probs": 0, "ignore_eos": false, "post_sampling_probs": false, "cache_prompt": true
}""")


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ({"model": "m", "messages": [], "stream": True, "n": 3, "best_of": 3, "echo": True, "user": "u"}, {}),
        ({"stop": None, "response_format": {"type": "text"}, "use_beam_search": False, "top_logprobs": 0}, {}),
        ({"pooling": True, "extra": "anything", "ignore_eos": True, "bad_words": [], "logit_bias": {}}, {}),
        (LLAMA_CPP_NEUTRAL, {}),
        ({"temperature": 0.7, "top_p": None, "top_k": 20.0, "seed": 0}, {"temperature": 0.7, "top_k": 20, "seed": 0}),
        ({"temperature": "0.7", "max_tokens": " 16 ", "seed": "-1"}, {"temperature": 0.7, "max_tokens": 16}),
        ({"seed": -2}, {"seed": -2}),
        ({"max_tokens": 5, "max_completion_tokens": 9}, {"max_tokens": 9}),
        ({"max_tokens": 5, "max_completion_tokens": None}, {"max_tokens": 5}),
        ({"max_tokens": 5, "max_completion_tokens": -1}, {}),
        ({"max_output_tokens": 0}, {"max_tokens": 0}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"logprobs": 0}, {"logprobs": 0}),
        ({"logprobs": 1}, {"logprobs": 1}),
        ({"top_logprobs": 2}, {"logprobs": 2}),
        ({"n_probs": 2, "post_sampling_probs": True}, {"logprobs": 2, "logprobs_mode": "processed"}),
        ({"logit_bias": {"5": 100, "6": "-1.5"}}, {"logit_bias": {5: 100, 6: -1.5}}),
        ({"logit_bias": [[5, False], [6, 0]]}, {"logit_bias": {5: -math.inf, 6: 0}}),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"thinking_token_budget": 8, "stop_token_ids": 2}, {"thinking_budget": 8, "stop_token_ids": [2]}),
    ],
)
def test_a_body(body, wanted):
    assert P.from_openai(body) == P(**wanted)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"stop": "\n"}, r"cannot honour stop = '\\n' .*Sampler.finish"),
        ({"stop": "0"}, "cannot honour stop = '0'"),
        ({"response_format": {"type": "json_object"}}, "cannot honour response_format"),
        ({"json_schema": {}}, "cannot honour json_schema"),
        ({"use_beam_search": True, "mirostat": 2}, "cannot honour use_beam_search = True, mirostat = 2"),
        ({"best_of": 3}, "cannot honour best_of = 3"),
        ({"bad_words": ["7"]}, r"bad_words\[0\] must be a list of token ids, not '7'"),
        ({"stop_token_ids": "2"}, "stop_token_ids must be a list of token ids, not '2'"),
        ({"max_completion_tokens": -5}, "max_completion_tokens must be at least 0, not -5"),
        ({"temperature": "0,7"}, "temperature must be a number, not '0,7'"),
        ({"temperature": "[" * 10**5}, "temperature must be a number"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty = 1.2 and repeat_penalty = 1.1 are"),
        ({"logprobs": 1, "top_logprobs": 5}, "logprobs = 1 and top_logprobs = 5 are the same setting"),
        ({"logprobs": False, "top_logprobs": 5}, "top_logprobs = 5 needs logprobs = true"),
        ('{"seed": 1}', "body must be a request's JSON object, parsed to a dict"),
    ],
)
def test_a_refusal_names_the_field(body, message):
    with pytest.raises((TypeError, ValueError), match=message):
        P.from_openai(body)


def test_overrides():
    body = {"stop": ["x"], "temperature": "hot", "seed": 1, "max_completion_tokens": 9, "top_logprobs": 2}
    assert P.from_openai(body, stop=None, temperature=0, seed=-1, max_tokens=3, logprobs=None) == P(
        temperature=0, seed=-1, max_tokens=3
    )
    assert P.from_openai({"stop": "x"}, stop_sequences=[[4, 5]]) == P(stop_sequences=[[4, 5]])
    assert P.from_openai({"max_tokens": 5, "n_predict": 6}, n_predict=None) == P(max_tokens=5)
    with pytest.raises(TypeError, match="the override temprature is no setting"):
        P.from_openai({}, temprature=1)
    with pytest.raises(ValueError, match="cannot honour ignore_eos"):
        P.from_openai({"ignore_eos": True}, stop_token_ids=[2])


def test_an_engines_own_fields_are_not_a_clients():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Own(P):
        priority: int = 0
        tenant: str = ""

    assert Own.from_openai({"priority": 9, "top_k": 2}, tenant="a") == Own(top_k=2, tenant="a")


@pytest.mark.parametrize("module", [completion_create_params, chat_create_params], ids=["completions", "chat"])
def test_null_in_every_field_of_the_client(module):
    names = module.CompletionCreateParamsBase.__annotations__
    assert {"seed", "stop", "logprobs"} <= set(names)
    assert P.from_openai(dict.fromkeys(names)) == P()


def test_seed_minus_one_gives_each_request_its_own_tokens():
    sampler = ps.Sampler(ps.select("cpu", backend="eager"), 1000, 6, 8, seed=0)
    params = [P.from_openai({"seed": -1})] * 3 + [P(seed=-1)] * 3
    tokens = sampler.step(torch.zeros(6, 1000), [sampler.add([1], each) for each in params]).tokens[:, 0].tolist()
    assert (len(set(tokens[:3])), len(set(tokens[3:]))) == (3, 3)
