"""A `Sampler` with a watermark. tests/engines checks the same noise against the engines' own code and detectors."""

import copy
import dataclasses
import json
import traceback

import pytest
import torch
from sharded_threads import on_ranks

import portable_sampling as ps
from portable_sampling.decode.sharded.link import Link
from portable_sampling.ops.marks import SGLANG, VLLM, mark_of, marked_uniform, murmur

P = ps.SamplingParams
KEY, VOCAB = 0xFEDC_BA98_7654_3210, 2304
WATERMARKS = {
    "vllm": ps.Watermark("vllm", KEY, context_width=2),
    "sglang": ps.Watermark("sglang", KEY, second_key=7, context_width=2),
    "two-keys": ps.Watermark("vllm", KEY, second_key_share=0.3, context_width=2),
}
TABLE = torch.randn(64, VOCAB, generator=torch.Generator().manual_seed(0)) * 3


@pytest.fixture(scope="module", params=["eager", "cpu"])
def ops(request):
    return ps.select("cpu", backend=request.param)


def model(ids):
    return TABLE[ids % 64]


def sampler_of(ops, watermark="vllm", **options):
    return ps.Sampler(ops, VOCAB, 4, 400, watermark=WATERMARKS.get(watermark, watermark), **options)


def decode(sampler, *params, steps=12):
    slots = [sampler.add([1, 2, 3], each) for each in params]
    for _ in range(steps):
        sampler.step(model(sampler.next_inputs(slots)[0]), slots)
    return [list(sampler.request(slot).tokens) for slot in slots]


def score(tokens, scheme, key):
    """The mean of -ln(1 - u) over the distinct contexts. It is about 1 for a text without this mark."""
    followers = {tuple(tokens[at - 2 : at]): tokens[at] for at in reversed(range(2, len(tokens)))}
    marks = ((torch.tensor(mark_of(scheme, key, context)), token) for context, token in followers.items())
    return -sum(float((-marked_uniform(mark, torch.tensor([token]))).log1p()) for mark, token in marks) / len(followers)


def test_murmur_gives_its_published_answers():
    assert [murmur([], word) for word in (0, 0xFFFFFFFF, 0x87654321)] == [0x2362F9DE, 0x76293B50, 0xF55B516B]


@pytest.mark.parametrize(("name", "scheme"), [("vllm", VLLM), ("sglang", SGLANG)])
def test_only_the_right_key_finds_the_mark(ops, name, scheme):
    sampler = sampler_of(ops, ps.Watermark(name, KEY, context_width=2))
    marked, unmarked = decode(sampler, P(seed=1, top_k=50), P(seed=1, top_k=50, watermark=False), steps=100)
    assert score(marked, scheme, KEY) > 2
    assert score(marked, scheme, KEY + 1) < 1.4
    assert score(unmarked, scheme, KEY) < 1.4


@pytest.mark.parametrize("name", WATERMARKS)
def test_every_backend_gives_the_references_tokens(ops, name):
    params = P(seed=1, top_p=0.9), P(seed=2, min_p=0.02, dry_multiplier=1), P(seed=3, xtc_probability=0.5), P(seed=4)
    reference = ps.select("cpu", backend="reference")
    assert decode(sampler_of(ops, name), *params, steps=8) == decode(sampler_of(reference, name), *params, steps=8)


def test_greedy_requests_and_those_that_opt_out_keep_their_tokens(ops):
    params = P(temperature=0), P(seed=1, watermark=False), P(seed=1)
    plain, marked = decode(sampler_of(ops, None), *params), decode(sampler_of(ops), *params)
    assert (marked[:2], marked[2][:2]) == (plain[:2], plain[2][:2])  # vLLM marks nothing until it has a context.
    assert marked[2] != plain[2]


def test_a_step_with_no_marked_request_pays_nothing(ops):
    decode(sampler := sampler_of(ops), P(temperature=0), P(watermark=False), steps=1)
    assert "mark_rows" not in sampler.explain()


def test_side_outputs_describe_the_distribution_and_not_the_mark(ops):
    options = {"max_logprobs": 3, "logprobs_mode": "processed", "sampling_mask": True, "entropy": True}
    outputs = []
    for watermark in ("sglang", None):
        sampler = sampler_of(ops, watermark, **options)
        slots = [sampler.add([1, 2, seed], P(seed=seed, top_k=30, temperature=2)) for seed in range(4)]
        outputs.append(sampler.step(TABLE[:4], slots))
    marked, plain = outputs
    assert not torch.equal(marked.tokens, plain.tokens)
    assert torch.equal(marked.sampling_mask, plain.sampling_mask)
    torch.testing.assert_close((marked.logprobs[:, 1:], marked.entropy), (plain.logprobs[:, 1:], plain.entropy))


def speculate(sampler, drafter, with_logits, length):
    """Returns the tokens of one request, and how many steps they took."""
    slot, steps = sampler.add([1, 2, 3], P(seed=5, max_tokens=length)), 0
    state, row_starts = sampler.state, torch.tensor([0, 4])
    while not sampler.request(slot).finish:
        last, position, live = sampler.next_inputs([slot])
        drafts, draft_logits = last.new_empty((1, 0)), torch.zeros(4, 3, VOCAB)
        for step in range(3):
            draft_logits[slot, step] = (logits := drafter(last))[0]
            noise = {"drafting": with_logits, "marks": sampler.draft_marks([slot], drafts, token_only=not with_logits)}
            last = sampler.ops.gumbel_sample(logits, live, state.temperature, state.seeds, position + 1 + step, **noise)
            drafts = torch.cat((drafts, last[:, None]), dim=1)
        rows = {"drafts": drafts, "row_starts": row_starts}
        ids = sampler.next_inputs([slot] * 4, **rows)[0]
        sampler.step(model(ids), [slot] * 4, **rows, draft_logits=draft_logits if with_logits else None)
        steps += 1
    return list(sampler.request(slot).tokens), steps


@pytest.mark.parametrize("name", WATERMARKS)
def test_a_drafter_that_shares_the_mark_is_accepted_and_changes_no_token(ops, name):
    tokens, steps = speculate(sampler_of(ops, name, max_drafts=3), model, False, 24)
    assert ([tokens], steps) == (decode(sampler_of(ops, name), P(seed=5), steps=24), 6)


def test_with_draft_logits_each_model_marks_with_its_own_key(ops):
    sampler = sampler_of(ops, watermark := ps.Watermark("vllm", KEY, second_key_share=0, context_width=2), max_drafts=3)
    tokens, _ = speculate(sampler, lambda ids: model(ids) + model(ids + 1) / 2, True, 120)
    assert all(score(tokens, VLLM, key) > 1.5 for key in watermark.arguments("cpu")["keys"].tolist())


def test_draft_logits_with_one_key_are_refused(ops):
    with pytest.raises(ValueError, match="accepted drafts would not carry this watermark"):
        speculate(sampler_of(ops, "sglang", max_drafts=3), model, True, 4)


def test_warm_up_does_not_plan_the_draft_logits_that_it_would_refuse():
    eager = ps.select("cpu", backend="eager")
    sampler_of(eager, "sglang", max_drafts=2).warm_up(torch.float32, ps.OutputLayer(eager, TABLE.T.contiguous()))


@pytest.mark.parametrize(
    ("slots", "message"),
    [([0, 1], "a row for each of the 2 slots, not 1"), (torch.tensor(0), "slots must be a vector")],
)
def test_draft_marks_names_the_argument_that_is_wrong(slots, message):
    with pytest.raises(ValueError, match=message):
        sampler_of(ps.select("cpu", backend="eager"), max_drafts=1).draft_marks(slots, torch.tensor([[5]]))


def test_a_users_stage_may_be_called_watermark_unless_the_sampler_has_one():
    class GreenList(ps.Stage):
        name = "watermark"

        def apply(self, logits, rows):
            logits[:, 7] += 100

    eager = ps.select("cpu", backend="eager")
    assert decode(sampler_of(eager, None, stages=[GreenList()]), P(), steps=2) == [[7, 7]]
    with pytest.raises(ValueError, match="two stages have the name 'watermark'"):
        sampler_of(eager, stages=[GreenList()])


def test_a_backend_without_marks_leaves_marked_steps_to_the_next_one():
    eager = ps.select("cpu", backend="eager")

    def gumbel_sample(logits, slots, temperature, seeds, positions, scaled=False, drafting=False):
        return eager.gumbel_sample(logits, slots, temperature, seeds, positions, scaled, drafting)

    class Older(ps.Backend):
        name = "older"

        def implementations(self, device):
            return {"gumbel_sample": gumbel_sample}

    sampler = sampler_of(ps.select("cpu", backend=Older()))
    decode(sampler, P(watermark=False), steps=1)
    assert "gumbel_sample (older)" in sampler.explain()
    assert decode(sampler, P(seed=1)) == decode(sampler_of(eager), P(seed=1))


def test_ranks_compare_their_keys_without_sending_them_and_then_give_one_devices_tokens(monkeypatch):
    eager, half, sent = ps.select("cpu", backend="eager"), VOCAB // 2, []
    gather = Link.gather_on_host
    monkeypatch.setattr(Link, "gather_on_host", lambda link, numbers: sent.extend(numbers) or gather(link, numbers))

    def steps(sampler, columns):
        slots = [sampler.add([1, 2, seed], P(seed=seed, watermark=seed != 1)) for seed in range(3)]
        drafts, rows = torch.tensor([[5, 6]] * 3), torch.tensor(slots).repeat_interleave(3)
        logits = TABLE[:9].index_fill(1, drafts[0], 12)[:, columns]
        return [sampler.step(logits, rows, drafts=drafts, row_starts=torch.arange(0, 10, 3)).tokens for _ in range(4)]

    def work(group):
        shard = ps.VocabShard(eager, VOCAB, half * group.rank, half, group=group)
        with pytest.raises(ValueError, match=r"rank 1: the watermark's keys=those of rank 1$"):
            sampler_of(shard, ps.Watermark("sglang", KEY + group.rank))
        return steps(sampler_of(shard, "sglang", max_drafts=2), slice(half * group.rank, half * (group.rank + 1)))

    wanted = steps(sampler_of(eager, "sglang", max_drafts=2), slice(None))
    torch.testing.assert_close(list(on_ranks(2, work)), [wanted] * 2)
    assert sent
    assert KEY - 2**64 not in sent


def test_a_request_keeps_its_tokens_when_it_moves_to_another_sampler(ops):
    [wanted] = decode(sampler_of(ops), P(seed=1), steps=12)
    decode(first := sampler_of(ops), P(seed=1), steps=6)
    exported = first.export_request(0)
    assert not any(text in json.dumps(exported) for text in (str(KEY), str(KEY - 2**64), str(KEY >> 32)))
    slot = (second := copy.deepcopy(sampler_of(ops))).import_request(exported)
    for _ in range(6):
        second.step(model(second.next_inputs([slot])[0]), [slot])
    assert list(second.request(slot).tokens) == wanted


def test_hidden_states_give_the_tokens_of_the_whole_product(ops):
    weight, params = TABLE.T.contiguous() / 8, (P(seed=1), P(seed=2, top_k=20), P(seed=3, min_p=0.05), P(top_p=0.9))
    layer, hidden = ps.OutputLayer(ops, weight), torch.randn(6, 4, 64, generator=torch.Generator().manual_seed(1))
    screened, whole = (sampler_of(ops, "sglang", seed=0) for _ in range(2))
    slots = [(screened.add([1], each), whole.add([1], each))[0] for each in params]
    for rows in hidden:
        assert torch.equal(screened.step(rows, slots, head=layer).tokens, whole.step(layer(rows), slots).tokens)


def test_an_update_can_opt_out(ops):
    sampler, params = sampler_of(ops, "sglang"), P(seed=1, temperature=3)
    sampler.update(slot := sampler.add([1, 2, 3], params), dataclasses.replace(params, watermark=False))
    assert sampler.step(model(torch.tensor([3])), [slot]).tokens.tolist() == decode(
        sampler_of(ops, None), params, steps=1
    )


@pytest.mark.parametrize(
    ("scheme", "text", "number"),
    [("vllm", " 42\n", 42), ("vllm", str(KEY), KEY), ("sglang", "42", 0x42), ("sglang", "0XfEdCBA9876543210\n", KEY)],
)
def test_a_key_may_be_text_as_its_engine_writes_it(scheme, text, number):
    keys = (
        ps.Watermark(scheme, key).arguments("cpu")["keys"] for key in (text, number, number - 2**64 * (number >> 63))
    )
    assert len({tuple(each.tolist()) for each in keys}) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ps.Watermark("vllm", "0x123456789"), "key must be a 64-bit int, or such an int as decimal text"),
        (lambda: ps.Watermark("sglang", 123456789 << 64), "key must be a 64-bit int"),
        (lambda: ps.Watermark("sglang", 1, second_key=123456789.0), "second_key must be"),
        (lambda: ps.Watermark("123456789", "vllm"), "scheme must be 'vllm' or 'sglang'"),
        (lambda: ps.Watermark("vllm", 1, second_key=123456789), "vLLM derives its two keys from one"),
        (lambda: ps.Watermark("sglang", 123456789, second_key_share=0.5), "needs a second_key"),
        (lambda: ps.Watermark("vllm", 123456789, context_width=65), "context_width"),
        (lambda: ps.Watermark("vllm", 1, second_key_share=123456789), "second_key_share must be a number from 0 to 1"),
        (lambda: P(watermark=123456789), "watermark must be True, False or None"),
        (lambda: P(watermark={"key": "123456789"}), "watermark must be True, False or None"),
        (lambda: sampler_of(ps.select("cpu", backend="eager"), None, stages=["watermark"]), "does not go in stages"),
        (lambda: sampler_of(ps.select("cpu", backend="eager"), None, stages=[WATERMARKS["vllm"]]), "not go in stages"),
        (lambda: sampler_of(ps.select("cpu", backend="eager"), 123456789), "must be a portable_sampling.Watermark"),
        (lambda: sampler_of(ps.select("cpu", backend="eager"), verification="block"), "needs verification='token'"),
        (
            lambda: sampler_of(ps.select("cpu", backend="eager"), None).add([1], P(watermark=True)),
            "built with watermark=",
        ),
        (lambda: sampler_of(ps.select("cpu", backend="eager"), None).draft_marks([0]), "built with watermark="),
    ],
)
def test_bad_settings_are_refused_without_showing_a_key(make, message):
    with pytest.raises((ValueError, TypeError), match=message) as refusal:
        make()
    assert "123456789" not in "".join(traceback.format_exception(refusal.type, refusal.value, None))
