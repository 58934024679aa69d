"""Ascend without Triton: every op and every step keeps torch_npu's rules, and gives the reference's results."""

import contextlib
import math
import operator

import pytest
import torch
import vendor_npu_ops
from eager_inputs import COVERED, AsOnAccelerator, assert_matches_reference, batch, outputs
from own_stages import Mirostat
from sharded_threads import on_shards, slices_between

import portable_sampling as ps
from portable_sampling.batched import devices, integers
from portable_sampling.ops import OPS, examples
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.row_subset import RowSubset
from portable_sampling_backends.ascend.torch_route import apply_top_k_top_p, route

VOCAB = 300
GREEDY = ps.SamplingParams(temperature=0)
EVERY_FEATURE = ps.SamplingParams(
    temperature=0.7, top_k=40, top_p=0.9, min_p=0.001, seed=3, logprobs=2, repetition_penalty=1.1, logit_bias={2: -9},
    stop_token_ids=[9], stop_sequences=[[7, 8]], bad_words=[[5, 6]], min_tokens=4, thinking_budget=2,
    dry_multiplier=0.8, no_repeat_ngram_size=3,
)  # fmt: skip


@pytest.fixture(autouse=True)
def called(monkeypatch):
    monkeypatch.setattr(devices, "on_ascend", lambda tensor: True)
    with vendor_npu_ops.registered() as names:
        yield names


@contextlib.contextmanager
def as_on_npu():
    with AsOnAccelerator(), vendor_npu_ops.rules():
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", route("Ascend310P3")[1])
def test_sparse_writes(called, name, dtype):
    function = route("Ascend310P3")[0][name]
    for seed in range(4):
        assert_matches_reference(function, name, batch(seed, 300, dtype=dtype), as_on_npu)
    assert called == (set() if dtype == torch.bfloat16 else {"npu_scatter_nd_update_"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("with_top_k", [False, True])
def test_cuts(called, dtype, with_top_k):
    function = route("Ascend910B4")[0]["apply_top_k_top_p"]
    for seed in range(8):
        values = batch(seed, 300, dtype=dtype) | ({} if with_top_k else {"top_k": None})
        assert_matches_reference(function, "apply_top_k_top_p", values, as_on_npu)
    assert called == (set() if with_top_k else {"npu_top_k_top_p"})


def test_ties_that_the_native_operator_splits_all_stay(called):
    logits, half = torch.tensor([[0.4, 0.2, 0.2, 0.15, 0.05]]).log(), torch.tensor([0.5])
    assert (torch.ops.npu.npu_top_k_top_p(logits, half) > -math.inf).sum() == 2
    apply_top_k_top_p(logits, torch.tensor([0]), torch.ones(1), top_p=half)
    assert (logits > -math.inf).tolist() == [[True, True, True, False, False]]


@pytest.mark.parametrize("name", OPS)
def test_every_op(name):
    function, op = route("Ascend910B4")[0][name], OPS[name]
    for seed in range(2) if name in COVERED else ():
        assert_matches_reference(function, name, batch(seed, VOCAB), as_on_npu)
    values = examples.batch(VOCAB)
    for variant in (examples.Variant(rare=examples.RARE), examples.Variant(index_dtype=torch.int32, optional=False)):
        given, wanted = (examples.arguments(op, values, variant, torch.device("cpu")) for _ in range(2))
        with as_on_npu():
            result = function(**given)
        torch.testing.assert_close(outputs(result, given), outputs(op.reference(**wanted), wanted))


def decode(ops, cut=lambda logits: logits, path=as_on_npu, tree=False, **options):
    """Three steps with drafts and every feature. Returns the tokens and their log-probabilities."""
    drafter = ps.SuffixDrafter(getattr(ops, "ops", ops), max_drafts=2, store_tokens=64)
    markers = {"think_start": [1], "think_end": [2, 3], "stages": ["dry", "no_repeat_ngram"]}
    sampler = ps.Sampler(ops, VOCAB, 2, 32, drafter=drafter, max_logprobs=2, entropy=True, **markers, **options)
    slots = torch.tensor([sampler.add([4, 1, 5, 6, 4, 1], params) for params in (EVERY_FEATURE, GREEDY)])
    model = (4 * torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))).bfloat16()
    rows, mask = slots.repeat_interleave(3), torch.full((1, 10), -2, dtype=torch.int32)
    layout = {"row_starts": torch.tensor([0, 3, 6]), "parents": torch.tensor([[-1, -1]] * 2) if tree else None}
    results = []
    for _ in range(3):
        with path():
            drafts = sampler.draft(slots)
            logits = model[sampler.next_inputs(rows, drafts=drafts, **layout)[0]]
            out = sampler.step(cut(logits), rows, drafts=drafts, mask=mask, mask_rows=slots[:1], **layout)
        results += [out.tokens.clone(), out.logprobs[::3].clone()]
    return results


@pytest.mark.parametrize("options", [{}, {"tree": True}, {"logprobs_mode": "processed", "sampling_mask": True}])
def test_whole_steps_alone_and_sharded(options):
    ops = ps.select("cpu", backend="eager")
    wanted = decode(ps.select("cpu", backend="reference"), path=contextlib.nullcontext, **options)
    torch.testing.assert_close(decode(ops, **options), wanted)
    sharded = on_shards(ops, VOCAB, slices_between(0, 170, VOCAB), lambda shard, cut: decode(shard, cut, **options))
    torch.testing.assert_close(sharded, wanted)


def test_a_users_stage_with_state():
    def run(backend, path):
        sampler = ps.Sampler(ps.select("cpu", backend=backend), VOCAB, 1, 16, max_drafts=1, stages=[Mirostat()])
        rows = torch.tensor([sampler.add([1], ps.SamplingParams(seed=1, extra={"mirostat_tau": 2.0}))] * 2)
        logits, drafts = (
            examples.batch(VOCAB)["logits"][:2],
            {"drafts": rows[None, :1], "row_starts": torch.tensor([0, 2])},
        )
        with path():
            return [sampler.step(logits, rows, **drafts).tokens.clone() for _ in range(3)]

    torch.testing.assert_close(run("eager", as_on_npu), run("reference", contextlib.nullcontext))


def test_gathering_the_rows_that_use_a_stage():
    """Only an uncaptured step does this, and a step under a dispatch mode counts as captured."""
    given = examples.arguments(OPS["sample"], examples.batch(VOCAB), examples.Variant(), torch.device("cpu"))
    is_used, others = (given["slots"] == 0).float(), torch.full((8,), -1)
    with as_on_npu():
        subset = RowSubset.gather(SampleCall.of(given), is_used, 2)
        subset.put_logits(copy := torch.zeros_like(given["logits"]))
        merged = subset.merge_tokens(others, subset.call.slots)
    assert merged.tolist() == [-1, -1, -1, 0, 0, -1, -1, -1]
    assert copy.equal(given["logits"] * is_used[:, None])


@pytest.mark.parametrize("bits", [15, 24, 25, 31, 48, 52, 63])
def test_integer_helpers_equal_torchs_operators(bits):
    generator = torch.Generator().manual_seed(bits)
    wide = torch.randint(-(2**63), 2**63 - 1, (3, 200), generator=generator) >> (63 - bits)
    wide[0, :4] = torch.tensor([-(2**bits), 2**bits - 1, -1, 0])
    values = torch.cat((wide, wide, wide ^ 1), dim=1).to(torch.int32 if bits < 32 else torch.int64)
    masses, low = values.long() & (2 ** min(bits, 43) - 1), max(bits - 24, 0)
    with as_on_npu():
        got = [integers.sort_integers(values, bits, descending) for descending in (False, True)]
        got += [integers.largest_integers(values, 7, bits), integers.running_sums(masses, min(bits, 43))]
        got += [integers.shift_right(values, low), integers.high_word(values.long())]
    wanted = [tuple(values.sort(dim=1, descending=descending, stable=True)) for descending in (False, True)]
    wanted += [values.topk(7).values, masses.cumsum(1), values >> low, values.long() >> 32]
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "capturing", "message"),
    [
        (lambda x: x[:, None] >> x, False, "left operand's shape"),
        (lambda x: x.int() >> x, False, "left operand's dtype"),
        (lambda x: x >> 1, True, "cannot capture"),
        (lambda x: operator.xor(x, x), True, "cannot capture"),
        (lambda x: torch.div(1, x), True, "number on the left"),
        (lambda x: x.bitwise_right_shift(1), False, "on the host"),
        (lambda x: x.sort(), False, "AI CPU"),
        (lambda x: (x > 0).cumsum(0), False, "AI CPU"),
    ],
)
def test_the_stand_in_refuses(call, capturing, message):
    with vendor_npu_ops.rules(capturing), pytest.raises(AssertionError, match=message):
        call(torch.arange(3))
