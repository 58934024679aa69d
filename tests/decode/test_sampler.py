"""What the comparison with the plain loop leaves out: seeds, masks, draft models, prompts and the limits."""

import math
import weakref

import pytest
import torch
from scipy.stats import chisquare

import portable_sampling as ps

P = ps.SamplingParams
OPS = ps.select("cpu", backend="eager")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def flat_tokens(sampler, slots):
    return torch.cat([sampler.step(torch.zeros(len(slots), 999), slots).tokens for _ in range(4)], dim=1).tolist()


def test_seeds():
    def tokens(sampler_seed, *seeds):
        sampler = ps.Sampler(OPS, 999, 4, 8, seed=sampler_seed)
        return flat_tokens(sampler, [sampler.add([1], P(seed=seed)) for seed in seeds])

    first, second = tokens(1, None, None)
    assert first != second
    seeded, *unseeded = tokens(1, 7, None, None)
    assert unseeded == [first, second]
    assert tokens(2, 7) == [seeded]
    assert tokens(2, None)[0] not in (first, second)
    assert tokens(None, None) != tokens(None, None)
    assert tokens(None, -2) == tokens(None, 2**64 - 2) != tokens(None, 2**32 - 2)


def test_a_derived_seed_never_changes():
    sampler = ps.Sampler(OPS, 10, 2, 8, seed=1)
    assert [sampler.request(sampler.add([1])).seed for _ in range(2)] == [11967340547968660931, 3836683324925129187]


def test_a_mask_reaches_its_row_and_a_dead_row_fails_alone():
    sampler = ps.Sampler(OPS, 40, 3, 8)
    slots = [sampler.add([1], P(temperature=0)) for _ in range(3)]
    logits = torch.arange(40.0).repeat(3, 1).half()
    logits[1] = math.nan
    given = logits.clone()
    out = sampler.step(logits, slots, mask=torch.tensor([[0b100100]], dtype=torch.int32), mask_rows=torch.tensor([2]))
    assert out.tokens.tolist() == [[39], [-1], [5]]
    assert out.finish.tolist() == [ps.Finish.NONE, ps.Finish.ERROR, ps.Finish.NONE]
    assert torch.equal(logits.view(torch.int16), given.view(torch.int16))


def test_a_removed_slot_is_padding_and_an_empty_step_works():
    sampler = ps.Sampler(OPS, 10, 2, 8, max_logprobs=1, max_logprob_token_ids=1, logprobs_mode="processed")
    sampler.remove(sampler.add([]))
    out = sampler.step(torch.zeros(3, 10), [0, 1, -1])
    assert (out.tokens.tolist(), out.num_tokens.tolist(), out.finish.tolist()) == ([[-1]] * 3, [0] * 3, [0] * 3)
    assert sampler.step(torch.zeros(0, 10), []).tokens.shape == (0, 1)


def test_lists_at_their_limits_do_not_spill_into_each_other():
    limits = {"max_logit_bias": 16, "max_allowed_token_ids": 16, "max_stop_token_ids": 16, "max_bad_word_tokens": 16}
    sampler = ps.Sampler(OPS, 99, 1, 8, max_stop_sequence_tokens=32, **limits)
    params = P(
        temperature=0,
        logit_bias={token: token for token in range(16)},
        allowed_token_ids=range(16),
        stop_token_ids=range(20, 36),
        bad_words=[[token] for token in range(30, 14, -1)],
        stop_sequences=[[token, token] for token in range(29, 13, -1)],
        top_k=2**40,
        max_tokens=2**40,
    )
    slot = sampler.add([1], params)
    steps = [sampler.step(torch.arange(99.0)[None] / 99, [slot]) for _ in range(2)]
    assert [(int(out.tokens), int(out.finish)) for out in steps] == [(14, ps.Finish.NONE), (14, ps.Finish.STOP)]


def test_with_every_feature_off_the_state_is_bare():
    off = ("max_logit_bias", "max_allowed_token_ids", "max_stop_token_ids", "max_bad_word_tokens")
    sampler = ps.Sampler(
        OPS, 10, 1, 3, penalties=False, cuts=False, max_stop_sequence_tokens=0, **dict.fromkeys(off, 0)
    )
    assert sampler.state.tensors().keys() == {"temperature", "seeds", "history", "prompt_lengths", "lengths"}
    out = sampler.step(torch.eye(10)[4:5], [sampler.add([1, 2], P(temperature=0))])
    assert {name: value.tolist() for name, value in vars(out).items() if value is not None} == {
        "tokens": [[4]],
        "num_tokens": [1],
        "finish": [ps.Finish.LENGTH],
    }


def test_inference_mode_gradients_and_another_default_device():
    with torch.inference_mode(), torch.device("meta"):
        sampler = ps.Sampler(OPS, 10, 2, 8, max_logprobs=1, logprobs_mode="processed")
        first = sampler.add([1], P(temperature=0))
    with torch.inference_mode():
        assert sampler.step(torch.eye(10)[3:4], [first]).tokens.tolist() == [[3]]
    out = sampler.step(torch.eye(10)[4:6].requires_grad_(), [first, sampler.add([2], P(temperature=0))])
    assert out.tokens.tolist() == [[4], [5]]
    assert not out.logprobs.requires_grad


def test_a_draft_models_output_follows_the_processed_target_with_its_own_logprobs():
    count, target, proposal = 1500, torch.tensor([0.1, 0.5, 0.25, 0.15]), torch.tensor([0.4, 0.1, 0.3, 0.2])
    sampler = ps.Sampler(OPS, 4, count, 8, max_drafts=1, seed=0, max_logprobs=0, penalties=False)
    params = P(temperature=0.5, bad_words=[[3]], logprobs=0)
    slots = torch.tensor([sampler.add([0], params) for _ in range(count)])
    draft_logits, state = proposal.log().repeat(count, 1, 1), sampler.state
    positions = sampler.next_inputs(slots)[1] + 1
    drafts = OPS.gumbel_sample(draft_logits[:, 0], slots, state.temperature, state.seeds, positions, drafting=True)
    run = {"drafts": drafts[:, None], "row_starts": torch.arange(count + 1) * 2, "draft_logits": draft_logits}
    out = sampler.step(target.log().repeat(2 * count, 1), slots.repeat_interleave(2), **run)

    wanted, proposed = target[:3].double() ** 2, proposal.double() ** 2
    wanted, proposed = wanted / wanted.sum(), proposed / proposed.sum()
    assert chisquare(out.tokens[:, 0].bincount(), wanted * count).pvalue > 1e-4
    accepted = float((out.num_tokens == 2).float().mean())
    assert accepted == pytest.approx(float(wanted.minimum(proposed[:3]).sum()), abs=0.05)
    emitted = out.tokens.flatten() >= 0
    torch.testing.assert_close(out.logprobs[emitted, 0], target.log()[out.tokens.flatten()[emitted]])


@pytest.mark.parametrize("splits", [[11], [4, 6, 1], [0, 10, 1]])
def test_prompt_logprobs_come_in_bounded_chunks(splits):
    prompt, hidden, weights = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5], noise(11, 6), noise(6, 20)
    sampler, made = ps.Sampler(OPS, 20, 1, 16), []

    def head(rows):
        assert len(rows) <= 3 and all(earlier() is None for earlier in made)
        logits = rows @ weights
        made.append(weakref.ref(logits))
        return logits

    slot, start, parts = sampler.add(prompt), 0, []
    for chunk in hidden.split(splits):
        parts.append(sampler.prompt_logprobs(slot, chunk, head, k=2, start=start, chunk_rows=3))
        start += len(chunk)
    ids, logprobs, ranks = map(torch.cat, zip(*parts, strict=True))
    wanted = (hidden @ weights).log_softmax(1)[:-1]
    assert ids.tolist() == [[token, *best] for token, best in zip(prompt[1:], wanted.topk(2)[1].tolist(), strict=True)]
    torch.testing.assert_close(logprobs, wanted.gather(1, ids))
    assert torch.equal(ranks, (wanted >= wanted.gather(1, ids[:, :1])).sum(1))
    torch.testing.assert_close(sampler.prompt_logprobs(slot, hidden @ weights, k=2)[1], logprobs)
    with pytest.raises(ValueError, match="11 rows from start = 1, but the prompt has 11"):
        sampler.prompt_logprobs(slot, hidden, head, start=1)
    with pytest.raises(ValueError, match=r"hidden holds logits of shape \[10, 6\]"):
        sampler.prompt_logprobs(slot, hidden)


def test_a_model_that_only_pools():
    sampler = ps.Sampler(OPS, 10, 3, 4)
    done, chunked, forgotten = (sampler.request(sampler.add([1] * 4, P(pooling=True))) for _ in range(3))
    with ps.OutputQueue(sampler) as outputs:
        outputs.put(sampler.step(None, [0, -1], pooled=torch.eye(2)), [done, chunked])
        outputs.put(sampler.step(None, [0], pooled=torch.ones(1, 2)), [done])
        outputs.put(sampler.step(torch.zeros(1, 10), [2]), [forgotten])
    assert [(delta.request, delta.tokens, delta.finish) for delta in outputs] == [
        (done, (), ps.Finish.STOP),
        (forgotten, (), ps.Finish.ERROR),
    ]
    assert (done.pooled.tolist(), chunked.pooled, forgotten.pooled) == ([1, 0], None, None)


def test_a_removed_output_drafts_for_later_requests():
    sampler = ps.Sampler(OPS, 10, 1, 16, drafter=ps.SuffixDrafter(OPS, max_drafts=3, store_tokens=64))
    slot = sampler.add([0], P(temperature=0))
    for token in (1, 2, 3, 4, 5, 6):
        sampler.step(torch.eye(10)[token, None], [slot])
    sampler.remove(slot)
    assert sampler.draft([sampler.add([9, 1, 2, 3], P(stop_token_ids=[6]))]).tolist() == [[4, 5, -1]]


def wanting(sampler, slot, wanted):
    """What a greedy request makes when the model wants these tokens."""
    made = [int(sampler.step(torch.eye(40)[token, None], [slot]).tokens) for token in wanted]
    return [token for token in made if token >= 0]


THINKING = {"think_start": [30], "think_end": [13, 31], "think_close": [[31], [29]]}


@pytest.mark.parametrize("backend", ["reference", "eager", "cpu"])
def test_other_markers_close_a_block_in_the_output_and_in_the_prompt(backend):
    sampler = ps.Sampler(ps.select("cpu", backend=backend), 40, 3, 16, **THINKING)
    params, wanted = P(temperature=0, thinking_budget=4), [5, 31, 7, 8, 9, 10]
    assert wanting(sampler, sampler.add([1, 30], params), wanted) == wanted
    assert wanting(sampler, sampler.add([30, 29], params), [5] * 6) == [5] * 6
    assert wanting(sampler, sampler.add([29, 30], params), [5] * 6) == [5, 5, 5, 5, 13, 31]
    with pytest.raises(ValueError, match="think_close"):
        ps.Sampler(sampler.ops, 40, 1, 16, think_start=[30], think_end=[13, 31]).import_request(
            sampler.export_request(0)
        )


@pytest.mark.parametrize("stop", [{"stop_token_ids": [8]}, {"stop_sequences": [[8], [8, 9]]}])
def test_a_sampler_without_stops_only_bans_them_until_min_tokens(stop):
    sampler = ps.Sampler(ps.select("cpu"), 40, 1, 16, stops=False)
    sampler.append(slot := sampler.add([1], P(temperature=0, min_tokens=2, **stop)), [3])
    first, *rest = wanting(sampler, slot, [8, 8, 9, 8, 5])
    assert first != 8 and rest == [8, 9, 8, 5]


def test_a_list_of_slots_may_change_in_place_between_steps():
    sampler, logits = ps.Sampler(ps.select("cpu"), 40, 2, 16), torch.zeros(1, 40)
    slots, other = ([sampler.add([1], P(allowed_token_ids=[token]))] for token in (5, 6))
    assert sampler.step(logits, slots).tokens.item() == sampler.step(logits, slots).tokens.item() == 5
    slots[:] = other
    assert sampler.step(logits, slots).tokens.item() == 6
    with pytest.raises(TypeError, match="list of ints"):
        sampler.step(logits, [True])


@pytest.mark.parametrize(("stops", "length"), [(True, 2), (False, 5)])
def test_a_stop_inside_thinking(stops, length):
    sampler, wanted = ps.Sampler(ps.select("cpu"), 40, 1, 16, **THINKING), [8, 9, 29, 8, 9, 1]
    slot = sampler.add([30], P(temperature=0, stop_sequences=[[8, 9]], stops_while_thinking=stops))
    assert wanting(sampler, slot, wanted) == wanted[:length]
