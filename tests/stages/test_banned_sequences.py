"""`banned_sequences`: bad words that may start in the prompt."""

import json

import pytest
import torch
from own_stages import TABLE, VOCAB, decode, decode_with_drafts, sampler_with
from sharded_threads import even_slices, on_shards

import portable_sampling as ps
from portable_sampling_conformance.probes.graphs import capture

P = ps.SamplingParams
EAGER = ps.select("cpu", backend="eager")
PROMPT, STEPS = [5, 1, 2], 12


def greedy(prompt, sequences=(), bad_words=()):
    """The definition, one token at a time."""
    output = []
    for _ in range(STEPS):
        row = TABLE[(prompt + output)[-1]].clone()
        for text, words in ((prompt + output, sequences), (output, bad_words)):
            row[[word[-1] for word in words if len(word) == 1 or text[1 - len(word) :] == word[:-1]]] = -torch.inf
        output.append(int(row.argmax()))
    return output


def banning_what_would_come():
    """Sequences that end at the first and at the third token of the output."""
    sequences = []
    for start, end in ((2, 4), (0, 6)):
        sequences.append((PROMPT + greedy(PROMPT, sequences))[start:end])
    return sequences


SEQUENCES = banning_what_would_come()
PARAMS, WANTED = P(temperature=0, banned_sequences=SEQUENCES), greedy(PROMPT, SEQUENCES)


@pytest.mark.parametrize("backend", ["reference", "eager", "cpu"])
def test_a_sequence_may_start_in_the_prompt_and_a_bad_word_may_not(backend):
    sampler = ps.Sampler(ps.select("cpu", backend=backend), VOCAB, 5, 64)
    first, others = SEQUENCES[:1], SEQUENCES[1:]
    cases = [(PROMPT, SEQUENCES, []), (PROMPT, [], SEQUENCES), (PROMPT, first, others), ([9, 2], SEQUENCES, [])]
    cases.append(([9, 9], [greedy([9, 9])[2:4]], []))  # This one lies wholly inside the output.
    slots = [sampler.add(prompt, P(temperature=0, banned_sequences=s, bad_words=w)) for prompt, s, w in cases]
    wanted = [greedy(*case) for case in cases]
    assert decode(sampler, slots, STEPS) == wanted and len(set(map(tuple, wanted[:3]))) == 3


def test_only_a_prompt_that_ends_with_the_start_of_a_sequence_costs_more():
    sampler = sampler_with(EAGER)
    params = P(banned_sequences=[[7, 8, 9]])
    slots = [sampler.add(prompt, params) for prompt in ([7, 1], [1, 8], [7, 8, 9])]
    decode(sampler, slots, 1)
    assert "float32 copy" not in sampler.explain()
    decode(sampler, [*slots, sampler.add([7, 8], params)], 1)
    assert "a float32 copy of the rows of 1 request" in sampler.explain()
    assert EAGER.sample(TABLE[:3], torch.tensor(slots), torch.tensor([3, 3, 4]), sampler.state).tokens.min() >= 0


def test_drafts_change_no_token():
    sampler = sampler_with(EAGER, max_drafts=3)
    slots = [sampler.add([3], P(temperature=0)), *(sampler.add(PROMPT, PARAMS) for _ in range(3))]
    unbanned = [greedy(PROMPT, SEQUENCES[:count]) for count in range(3)]  # Each is drafted up to a banned token.
    made, _ = decode_with_drafts(sampler, slots, [greedy([3]), *unbanned])
    assert made[1:] == [WANTED] * 3


def test_they_move_with_their_request():
    source, target = sampler_with(EAGER), sampler_with(EAGER)
    slot = source.add(PROMPT, P(temperature=0))
    source.update(slot, PARAMS)
    decode(source, [slot], 1)
    imported = target.import_request(json.loads(json.dumps(source.export_request(slot))))
    child, resumed = source.fork(slot), source.resume(source.preempt(slot))
    assert decode(source, [child, resumed], STEPS - 1) + decode(target, [imported], STEPS - 1) == [WANTED[1:]] * 3


def test_side_outputs_hidden_states_and_shards():
    scored = sampler_with(EAGER, max_logprobs=1, logprobs_mode="processed", sampling_mask=True)
    assert decode(scored, [scored.add(PROMPT, PARAMS)], STEPS) == [WANTED]

    sampler, layer = sampler_with(EAGER), ps.OutputLayer(EAGER, TABLE.T.contiguous())
    slots = [sampler.add(PROMPT, PARAMS)]
    steps = [sampler.step(torch.eye(VOCAB)[sampler.next_inputs(slots)[0]], slots, head=layer) for _ in range(4)]
    assert [int(out.tokens) for out in steps] == WANTED[:4]

    def work(shard, cut):
        sampler = sampler_with(shard)
        slots = [sampler.add(PROMPT, PARAMS), sampler.add([3])]
        return [int(sampler.step(cut(TABLE[sampler.next_inputs(slots)[0]]), slots).tokens[0]) for _ in range(4)]

    assert on_shards(EAGER, VOCAB, even_slices(VOCAB, 3), work) == WANTED[:4]


def captured(*stages):
    sampler, slots, logits = sampler_with(EAGER, *stages), torch.tensor([0, 1]), TABLE[:2].clone()
    sampler.warm_up(torch.float32)
    sampler.step(logits, slots)
    out, replay, _ = capture(lambda: sampler.step(logits, slots), EAGER.device)

    def step():
        logits.copy_(TABLE[sampler.next_inputs(slots)[0]])
        replay()
        return int(out.tokens[0])

    return sampler, step


def test_a_captured_step_serves_them_or_they_are_refused():
    sampler, step = captured("banned_sequences")
    sampler.add(PROMPT, PARAMS)
    assert [step() for _ in range(STEPS)] == WANTED

    sampler, _ = captured()
    sampler.add([47], PARAMS)
    with pytest.raises(ValueError, match=r"needs a Sampler built with stages=\['banned_sequences'\]"):
        sampler.add(PROMPT, PARAMS)


def test_they_share_the_limit_of_bad_words():
    with pytest.raises(ValueError, match=r"bad_words with banned_sequences has 4 ids.*max_bad_word_tokens=3"):
        sampler_with(EAGER, max_bad_word_tokens=3).add([1], P(bad_words=[[1, 2]], banned_sequences=[[3, 4]]))
