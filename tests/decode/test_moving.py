"""Preempting, and the exported form of a request."""

import json
import math
import tracemalloc
from pathlib import Path

import pytest
import torch
from decode_plain import Echo

import portable_sampling as ps

OPS = ps.select("cpu", backend="eager")
SAMPLE = Path(__file__).with_name("request-v1.json")
LOGITS = (torch.arange(12 * 12).view(12, 1, 12) * 7 % 11).float() / 2


def node(**changes):
    settings = {"vocab_size": 12, "max_requests": 1, "max_len": 16, "think_start": [1], "think_end": [2, 3, 4]}
    side = {"max_logprobs": 1, "max_logprob_token_ids": 1, "entropy": True, "sampling_mask": True, "routing": True}
    return ps.Sampler(OPS, **settings | side | {"logprobs_mode": "processed"} | changes)


def run(sampler, steps):
    request = sampler.request(0)
    with ps.OutputQueue(sampler, capacity=len(steps)) as outputs:
        for step in steps:
            routing = torch.tensor([[step, 200]], dtype=torch.uint8)
            outputs.put(sampler.step(LOGITS[step], [0], routing=routing), [request])
    return request


def started():
    """A request that is one token into its forced end sequence."""
    sampler = node(seed=5)
    wishes = {"logprobs": 1, "logprob_token_ids": [0], "thinking_budget": 1, "max_tokens": 10}
    sampler.add([5, 1], ps.SamplingParams(top_p=0.9, frequency_penalty=0.5, logit_bias={0: -math.inf}, **wishes))
    run(sampler, range(2))
    return sampler


def test_the_stored_version_1_sample_goes_on_as_if_it_had_never_moved():
    other = node()
    other.import_request(json.loads(SAMPLE.read_text()))
    moved, stayed = run(other, range(2, 10)), run(started(), range(2, 10))
    assert moved.tokens == stayed.tokens and moved.tokens[1:4] == [2, 3, 4]
    assert (moved.params, moved.finish) == (stayed.params, ps.Finish.LENGTH)
    assert moved.routing.tolist() == [[step, 200] for step in range(10)]
    assert torch.equal(torch.stack(moved.sampling_mask), torch.stack(stayed.sampling_mask))
    assert moved.entropy == pytest.approx(stayed.entropy, abs=1e-5)
    assert [entry.logprob for entry in moved.logprobs] == pytest.approx([e.logprob for e in stayed.logprobs], abs=1e-5)
    assert moved.logprobs[0].named == {0: -math.inf}


def started_with_later_features():
    sampler = node(seed=5, stages=["dry", Echo()], think_close=[[9]])
    later = {"dry_multiplier": 2.0, "extra": {"echo": 1.5}, "stops_while_thinking": False, "logprobs_mode": "tempered"}
    sampler.add([-200, 1], ps.SamplingParams(logprobs=1, max_tokens=10, **later))
    run(sampler, range(2))
    sampler.append(0, [7])
    return sampler


def test_the_stored_version_2_sample_goes_on_as_if_it_had_never_moved():
    other = node(stages=["dry", Echo()], think_close=[[9]])
    other.import_request(json.loads(SAMPLE.with_name("request-v2.json").read_text()))
    moved, stayed = run(other, range(2, 9)), run(started_with_later_features(), range(2, 9))
    assert (moved.tokens, moved.params, moved.finish) == (stayed.tokens, stayed.params, ps.Finish.LENGTH)
    assert moved.routing.equal(stayed.routing) and moved.entropy == pytest.approx(stayed.entropy, abs=1e-5)


def test_every_request_is_written_as_version_2():
    data, sample = started().export_request(0), json.loads(SAMPLE.read_text())
    floats = {"logprobs": None, "entropy": None}
    later = {"version": 2, "stages": {}, "stop_reason": None, "all_appended": False, "num_forks": 0}
    assert data | floats == sample | floats | later


@pytest.mark.parametrize("seed", [-1, 2**64 - 1])
def test_a_stored_seed_with_every_bit_set_keeps_its_tokens(seed):
    data, other = json.loads(SAMPLE.read_text()), node()
    other.import_request(data | {"seed": seed, "params": data["params"] | {"seed": seed}})
    request = run(other, range(2, 10))
    assert request.tokens == [6, 2, 3, 4, 10, 9, 11, 7, 7, 8]  # As release 0.1 went on.
    assert request.seed % 2**64 == request.params.seed == 2**64 - 1


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("damage", [nested(100_000), "x" * 2**20, [[0.5] * 2**18]], ids=["deep", "long", "wide"])
def test_damage_anywhere_gives_a_short_error(damage):
    data = started().export_request(0)
    damaged = [data | {key: damage} for key in data]
    damaged += [data | {"params": data["params"] | {key: damage}} for key in data["params"]]
    damaged += [data | {"params": {k: v for k, v in data["params"].items() if k != key}} for key in data["params"]]
    for each in damaged:
        with pytest.raises(ValueError) as caught:
            node().import_request(each)
        assert len(str(caught.value)) < 500


def test_large_routing_is_exported_in_a_few_times_its_size():
    sampler, routing = node(), torch.ones((1, 2**22), dtype=torch.uint8)
    request = sampler.request(sampler.add([5]))
    with ps.OutputQueue(sampler) as outputs:
        outputs.put(sampler.step(LOGITS[0], [0], routing=routing), [request])
    tracemalloc.start()
    sampler.export_request(0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3.5 * routing.numel()


def test_a_finished_request_stays_finished():
    sampler, other = started(), node()
    tokens = run(sampler, range(2, 10)).tokens
    other.import_request(sampler.export_request(0))
    request = run(other, range(1))
    assert (request.tokens, request.finish, len(request.routing)) == (tokens, ps.Finish.LENGTH, 10)


def test_tokens_that_were_never_delivered_still_move():
    sampler, other = node(routing=False), node(routing=False)
    token = int(sampler.step(LOGITS[0], [sampler.add([5], ps.SamplingParams(logprobs=1))]).tokens)
    request = other.request(other.import_request(sampler.export_request(0)))
    assert (request.tokens, request.logprobs, request.entropy) == ([token], [None], [None])


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"format": "other"}, {}, "not an exported request"),
        ({"version": 3}, {}, "has version 3; this release reads 1 to 2"),
        ({"seed": ...}, {}, "lacks 'seed'"),
        ({"seed": 1.5}, {}, "bad 'seed'"),
        ({"finish": "DONE"}, {}, "bad 'finish'"),
        ({"params": {"top_p": 7}}, {}, "bad 'params': top_p"),
        ({"params": {"best_of": 2}}, {}, "bad 'params'.*best_of"),
        ({"tokens": [1, 12]}, {}, "tokens holds the id 12"),
        ({"tokens": [1, -1]}, {}, "bad 'tokens'"),
        ({"logprobs": [7]}, {}, "bad 'logprobs'"),
        ({"sampling_mask": [[1, 2]]}, {}, "bad 'sampling_mask'"),
        ({"routing": {"dtype": "load", "shape": [1], "hex": "00"}}, {}, "bad 'routing': torch has no dtype 'load'"),
        ({"routing": {"dtype": "uint8", "shape": [2, 10**12], "hex": "00"}}, {}, "bad 'routing'"),
        ({"routing": {"dtype": "qint8", "shape": [2, 1], "hex": "0000"}}, {}, "does not hold plain numbers"),
        ({"entropy": "12"}, {}, "bad 'entropy'"),
        ({"entropy": [math.nan]}, {}, "bad 'entropy'"),
        ({"entropy": [0.5] * 3}, {}, "3 entries of entropy for 2 tokens"),
        ({"sampling_mask": [[1.5]]}, {}, "bad 'sampling_mask'"),
        ({"logprobs": [{"logprob": "-1", "rank": 1, "top": [], "named": []}]}, {}, "bad 'logprobs'"),
        ({"routing": None}, {}, "routing for 0 of its 2 tokens"),
        ({}, {"vocab_size": 13}, "'vocab_size': 12.*'vocab_size': 13"),
        ({}, {"think_end": [2]}, r"'think_end': \[2, 3, 4\].*'think_end': \[2\]"),
        ({}, {"logprobs_mode": "raw"}, "'processed'.*'raw'"),
        ({}, {"max_len": 4}, "tokens has 2 ids.*max_len = 4 allow 1"),
        ({}, {"penalties": False}, "frequency_penalty is 0.5"),
    ],
)
def test_data_that_does_not_fit_is_refused(changes, settings, message):
    data = {name: value for name, value in (json.loads(SAMPLE.read_text()) | changes).items() if value is not ...}
    sampler = node(**settings)
    with pytest.raises(ValueError, match=message):
        sampler.import_request(data)
    assert sampler.num_free_slots == 1


def test_a_request_resumes_once_in_its_own_sampler_when_there_is_room():
    sampler = started()
    request = sampler.preempt(0)
    with pytest.raises(ValueError, match="belongs to another Sampler"):
        node().resume(request)
    sampler.add([7] * 15)
    with pytest.raises(ValueError, match="no free slot"):
        sampler.resume(request)
    sampler.remove(0)
    sampler.resume(request)
    with pytest.raises(ValueError, match="is not preempted"):
        sampler.resume(request)
    assert run(sampler, range(2, 10)).tokens == run(started(), range(2, 10)).tokens


def test_entropy_keeps_its_meaning():
    sampler = node()
    data = sampler.export_request(sampler.add([5]))
    with pytest.raises(ValueError, match=r"'processed'.*'raw'"):
        node(logprobs_mode="raw").import_request(data)
    without = node(logprobs_mode="raw", entropy=False)
    assert node().import_request(without.export_request(without.import_request(data))) == 0


@pytest.mark.parametrize(("shape", "dtype"), [((2, 3), torch.uint8), ((2, 2), torch.float8_e5m2)])
def test_routing_from_another_model_fails_that_request_alone(shape, dtype):
    sampler = node(max_requests=2, max_len=5)
    slots = [sampler.import_request(json.loads(SAMPLE.read_text())), sampler.add([5] * 4)]
    moved, neighbour = requests = list(map(sampler.request, slots))
    with ps.OutputQueue(sampler) as outputs:
        outputs.put(sampler.step(LOGITS[:2, 0], slots, routing=torch.zeros(shape).to(dtype)), requests)
    assert [delta.finish for delta in outputs] == [ps.Finish.ERROR, ps.Finish.LENGTH]
    assert (moved.tokens, len(moved.routing), len(neighbour.tokens)) == ([6, 2], 2, 1)
