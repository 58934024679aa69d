"""A prompt's id without a logit takes a position, and is never counted, penalized, drafted or an address."""

import json
import math

import pytest
import torch

import portable_sampling as ps

P = ps.SamplingParams
VOCAB = 40
#: Some would wrap round to a real token as an index, or name a spare bit of the last word of a bitset.
PLACEHOLDERS = [-200, -1, -VOCAB, -(2**31), VOCAB, 63, 2**20 - 1, 2**31 - 1]


@pytest.fixture(params=["reference", "eager", "cpu"])
def ops(request):
    return ps.select("cpu", backend=request.param)


def test_it_is_not_penalized(ops):
    sampler = ps.Sampler(ops, VOCAB, 2, 16, max_logprobs=VOCAB, logprobs_mode="processed")
    params = P(repetition_penalty=2, frequency_penalty=1, presence_penalty=1)
    slots = [sampler.add([1, *PLACEHOLDERS, 5], params), sampler.add([2], params)]
    out = sampler.step(torch.full((2, VOCAB), 2.0), slots)
    for row, seen in enumerate(([1, 5], [2])):
        wanted = torch.full((VOCAB,), 2.0).index_fill(0, torch.tensor(seen), 1.0).log_softmax(0)
        torch.testing.assert_close(out.logprobs[row, 1:], wanted[out.logprob_ids[row, 1:]])


def test_it_takes_a_position_and_survives_a_move(ops):
    sampler, params = ps.Sampler(ops, VOCAB, 3, 16), P(seed=3, max_tokens=4)
    prompt = [1, *PLACEHOLDERS, 5]
    slots = [sampler.add(prompt, params), sampler.add([7] * len(prompt), params)]
    assert [x.tolist() for x in sampler.next_inputs(slots)] == [[5, 7], [9, 9], slots]
    slots.append(sampler.import_request(json.loads(json.dumps(sampler.export_request(slots[0])))))
    assert sampler.request(slots[2]).prompt_ids == tuple(prompt)
    tokens = torch.cat([sampler.step(torch.zeros(3, VOCAB), slots).tokens for _ in range(4)], dim=1).tolist()
    assert tokens[0] == tokens[1] == tokens[2] and len(set(tokens[0])) > 1


def test_a_prompt_that_ends_in_one_fails_alone_if_the_model_is_to_read_it(ops):
    sampler = ps.Sampler(ops, VOCAB, len(PLACEHOLDERS) + 1, 16)
    slots = [sampler.add([1, last], P(temperature=0)) for last in (5, *PLACEHOLDERS)]
    input_ids, _, row_slots = sampler.next_inputs(slots)
    out = sampler.step(torch.eye(VOCAB)[input_ids], slots)
    assert row_slots.tolist() == [slots[0], *[-1] * len(PLACEHOLDERS)]
    assert out.tokens[:, 0].tolist() == [5, *[-1] * len(PLACEHOLDERS)]
    assert out.finish.tolist() == [ps.Finish.NONE, *[ps.Finish.ERROR] * len(PLACEHOLDERS)]


def test_a_prompt_that_ends_in_one_goes_on_from_the_logits_of_its_prefill(ops):
    sampler = ps.Sampler(ops, VOCAB, len(PLACEHOLDERS), 16)
    slots = [sampler.add([1, placeholder], P(temperature=0)) for placeholder in PLACEHOLDERS]
    sampler.step(torch.eye(VOCAB)[[9] * len(slots)], slots)
    assert [x.tolist() for x in sampler.next_inputs(slots)] == [[9] * len(slots), [2] * len(slots), slots]


def test_it_is_never_drafted(ops):
    sampler = ps.Sampler(ops, VOCAB, len(PLACEHOLDERS), 16, drafter=ps.SuffixDrafter(ops, max_drafts=3, store_tokens=0))
    slots = [sampler.add([1, 2, 3, 4, placeholder, 5, 1, 2, 3]) for placeholder in PLACEHOLDERS]
    assert sampler.draft(slots).tolist() == [[4, -1, -1]] * len(slots)


def test_it_has_no_prompt_logprob(ops):
    sampler = ps.Sampler(ops, VOCAB, 1, 16)
    slot = sampler.add([1, *PLACEHOLDERS, 5])
    ids, logprobs, ranks = sampler.prompt_logprobs(slot, torch.zeros(10, VOCAB))
    assert logprobs[:, 0].tolist() == pytest.approx([-math.inf] * len(PLACEHOLDERS) + [-math.log(VOCAB)])
    assert ranks.tolist() == [0] * len(PLACEHOLDERS) + [VOCAB] and (ids[:-1] < 0).all()


def test_it_splits_a_marker_and_counts_inside_a_block(ops):
    sampler = ps.Sampler(ops, VOCAB, 3, 16, think_start=[30, 31], think_end=[38, 39])
    prompts = [30, -1, 31, 5, 5], [30, 31, VOCAB, -200], [30, 31, 38, -1]
    slots = [sampler.add(prompt, P(temperature=0, thinking_budget=2)) for prompt in prompts]
    assert sampler.step(torch.eye(VOCAB)[[7] * 3], slots).tokens.tolist() == [[7], [38], [38]]


def test_a_logits_processor_does_not_get_it():
    def ban_the_history(input_ids, scores):
        return scores.scatter(1, input_ids, -math.inf)

    sampler = ps.Sampler(ps.select("cpu", backend="eager"), 3, 1, 16, stages=[ps.LogitsProcessorStage(ban_the_history)])
    assert sampler.step(torch.zeros(1, 3), [sampler.add([0, *PLACEHOLDERS, 1])]).tokens.tolist() == [[2]]
