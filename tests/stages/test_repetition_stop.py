"""The repetition stop through a `Sampler`."""

import json

import pytest
import torch

import portable_sampling as ps

P = ps.SamplingParams
LOOP = [7, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2]


@pytest.fixture(params=["eager", "cpu"])
def ops(request):
    return ps.select("cpu", backend=request.param)


def wanting(*tokens):
    return torch.nn.functional.one_hot(torch.tensor(tokens), 10).float()


def run(sampler, *params):
    slots = [sampler.add([1, 2, 1, 2], each) for each in params]
    for token in LOOP:
        sampler.step(wanting(*[token] * len(slots)), slots)
    return [(len(sampler.request(slot).tokens), sampler.request(slot).finish) for slot in slots]


def test_it_ends_only_the_requests_that_ask_and_ignores_the_prompt(ops):
    stopping = {"temperature": 0, "repetition_stop": (2, 4, 3)}
    ends = run(
        ps.Sampler(ops, 10, 4, 32),
        P(**stopping),
        P(temperature=0),
        P(**stopping, min_tokens=9),
        P(**stopping, max_tokens=7),
    )
    assert ends == [(7, ps.Finish.REPETITION), (11, ps.Finish.NONE), (9, ps.Finish.REPETITION), (7, ps.Finish.LENGTH)]


def test_a_run_of_drafts_is_cut_where_it_repeats_and_the_queue_hears_why(ops):
    sampler = ps.Sampler(ops, 10, 1, 32, max_drafts=10)
    slot, queue = sampler.add([3], P(temperature=0, repetition_stop=(2, 4, 3))), ps.OutputQueue(sampler)
    drafts = {"drafts": torch.tensor([LOOP[:-1]]), "row_starts": torch.tensor([0, 11])}
    queue.put(sampler.step(wanting(*LOOP), [slot] * 11, **drafts))
    [delta] = queue.get()
    assert (list(delta.tokens), delta.finish) == (LOOP[:7], ps.Finish.REPETITION)
    moved = ps.Sampler(ops, 10, 1, 32)
    request = moved.request(moved.import_request(json.loads(json.dumps(sampler.export_request(slot)))))
    assert (request.finish, request.params.repetition_stop) == (ps.Finish.REPETITION, (2, 4, 3))


def test_a_step_without_the_rule_does_not_look(ops):
    sampler = ps.Sampler(ops, 10, 1, 32, stages=["repetition_stop"])
    sampler.warm_up(torch.float32)
    run(sampler, P())
    assert "find_repetitions" not in sampler.explain()


def test_a_compiled_step_serves_it_only_if_it_was_named():
    for stages in ([], ["repetition_stop"]):
        sampler = ps.Sampler(ps.select("cpu", backend="eager"), 10, 2, 32, stages=stages)
        step = torch.compile(sampler.step, backend="eager", fullgraph=True)
        step(wanting(1), torch.tensor([sampler.add([3], P())]))
        if not stages:
            with pytest.raises(ValueError, match=r"stages=\['repetition_stop'\]"):
                sampler.add([3], P(repetition_stop=(1, 1, 2)))
    slots = torch.tensor([sampler.add([3], P(temperature=0, repetition_stop=(1, 1, 2)))])
    assert [step(wanting(1), slots).finish.item() for _ in range(2)] == [ps.Finish.NONE, ps.Finish.REPETITION]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((2, 4), "shortest pattern, longest pattern, count"),
        ((5, 4, 3), "the shortest pattern of repetition_stop"),
        ((1, 513, 2), "the longest pattern of repetition_stop"),
        ((1, 4, 1), "the count of repetition_stop"),
        ((1, 512, 33), "512 x 33 tokens; the limit is 16384"),
    ],
)
def test_bad_values_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        P(repetition_stop=given)


@pytest.mark.parametrize(
    ("sent", "wanted"),
    [
        ({"max_pattern_size": 20, "min_pattern_size": 3, "min_count": 4}, (3, 20, 4)),
        ({"max_pattern_size": 20, "min_count": 4}, (1, 20, 4)),
        ({"max_pattern_size": 0, "min_count": 4}, None),
        ({}, None),
    ],
)
def test_vllms_request_field_is_read(sent, wanted):
    assert P.from_openai({"repetition_detection": sent}).repetition_stop == wanted


def test_a_misspelt_part_of_vllms_field_is_refused():
    with pytest.raises(ValueError, match="repetition_detection has 'max_pattern'"):
        P.from_openai({"repetition_detection": {"max_pattern": 20, "min_count": 4}})
