"""A `Sampler` on a `VocabShard` is a `Sampler` on one device."""

import contextlib
import dataclasses

import pytest
import torch
from eager_inputs import AsOnAccelerator
from own_stages import TABLE, NoEcho
from sharded_threads import even_slices, on_shards, slices_between

import portable_sampling as ps
from portable_sampling.stages.table import STAGES_BY_NAME

EAGER, REFERENCE = ps.select("cpu", backend="eager"), ps.select("cpu", backend="reference")
VOCAB = 700
SLICES = slices_between(0, 45, 45, 300, 768)
P = ps.SamplingParams
REQUESTS = [
    P(temperature=0, frequency_penalty=2.0, logprob_token_ids=[699, 3], logprobs_mode="raw"),
    P(temperature=0.8, top_k=50, top_p=0.9, repetition_penalty=1.3, presence_penalty=0.5, max_tokens=7),
    P(top_p=0.7, min_p=0.01, logit_bias={44: 3.0, 45: 2.0, 600: -1.0}, bad_words=[[10, 400], [650]]),
    P(allowed_token_ids=[10, 400, 650], stop_token_ids=[10, 650], min_tokens=4, seed=5),
    P(top_k=1, thinking_budget=2, logprob_token_ids=[299]),
]


def generate(ops, cut, drafting, **options):
    """Every output of a few steps, for the rows in use."""
    sampler = ps.Sampler(
        ops, VOCAB, 6, 40, max_drafts=2, seed=9, max_logprobs=4, max_logprob_token_ids=2, entropy=True,
        sampling_mask=True, think_start=[1], think_end=[500, 20], max_bad_word_tokens=8, **options,
    )  # fmt: skip
    slots = torch.tensor([sampler.add([400, 1], params) for params in REQUESTS] + [-1])
    generator, outputs = torch.Generator().manual_seed(0), []
    drafts = {"drafts": torch.tensor([[10, 400]] * 6), "row_starts": torch.arange(7) * 3} if drafting else {}
    slots = slots.repeat_interleave(3) if drafting else slots
    for _ in range(6):
        logits = torch.randn((len(slots), VOCAB), generator=generator)
        logits[:, [10, 400, 650]] += 7
        mask = torch.randint(-(2**31), 2**31, (1, 21), generator=generator).int()
        used = sampler.next_inputs(slots, **drafts)[2] >= 0
        out = sampler.step(cut(logits.bfloat16()), slots, mask=mask, mask_rows=torch.tensor([1]), **drafts)
        fields = {field.name: getattr(out, field.name) for field in dataclasses.fields(out)}
        by_row = "logprob_ids", "logprobs", "ranks", "named_logprobs", "entropy", "sampling_mask"
        outputs.append(fields | {name: fields[name][used] for name in by_row})
    return outputs


@pytest.mark.parametrize("drafting", [False, True])
@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_steps(drafting, mode):
    expected = generate(REFERENCE, lambda logits: logits, drafting, logprobs_mode=mode)
    actual = on_shards(EAGER, VOCAB, SLICES, lambda shard, cut: generate(shard, cut, drafting, logprobs_mode=mode))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert max(int(step["num_tokens"].max()) for step in actual) == (3 if drafting else 1)
    assert {ps.Finish.STOP, ps.Finish.NONE} <= set(actual[-1]["finish"].tolist())


@pytest.mark.parametrize("options", [{}, {"max_logprobs": 2, "logprobs_mode": "processed"}])
@pytest.mark.parametrize("is_reduced", [False, True])
def test_draft_logits(options, is_reduced):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.tensor([4, 1, 4, 3, 4, 4, 2, 4, 4, 0, 4, 4])
    draft_logits = torch.randn((12, 3, VOCAB), generator=generator) * 3
    given = {
        "drafts": draft_logits.argmax(2),
        "row_starts": torch.nn.functional.pad(lengths.cumsum(0), (1, 0)),
        "draft_logits": draft_logits[..., :500] if is_reduced else draft_logits,
        "draft_columns": torch.arange(VOCAB).int() if is_reduced else None,
    }
    rows = torch.cat([draft_logits[slot, [0, 1, 2, 0][:length]] for slot, length in enumerate(lengths.tolist())])
    logits = rows + torch.randn(rows.shape, generator=generator) / 2

    def steps(ops, cut):
        sampler = ps.Sampler(ops, VOCAB, 12, 40, max_drafts=3, seed=2, **options)
        slots = torch.tensor([sampler.add([1], P(top_p=0.95, presence_penalty=0.1)) for _ in range(12)])
        outputs = [sampler.step(cut(logits), slots.repeat_interleave(lengths), **given) for _ in range(4)]
        return [(out.tokens, out.num_tokens, out.logprobs) for out in outputs]

    actual = on_shards(EAGER, VOCAB, SLICES, steps)
    torch.testing.assert_close(actual, steps(REFERENCE, lambda logits: logits))
    assert {int(count) for _, counts, _ in actual for count in counts} == {0, 1, 2, 3, 4}


def test_block_verification_sees_the_drafts_beyond_a_ranks_share():
    """The first draft is unlikely, and the later ones often make up for that."""
    logits, draft_logits = torch.tensor([[1.0, 3]] * 100).log(), torch.tensor([3.0, 1]).log().repeat(20, 4, 1)
    given = {"drafts": torch.tensor([[0, 1, 0, 1]] * 20), "row_starts": torch.arange(21) * 5}

    def steps(ops, cut):
        sampler = ps.Sampler(ops, 2, 20, 40, max_drafts=4, seed=2, verification="block")
        slots = torch.tensor([sampler.add([1]) for _ in range(20)]).repeat_interleave(5)
        return [sampler.step(cut(logits), slots, draft_logits=draft_logits, **given).tokens for _ in range(4)]

    torch.testing.assert_close(on_shards(EAGER, 2, even_slices(2, 6), steps), steps(EAGER, lambda logits: logits))


@pytest.mark.parametrize("drafting", [False, True])
def test_a_rule_that_few_requests_use_with_a_mask_for_every_row(drafting):
    generator, per_request = torch.Generator().manual_seed(0), 3 if drafting else 1
    logits = torch.randn((16 * per_request, VOCAB), generator=generator)
    given = {"mask": torch.randint(-(2**31), 2**31, (len(logits), 22), generator=generator).int()}
    if drafting:
        given |= {"drafts": logits[::3].topk(2).indices, "row_starts": torch.arange(17) * 3}

    def step(ops, cut):
        sampler = ps.Sampler(ops, VOCAB, 16, 8, max_drafts=2, seed=2, max_logprobs=0)
        slots = torch.tensor([sampler.add([1], P(typical_p=0.2 if slot in (5, 10) else 1)) for slot in range(16)])
        return sampler.step(cut(logits), slots.repeat_interleave(per_request), **given).logprob_ids

    assert torch.equal(on_shards(EAGER, VOCAB, even_slices(VOCAB, 3), step), step(REFERENCE, lambda logits: logits))


#: For each stage that a request turns on: settings with which it changes the tokens of `own_stages.TABLE`.
TURNS_ON = {
    "logit_bias": {"logit_bias": {7: 9.0}},
    "min_tokens": {"min_tokens": 30, "stop_token_ids": range(40)},
    "penalties": {"presence_penalty": -2.0, "frequency_penalty": -2.0},
    "penalty_window": {"presence_penalty": -2.0, "frequency_penalty": -2.0, "penalty_last_n": 30},
    "dry": {"dry_multiplier": 9.0, "dry_allowed_length": 1},
    "bad_words": {"bad_words": [[token] for token in range(24)]},
    "no_repeat_ngram": {"no_repeat_ngram_size": 2},
    "top_n_sigma": {"top_n_sigma": 0.2},
    "top_p_over": {"top_p_over": "all", "top_k": 4, "top_p": 0.4},
    "min_p": {"min_p": 0.8},
    "top_k_top_p": {"top_k": 2, "top_p": 0.6},
    "typical_p": {"typical_p": 0.2},
    "xtc": {"xtc_probability": 1.0, "xtc_threshold": 0.02},
    "temperature_last": {"temperature_last": True, "temperature": 5.0, "top_p": 0.5},
}


@pytest.mark.parametrize("drafting", [None, "tokens", "logits"])
def test_every_stage(drafting):
    """Each request uses one stage, and the last two use a user's stage and the stop on repetition."""
    assert {*TURNS_ON, "mask", "forced_tokens", "soft_cap"} == set(STAGES_BY_NAME)  # See `test_steps`.
    last_two = {"extra": {"no_echo": 4}}, {"repetition_stop": (1, 1, 2)}
    wishes = [*TURNS_ON.values(), *(own | {"logit_bias": {5: 50.0}} for own in last_two)]
    prompt = [*(token for following in range(2, 48) for token in (5, following)), 5]
    count, width = len(wishes), 1 if drafting is None else 3

    def steps(ops, cut, wishes=wishes):
        sampler = ps.Sampler(ops, len(TABLE), count, 128, max_drafts=2, seed=4, stages=[NoEcho()])
        slots = torch.tensor([sampler.add(prompt, P(**own)) for own in wishes])
        for _ in range(6):
            given = {}
            if drafting is not None:
                first = TABLE[sampler.next_inputs(slots)[0]]
                draft_logits = torch.stack([first, TABLE[first.argmax(1)]], dim=1)
                given = {"drafts": draft_logits.argmax(2), "row_starts": torch.arange(count + 1) * width}
            logits = TABLE[sampler.next_inputs(slots.repeat_interleave(width), **given)[0]] / 2
            given |= {"draft_logits": draft_logits} if drafting == "logits" else {}
            sampler.step(cut(logits), slots.repeat_interleave(width), **given)
        return [sampler.request(slot).tokens for slot in range(count)]

    wanted, plain = steps(EAGER, lambda logits: logits), steps(EAGER, lambda logits: logits, [{}] * count)
    assert on_shards(EAGER, len(TABLE), slices_between(0, 5, 30, 50), steps) == wanted
    assert [name for name, own, other in zip(TURNS_ON, wanted, plain, strict=False) if own == other] == []
    assert 5 not in wanted[-2][:4] and wanted[-1] == [5, 5]


def test_ranks_whose_arithmetic_differs_still_get_the_same_results():
    class Noisy(ps.Stage):
        def apply(self, logits, rows):
            return logits + 50 * torch.rand_like(logits)

    def step(shard, cut):
        sampler = ps.Sampler(shard, VOCAB, 1, 8, stages=[Noisy()])
        return sampler.step(cut(torch.zeros(1, VOCAB)), [sampler.add([1], P(temperature=0))]).tokens

    assert on_shards(EAGER, VOCAB, SLICES, step) >= 0  # `on_shards` compares the ranks.


def test_warm_up_and_explain():
    def work(shard, cut):
        sampler = ps.Sampler(shard, VOCAB, 8, 8, max_drafts=1, max_logprobs=1)
        sampler.warm_up(torch.float32)
        sampler.step(cut(torch.zeros(8, VOCAB)), [sampler.add([1]) for _ in range(8)])
        assert "on 2 of the 8 rows:" in sampler.explain()

    on_shards(EAGER, VOCAB, SLICES, work)


def test_prompt_logprobs():
    logits = torch.randn((5, VOCAB), generator=torch.Generator().manual_seed(0))

    def score(ops, head):
        sampler = ps.Sampler(ops, VOCAB, 1, 8)
        return sampler.prompt_logprobs(sampler.add([1, 44, 45, 699, 300]), logits, head, k=60, chunk_rows=3)

    torch.testing.assert_close(on_shards(EAGER, VOCAB, SLICES, score), score(REFERENCE, None))


def test_a_step_makes_no_torch_call_that_syncs():
    def step(ops, cut):
        options = {"max_logprobs": 2, "max_logprob_token_ids": 2, "entropy": True, "sampling_mask": True}
        sampler = ps.Sampler(ops, VOCAB, 2, 8, seed=1, logprobs_mode="processed", **options)
        slots = torch.tensor([sampler.add([1], params) for params in REQUESTS[:2]])
        logits = cut(torch.linspace(0, 9, VOCAB).repeat(2, 1))
        with AsOnAccelerator() if ops is not REFERENCE else contextlib.nullcontext():
            return sampler.step(logits, slots).tokens

    assert torch.equal(on_shards(EAGER, VOCAB, SLICES, step), step(REFERENCE, lambda logits: logits))


def test_inference_mode():
    def step(ops, cut):
        with torch.inference_mode():
            sampler = ps.Sampler(ops, VOCAB, 1, 8, seed=1, max_logprobs=1)
            return sampler.step(cut(torch.zeros(1, VOCAB)), [sampler.add([1])]).tokens

    assert torch.equal(on_shards(EAGER, VOCAB, SLICES, step), step(REFERENCE, lambda logits: logits))
