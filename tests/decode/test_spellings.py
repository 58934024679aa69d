"""Values as users bring them give what clean ones give, or a message that names the cause."""

import dataclasses
import json
import math
import tracemalloc
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

import portable_sampling as ps
from portable_sampling import values

P = ps.SamplingParams
FIELDS = dataclasses.fields(P)


@pytest.fixture(params=["reference", "eager", "cpu"])
def ops(request):
    return ps.select("cpu", backend=request.param)


def delivered(sampler, slots, logits):
    requests = [sampler.request(slot) for slot in slots]
    with ps.OutputQueue(sampler) as outputs:
        outputs.put(sampler.step(logits, slots), requests)
        return outputs.get()


@pytest.mark.parametrize(
    ("name", "clean", "spellings"),
    [
        ("max_tokens", 16, [16.0, np.float32(16), np.uint8(16), np.array(16), torch.tensor(16), Decimal("16.0")]),
        ("max_tokens", None, [math.inf, np.float16("inf")]),
        ("top_k", -1, [-1.0, np.int8(-1)]),
        ("seed", 2**53 - 1, [float(2**53 - 1), np.uint64(2**53 - 1)]),
        ("temperature", 0.5, [np.float16(0.5), torch.tensor(0.5), Decimal("0.5"), Fraction(1, 2)]),
        ("thinking_budget", None, [-1, -1.0, np.int64(-1), math.inf]),
        ("logprobs", None, [False, np.False_]),
        ("pooling", True, [1, np.True_, torch.tensor(True)]),
        ("stop_token_ids", (2,), [2, 2.0, [2.0], {2}, np.int32(2), torch.tensor(2), np.array([2.0]), range(2, 3)]),
        ("allowed_token_ids", (0,), [0, [np.int64(0)], [torch.tensor(0)]]),
        ("stop_sequences", ((5,),), [5, [5], [[5.0]], np.array([[5]])]),
        ("bad_words", ((1, 2), (3,)), [[[1, 2], 3], [np.array([1, 2]), torch.tensor([3])]]),
        ("logit_bias", {5: 100.0}, [{"5": 100}, {5.0: 100}, {np.int64(5): np.float32(100)}, [[5, 100]], [("5", 100)]]),
        ("logit_bias", {5: -math.inf}, [{"5": np.float16("-inf")}, {5: -math.inf, "5": Decimal("-inf")}]),
        ("extra", {"a": 0.5, "b": (1, 2)}, [{"a": Decimal("0.5"), "b": [torch.tensor(1), np.int8(2)], "c": None}]),
    ],
)
def test_one_meaning(name, clean, spellings):
    for spelling in spellings:
        assert repr(getattr(P(**{name: spelling}), name)) == repr(clean)  # So the types are plain too.


def test_none_is_every_default():
    assert P(**dict.fromkeys(field.name for field in FIELDS)) == P()


@pytest.mark.parametrize("field", [field for field in FIELDS if field.type in (int, int | None)], ids=lambda f: f.name)
def test_every_int_may_be_a_whole_float(field):
    assert repr(P(**{field.name: 3.0})) == repr(P(**{field.name: 3}))
    with pytest.raises(TypeError, match=f"{field.name} must be an int, not 2.5"):
        P(**{field.name: 2.5})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"logit_bias": {"5": 1, 5: 2}}, "logit_bias names the id 5 twice, with 1.0 and with 2.0"),
        ({"logit_bias": {"Hello": 1}}, "each id in logit_bias must be an int, not 'Hello'"),
        ({"logit_bias": {"9" * 5000: 1}}, "each id in logit_bias must be an int"),
        ({"logit_bias": {5: None}}, r"logit_bias\[5\] must be a number, not None"),
        ({"stop_sequences": [8, 9]}, r"stop_sequences could be one sequence, as in \[\[1, 2\]\], or several"),
        ({"stop_token_ids": "2"}, "stop_token_ids must be a list of token ids, not '2'"),
        ({"stop_token_ids": True}, "stop_token_ids must be a list of token ids, not True"),
        ({"seed": float(2**53 + 1)}, "seed must be an int: .* may have lost digits"),
        ({"seed": np.float32(2**24 + 1)}, "seed must be an int: .* may have lost digits"),
        ({"top_k": math.nan}, "top_k must be an int, not nan"),
        ({"logprobs": True}, "logprobs must count the best tokens"),
        ({"max_tokens": -1}, "max_tokens must be at least 0, not -1"),
        ({"top_p": torch.zeros((), device="meta")}, "top_p must be on the host"),
    ],
)
def test_no_one_meaning(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        P(**given)


def test_a_bias_by_digits(ops):
    sampler = ps.Sampler(ops, 10, 1, 8.0)
    slot = sampler.add([1], P(logit_bias={"5": 100}))
    assert sampler.step(torch.zeros(1, 10), [slot]).tokens.tolist() == [[5]]


def test_top_p_0_is_the_best_token_even_among_ties(ops):
    sampler = ps.Sampler(ops, 5, 16, 8)
    slots = [sampler.add([1], P(top_p=0, top_k=seed % 4, temperature=3, seed=seed)) for seed in range(16)]
    assert sampler.step(torch.tensor([[1.9, 2, 2, 0, 2]] * 16), slots).tokens.tolist() == [[1]] * 16


@pytest.mark.parametrize("prompt", [[], [3], [3, 1, 2, 0]], ids=len)
def test_max_tokens_0_scores_the_prompt_and_makes_no_token(ops, prompt):
    sampler, logits = ps.Sampler(ops, 5, 2, 4), torch.arange(20.0).view(4, 5).sin()
    scored = sampler.add(prompt, P(max_tokens=0))
    data = json.loads(json.dumps(sampler.export_request(scored)))
    sampler.remove(scored)
    scored, neighbour = sampler.import_request(data), sampler.add([1], P(temperature=0))

    _, logprobs, _ = sampler.prompt_logprobs(scored, logits[: len(prompt)])
    wanted = [float(logits[at].log_softmax(0)[token]) for at, token in enumerate(prompt[1:])]
    assert logprobs[:, 0].tolist() == pytest.approx(wanted, abs=1e-6)
    assert sampler.next_inputs([scored, neighbour])[2].tolist() == [-1, neighbour]
    deltas = delivered(sampler, [scored, neighbour], logits[:2])
    assert [(delta.tokens, delta.finish) for delta in deltas] == [((), ps.Finish.LENGTH), ((3,), ps.Finish.NONE)]


@pytest.mark.parametrize(
    ("params", "top"),
    [(P(top_k=1, logprobs=5), [2]), (P(top_k=2, logprobs=5), [2, 0]), (P(logprobs=5, logprobs_mode="raw"), [2, 0, 3])],
)
def test_banned_tokens_are_not_among_the_top(params, top):
    sampler = ps.Sampler(ps.select("cpu", backend="eager"), 5, 1, 8, max_logprobs=5, logprobs_mode="processed")
    logits = torch.tensor([[2, -math.inf, 3, 1, math.nan]])
    [delta] = delivered(sampler, [sampler.add([1], params)], logits)
    assert list(delta.logprobs[0].top) == top
    json.dumps(vars(delta.logprobs[0]), allow_nan=False)


@pytest.mark.parametrize(
    "huge",
    [
        np.broadcast_to(1, 10**8),
        np.broadcast_to(1, (1, 10**8)),
        torch.ones(1).expand(10**8),
        range(10**8),
        range(2**70),
    ],
    ids=["array", "batch", "tensor", "range", "endless"],
)
def test_an_oversized_list_is_refused_unread(huge):
    sampler = ps.Sampler(ps.select("cpu", backend="eager"), 10, 1, 8)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"prompt_ids has \d+ tokens, but max_len = 8"):
            sampler.add(huge)
        for name in ("stop_token_ids", "bad_words"):
            with pytest.raises(ValueError, match=f"{name} has more than 16777216 entries"):
                P(**{name: huge})
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_sequences_count_together(monkeypatch):
    monkeypatch.setattr(values, "MAX_LEN", 100)
    with pytest.raises(ValueError, match="bad_words has more than 100 tokens"):
        P(bad_words=[range(60)] * 60)


def test_a_prompt_from_an_iterator_is_read_only_up_to_the_limit():
    sampler, ids = ps.Sampler(ps.select("cpu", backend="eager"), 10, 1, 8), iter(range(10**9))
    with pytest.raises(ValueError, match="prompt_ids has more tokens than max_len = 8"):
        sampler.add(ids)
    assert next(ids) == 9 and sampler.request(sampler.add(iter([1, 2]))).prompt_ids == (1, 2)
