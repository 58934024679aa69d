"""The built-in rules through a `Sampler`: on every path, and against transformers where it defines them."""

import copy
import dataclasses
import json

import pytest
import torch
import transformers as hf
from eager_inputs import AsOnAccelerator
from own_stages import TABLE, VOCAB, decode, decode_with_drafts, sampler_with
from sharded_threads import even_slices, on_shards

import portable_sampling as ps
from portable_sampling.ops.rows import unpack_bits
from portable_sampling_conformance.probes.graphs import capture
from portable_sampling_conformance.probes.syncs import watching_syncs

P = ps.SamplingParams
EAGER, REFERENCE = ps.select("cpu", backend="eager"), ps.select("cpu", backend="reference")
RULES = {
    "penalty_window": {"temperature": 0.3, "repetition_penalty": 9.0, "frequency_penalty": 2.0, "penalty_last_n": 2},
    "dry": {"temperature": 0.2, "dry_multiplier": 3.0, "dry_allowed_length": 1, "dry_sequence_breakers": [7]},
    "no_repeat_ngram": {"temperature": 0.2, "no_repeat_ngram_size": 2, "no_repeat_ngram_window": 12},
    "top_n_sigma": {"temperature": 3.0, "top_n_sigma": 0.8},
    "top_p_over": {"temperature": 3.0, "top_k": 8, "min_p": 0.2, "top_p": 0.4, "top_p_over": "all"},
    "typical_p": {"typical_p": 0.3},
    "xtc": {"xtc_probability": 0.5, "xtc_threshold": 0.05},
    "temperature_last": {"temperature": 5.0, "top_p": 0.5, "temperature_last": True},
}
SWITCHES = {
    "penalty_window": "penalty_last_n",
    "dry": "dry_multiplier",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "top_n_sigma": "top_n_sigma",
    "top_p_over": "top_p_over",
    "typical_p": "typical_p",
    "xtc": "xtc_probability",
    "temperature_last": "temperature_last",
}
STEPS = 30
every_rule = pytest.mark.parametrize("rule", RULES)


def seated(ops, rule, **changes):
    """A request that uses the rule, and a neighbour that does not."""
    sampler = sampler_with(ops, rule, max_drafts=3)
    return sampler, [sampler.add([1, 2], P(seed=4, **RULES[rule] | changes)), sampler.add([3], P(seed=5, top_k=9))]


@every_rule
def test_it_changes_its_own_request_only_and_alike_on_every_backend(rule):
    (own, neighbour) = wanted = decode(*seated(REFERENCE, rule), STEPS)
    without, same_neighbour = decode(*seated(REFERENCE, rule, **{SWITCHES[rule]: None}), STEPS)
    assert own != without and neighbour == same_neighbour
    assert decode(*seated(EAGER, rule), STEPS) == decode(*seated(ps.select("cpu"), rule), STEPS) == wanted
    with AsOnAccelerator():
        assert decode(*seated(EAGER, rule), STEPS) == wanted


@every_rule
def test_drafts_change_no_token(rule):
    wanted = decode(*seated(EAGER, rule), STEPS)
    made, steps = decode_with_drafts(*seated(ps.select("cpu"), rule), wanted)
    assert made == wanted and steps < STEPS


@every_rule
def test_it_moves_with_its_request(rule):
    source, slots = seated(EAGER, rule)
    decode(source, slots, 9)
    data, target = json.loads(json.dumps(source.export_request(slots[0]))), sampler_with(EAGER)
    assert decode(target, [target.import_request(data)], 9) == decode(source, slots[:1], 9)


@every_rule
def test_a_captured_step_never_waits_and_serves_a_later_request(rule):
    sampler, slots, logits = sampler_with(EAGER, rule), torch.tensor([0, 1]), TABLE[:2].clone()
    sampler.step(logits, slots)
    with watching_syncs(EAGER.device) as found:
        sampler.step(logits, slots)
    out, replay, _ = capture(lambda: sampler.step(logits, slots), EAGER.device)
    sampler.add([1, 2], P(seed=4, **RULES[rule]))
    made = []
    for _ in range(STEPS):
        logits.copy_(TABLE[sampler.next_inputs(slots)[0]])
        replay()
        made.append(int(out.tokens[0]))
    assert found == [] and made == decode(*seated(EAGER, rule), STEPS)[0]


@every_rule
def test_ranks_run_it(rule):
    def work(shard, cut):
        sampler, slots = seated(shard, rule)
        steps = [sampler.step(cut(TABLE[sampler.next_inputs(slots)[0]]), slots).tokens for _ in range(12)]
        return torch.cat(steps, dim=1).tolist()

    assert on_shards(EAGER, VOCAB, even_slices(VOCAB, 3), work) == decode(*seated(EAGER, rule), 12)


def test_a_whole_window_is_the_ordinary_penalties_and_needs_no_table_of_counts():
    params, windowed = P(seed=1, repetition_penalty=1.3, presence_penalty=0.7), {"penalties": False}
    plain, sampler = sampler_with(EAGER), sampler_with(EAGER, "penalty_window", **windowed)
    slot = sampler.add([1], dataclasses.replace(params, penalty_last_n=10**9))
    assert decode(sampler, [slot], STEPS) == decode(plain, [plain.add([1], params)], STEPS)


def kept(logits, prompt, rule, **settings):
    sampler = ps.Sampler(REFERENCE, len(logits), 1, 256, stages=[rule], sampling_mask=True)
    return unpack_bits(sampler.step(logits[None], [sampler.add(prompt, P(**settings))]).sampling_mask, len(logits))


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.7])
@pytest.mark.parametrize("p", [0.01, 0.4, 0.95])
def test_typical_p_against_transformers(temperature, p):
    for row in 3 * torch.randn((5, 700), generator=torch.Generator().manual_seed(0)):
        theirs = hf.TypicalLogitsWarper(p)(None, row[None].double() / temperature)
        assert kept(row, [0], "typical_p", temperature=temperature, typical_p=p).equal(theirs.isfinite())


@pytest.mark.parametrize("size", [1, 2, 3, 5, 200])
def test_no_repeat_ngram_against_transformers(size):
    for ids in torch.randint(3, (20, 1, 40), generator=torch.Generator().manual_seed(0)):
        theirs = hf.NoRepeatNGramLogitsProcessor(size)(ids, torch.zeros(1, 5))
        assert kept(torch.zeros(5), ids[0], "no_repeat_ngram", no_repeat_ngram_size=size).equal(theirs.isfinite())


def test_a_copied_sampler_still_has_its_rules():
    sampler = copy.deepcopy(sampler_with(EAGER, "dry"))
    slot = sampler.add([1, 2], P(seed=4, **RULES["dry"]))
    assert decode(sampler, [slot], STEPS) == decode(*seated(EAGER, "dry"), STEPS)[:1]
