"""Bad input names its cause and changes nothing."""

import copy
import dataclasses
import math
import pickle
import re

import numpy as np
import pytest
import torch

import portable_sampling as ps
from portable_sampling import values

P = ps.SamplingParams
OPS = ps.select("cpu", backend="eager")
LIMITS = {
    "max_logit_bias": 2,
    "max_allowed_token_ids": 2,
    "max_stop_token_ids": 2,
    "max_stop_sequence_tokens": 4,
    "max_bad_word_tokens": 3,
}


def small(**settings):
    return ps.Sampler(OPS, **{"vocab_size": 10, "max_requests": 2, "max_len": 8, "seed": 1} | LIMITS | settings)


def snapshot(sampler):
    return {name: t.view(torch.int32).tolist() for name, t in sampler._tables._tables.items()}, sampler.num_free_slots


@pytest.mark.parametrize(
    ("field", "value", "shown"),
    [
        *((name, math.nan, "nan") for name in ("temperature", "top_p", "min_p", "repetition_penalty")),
        *((name, -math.inf, "-inf") for name in ("frequency_penalty", "presence_penalty")),
        ("temperature", -0.5, "-0.5"),
        ("temperature", 1e300, "1e+300"),
        ("temperature", "hot", "'hot'"),
        ("temperature", np.float16("inf"), repr(np.float16("inf"))),
        ("repetition_penalty", np.float16(0), repr(np.float16(0))),
        ("bad_words", [{1, 2}], "{1, 2}"),
        ("top_p", -0.1, "-0.1"),
        ("top_p", 1.01, "1.01"),
        ("top_k", -2, "-2"),
        ("top_k", 2.5, "2.5"),
        ("top_k", True, "True"),
        ("min_p", 1.5, "1.5"),
        ("repetition_penalty", 0.0, "0.0"),
        ("seed", 2**64, str(2**64)),
        ("min_tokens", -1, "-1"),
        ("max_tokens", -1, "-1"),
        ("stop_token_ids", [3, -1], "-1"),
        ("stop_token_ids", -3, "-3"),
        ("stop_sequences", ["\n"], r"'\n'"),
        ("stop_sequences", [[1], []], "[]"),
        ("bad_words", [1, 2], "1"),
        ("logit_bias", {1: math.nan}, "nan"),
        ("logit_bias", {1: math.inf}, "inf"),
        ("logit_bias", {"a": 1.0}, "'a'"),
        ("logit_bias", [1], "[1]"),
        ("allowed_token_ids", [], "[]"),
        ("thinking_budget", -2, "-2"),
        ("logprobs", -1, "-1"),
        ("logprob_token_ids", [0.5], "0.5"),
        ("logprobs_mode", "cooked", "'cooked'"),
        ("pooling", 2, "2"),
    ],
)
def test_a_bad_parameter_is_named_with_its_value(field, value, shown):
    with pytest.raises((TypeError, ValueError), match=f"{field}.* not {re.escape(shown)}$"):
        P(**{field: value})


@pytest.mark.parametrize("field", ["temperature", "seed", "max_tokens"])
def test_an_int_too_large_to_print(field):
    with pytest.raises(ValueError, match=f"{field} is too large"):
        P(**{field: 10**5000})


def test_an_endless_list(monkeypatch):
    monkeypatch.setattr(values, "MAX_LEN", 100)
    with pytest.raises(ValueError, match="allowed_token_ids has more than 100 entries"):
        P(allowed_token_ids=range(2**62))


def test_numpy_ints_sets_of_ids_and_an_engines_own_params():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Own(P):
        priority: int = 0

    sampler = small()
    slot = np.int64(sampler.add(np.array([1], dtype=np.uint8), Own(allowed_token_ids={4}, priority=2)))
    assert sampler.step(torch.zeros(1, 10), [slot]).tokens.tolist() == [[4]]
    assert sampler.request(sampler.import_request(sampler.export_request(slot))).params == P(allowed_token_ids=[4])


def test_min_tokens_cannot_pass_max_tokens():
    with pytest.raises(ValueError, match="min_tokens must be at most max_tokens = 2, not 3"):
        P(min_tokens=3, max_tokens=2)


def test_params_are_a_frozen_value():
    bias, words = {1: 2}, [[1, 2]]
    params = P(logit_bias=bias, bad_words=words, stop_token_ids=np.array([3]), top_k=np.int64(4), stop_sequences=None)
    bias[5] = 1
    words[0].append(3)
    same = P(logit_bias={1: 2.0}, bad_words=((1, 2),), stop_token_ids=torch.tensor([3]), top_k=4)
    assert (
        len({params, same, pickle.loads(pickle.dumps(params)), copy.deepcopy(params), dataclasses.replace(params)}) == 1
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.top_k = 1
    with pytest.raises(TypeError):
        params.logit_bias[1] = 0


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([1, 2**31], P(), r"prompt_ids\[1\] must be from -2147483648 to 2147483647, not 2147483648"),
        (1, P(), "prompt_ids must be a list of token ids, not 1"),
        ("hello", P(), "prompt_ids must be a list of token ids, not 'hello'"),
        ({2, 1}, P(), "prompt_ids must be a list of token ids in order"),
        ([[1, 2]], P(), r"prompt_ids\[0\] must be an int"),
        (torch.zeros(2, dtype=torch.int64, device="meta"), P(), "prompt_ids must be on the host"),
        ([1] * 8, P(), "prompt_ids has 8 tokens, but max_len = 8 allows 7"),
        ([1] * 9, P(pooling=True), "prompt_ids has 9 tokens, but max_len = 8 allows 8"),
        ([1], {"temperature": 0}, "params must be a SamplingParams, not dict"),
        ([1], P(stop_token_ids=[2**70]), f"stop_token_ids holds the id {2**70}"),
        ([1], P(stop_sequences=[[1, 10]]), "stop_sequences holds the id 10"),
        ([1], P(stop_sequences=[[10]]), "stop_sequences holds the id 10"),
        ([1], P(logit_bias={10: 1}), "logit_bias holds the id 10"),
        ([1], P(allowed_token_ids=[10]), "allowed_token_ids holds the id 10"),
        ([1], P(bad_words=[[10, 1]]), "bad_words holds the id 10"),
        ([1], P(logprob_token_ids=[10]), "logprob_token_ids holds the id 10"),
        ([1], P(stop_token_ids=[1, 2], stop_sequences=[[3]]), "has 3 ids.*max_stop_token_ids=2"),
        ([1], P(stop_sequences=[[1, 2], [3, 4, 5]]), "has 5 ids.*max_stop_sequence_tokens=4"),
        ([1], P(logit_bias={1: 1, 2: 1, 3: 1}), "has 3 ids.*max_logit_bias=2"),
        ([1], P(allowed_token_ids=[1, 2, 3]), "has 3 ids.*max_allowed_token_ids=2"),
        ([1], P(bad_words=[[1, 2], [3, 4]]), "has 4 ids.*max_bad_word_tokens=3"),
        ([1], P(logprob_token_ids=[1]), "has 1 ids.*max_logprob_token_ids=0"),
        ([1], P(logprobs=0), "logprobs is 0.*max_logprobs=0"),
        ([1], P(logprobs_mode="processed"), "logprobs_mode is 'processed'"),
        ([1], P(thinking_budget=0), "thinking_budget is 0.*think_start"),
        ([1], P(presence_penalty=0.5), "presence_penalty is 0.5.*penalties=True"),
        ([1], P(top_p=0.5), "top_p is 0.5.*cuts=True"),
    ],
)
def test_a_refused_request_changes_nothing(prompt, params, message):
    sampler, untouched = (small(penalties=False, cuts=False) for _ in range(2))
    with pytest.raises((TypeError, ValueError), match=message):
        sampler.add(prompt, params)
    assert sampler.add([1]) == untouched.add([1])
    assert snapshot(sampler) == snapshot(untouched)


def test_a_full_sampler_refuses_and_spends_no_seed():
    sampler, untouched = small(max_requests=1), small(max_requests=1)
    for each in (sampler, untouched):
        each.add([1])
    with pytest.raises(ValueError, match="no free slot: all max_requests = 1"):
        sampler.add([2])
    assert snapshot(sampler) == snapshot(untouched)
    for each in (sampler, untouched):
        each.remove(0)
        each.add([3])
    assert snapshot(sampler) == snapshot(untouched)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": 0}, "vocab_size must be from 1 to 1048576, not 0"),
        ({"max_requests": 2.5}, "max_requests must be an int, not 2.5"),
        ({"max_drafts": 65}, "max_drafts must be from 0 to 64, not 65"),
        ({"max_logprobs": 11}, "max_logprobs must be from 0 to 10, not 11"),
        ({"seed": "7"}, "seed must be an int"),
        ({"entropy": "no"}, "entropy must be True or False"),
        ({"think_start": [1]}, "think_start also needs think_end"),
        ({"think_start": [1], "think_end": [10]}, "think_end holds the id 10"),
        ({"think_start": [1], "think_end": [2] * 33}, "think_end has 33 tokens; the limit is 32"),
        ({"drafter": True}, "drafter must be a SuffixDrafter"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small(**settings)


RUN = {"drafts": torch.tensor([[1]]), "row_starts": torch.tensor([0, 1])}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.zeros(1, 11)}, "logits has V = 11, but the Sampler has V = 10"),
        ({"logits": torch.zeros(2, 10)}, "logits has N = 2, but slots has N = 1"),
        ({"logits": torch.zeros(10)}, "logits must have shape"),
        ({"logits": torch.zeros(1, 10).double()}, "logits must be .* not torch.float64"),
        ({"logits": None}, "takes pooled and nothing else"),
        ({"slots": [0, -1, -1, 0], "logits": torch.zeros(4, 10)}, "slots holds 0 more than once"),
        ({"slots": [False]}, "slots must be a tensor or a list of ints"),
        ({"slots": [2**70]}, "slots holds a number that does not fit"),
        ({"slots": [0.0]}, "slots must be a tensor or a list of ints"),
        ({"slots": torch.zeros(1)}, "slots must be .* not torch.float32"),
        ({"mask": torch.zeros(2, 1, dtype=torch.int32)}, "mask has 2 rows"),
        ({"mask_rows": torch.tensor([0])}, "mask_rows also needs mask"),
        ({"drafts": RUN["drafts"]}, "drafts also needs row_starts"),
        ({"row_starts": RUN["row_starts"]}, "row_starts also needs drafts"),
        (RUN | {"drafts": torch.tensor([[1, 2]])}, "drafts has 2 per request.*max_drafts=1"),
        ({"draft_logits": torch.zeros(2, 1, 10)}, "draft_logits also needs drafts"),
        (RUN | {"draft_logits": torch.zeros(1, 1, 10)}, "draft_logits has R = 1"),
        ({"routing": torch.zeros(1, 2)}, "routing=True"),
        ({"pooled": torch.zeros(2, 4)}, "pooled must have an entry for each request"),
    ],
)
@pytest.mark.parametrize("sampling_mask", [False, True])
def test_a_refused_step_changes_nothing(changes, message, sampling_mask):
    sampler = small(max_drafts=1, sampling_mask=sampling_mask)
    sampler.add([1])
    before = snapshot(sampler)
    with pytest.raises((TypeError, ValueError), match=message):
        sampler.step(**{"logits": torch.zeros(1, 10), "slots": [0]} | changes)
    assert snapshot(sampler) == before


@pytest.mark.parametrize("method", ["remove", "request", "preempt", "export_request"])
@pytest.mark.parametrize("slot", [-1, 1, 2, None, True])
def test_a_slot_that_holds_no_request(method, slot):
    sampler = small()
    sampler.add([1])
    with pytest.raises((TypeError, ValueError), match=r"slot .* holds no request|slot must be an int"):
        getattr(sampler, method)(slot)
    assert sampler.request(0).slot == 0
