"""Any way of slicing the vocabulary gives what the reference gives for whole rows."""

import dataclasses
import math
import random

import pytest
import torch
from eager_inputs import AsOnAccelerator, arguments, batch
from sharded_threads import even_slices, on_shards, slices_between

import portable_sampling as ps
from portable_sampling.ops.state import BAD_WORD_FIELDS, BIAS_FIELDS, MIN_TOKENS_FIELDS, PENALTY_FIELDS
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.pipeline import PIPELINE, processed

OPS, REFERENCE = ps.select("cpu", backend="eager"), ps.select("cpu", backend="reference")
DTYPES = torch.float32, torch.bfloat16, torch.float16
INF = math.inf


def unruly_slices(seed, vocab_size):
    """Up to five, in any order: empty, inside one tile, on a tile's edge, padded, or nothing but padding."""
    rng = random.Random(seed)
    bounds = [0]
    for _ in range(rng.randrange(5)):
        near = bounds[-1] + rng.choice([0, 1, 31, 128 - bounds[-1] % 128])
        bounds.append(rng.choice([near, rng.randint(0, vocab_size), rng.randint(0, vocab_size)]))
    slices = slices_between(*sorted([*bounds, vocab_size + rng.choice([0, 0, 5, 200])]))
    rng.shuffle(slices)
    return slices


def sample_on(slices, logits, **given):
    """The tokens, and which tokens survived."""

    def work(shard, cut):
        whole = SampleCall.of(given | {"logits": cut(logits)})
        with shard._link.guard():
            drawn, window = shard._draw(whole), shard._window
            kept = torch.nn.functional.pad(drawn.processed > -INF, (window.low, window.vocab_size - window.high))
            return drawn.tokens, shard._link.sum(kept.int()).bool()

    return on_shards(OPS, logits.shape[1], slices, work)


def assert_as_reference(slices, **given):
    tokens, kept = sample_on(slices, **given)
    assert tokens.tolist() == REFERENCE.sample(**given).tokens.tolist()
    expected = processed({name: getattr(REFERENCE, name) for name in PIPELINE}, SampleCall.of(given)) > -INF
    assert torch.equal(kept[tokens >= 0], expected[tokens >= 0])
    return tokens, kept


def plain(logits, **settings):
    """Arguments with a slot and a seed for each row."""
    rows = torch.arange(len(logits))
    tables = {
        name: torch.tensor(value).expand(len(rows)).clone() for name, value in ({"temperature": 1.0} | settings).items()
    }
    return {"logits": logits, "slots": rows, "positions": rows + 3, "state": ps.SlotState(seeds=rows * 77, **tables)}


def without(state, *names):
    return dataclasses.replace(state, **dict.fromkeys(names))


@pytest.mark.parametrize("seed", range(60))
def test_sample_with_every_feature(seed):
    vocab_size = (1, 33, 128, 257, 700, 1000, 5003)[seed % 7]
    given = arguments("sample", batch(seed, vocab_size, rows=24, dtype=DTYPES[seed % 3]))
    features = PENALTY_FIELDS + BIAS_FIELDS, BAD_WORD_FIELDS, MIN_TOKENS_FIELDS, ("top_k",), ("top_p",), ("min_p",)
    rng = random.Random(seed)
    given["state"] = without(given["state"], *(name for names in features if rng.random() < 0.25 for name in names))
    assert_as_reference(unruly_slices(seed, vocab_size), **given)


@pytest.mark.parametrize("seed", range(24))
def test_logprobs(seed):
    vocab_size = (1, 33, 257, 700, 3001)[seed % 5]
    values = batch(seed, vocab_size, dtype=DTYPES[seed % 3])
    logits, tokens, ids = values["logits"].clone(), values["tokens"], values["token_ids"]
    logits[0, vocab_size // 2], k = INF, vocab_size if seed % 7 == 0 else values["k"]

    def work(shard, cut):
        return *shard.topk_logprobs(cut(logits), tokens, k), shard.token_logprobs(cut(logits), ids)

    expected = *REFERENCE.topk_logprobs(logits, tokens, k), REFERENCE.token_logprobs(logits, ids)
    actual = on_shards(OPS, vocab_size, unruly_slices(seed, vocab_size), work)
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = 4e-6 * got.is_floating_point()
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)


def hard_rows(vocab_size, dtype):
    noise = torch.randn(vocab_size, generator=torch.Generator().manual_seed(1))
    order = noise.argsort()
    neighbours = (torch.tensor(1.0).view(torch.int32) + order).int().view(torch.float32)
    rows = {
        "equal": torch.zeros(vocab_size),
        "both zeros": noise.sign() * 0.0,
        "one float apart": neighbours,
        "one float apart, below zero": -neighbours,
        "denormal": (order - vocab_size // 2) * 1.4e-45,
        "very flat": noise * 1e-6,
        "three values": noise.round().clamp(-1, 1),
        "rising": torch.linspace(-4, 4, vocab_size),
        "beside +inf": torch.where(order == 7, INF, noise),
        "+inf beside the largest": torch.where(order < 2, INF, torch.where(order < 5, torch.finfo(dtype).max, noise)),
        "lowest finite": torch.where(order < 9, torch.finfo(dtype).min, -INF),
        "peaked": noise * 5,
        "the top of the range": torch.finfo(dtype).max * (1 - order / 2**23),
    }
    return torch.stack(list(rows.values())).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("top_k", "top_p"), [(2, 1.0), (50, 0.9), (2900, 1.0), (2900, 0.83), (0, 0.9), (0, 0.0), (0, 0.99), (1, 0.5)]
)
def test_cuts_keep_exactly_the_same_tokens_on_flat_and_tied_rows(dtype, top_k, top_p):
    given = plain(hard_rows(3001, dtype), temperature=0.7, top_k=top_k, top_p=top_p)
    assert_as_reference(slices_between(0, 1000, 1001, 3001), **given)


def test_counts_of_the_largest_vocabulary_do_not_carry():
    logits = torch.zeros(1, 2**20, dtype=torch.bfloat16)
    logits[0, -1] = -1
    _, kept = sample_on(even_slices(2**20, 2), **plain(logits, top_k=2**20 - 1, top_p=0.9999999))
    assert kept.sum() == 2**20 - 1 and not kept[0, -1]


def test_a_tile_that_many_ranks_share_is_drawn_by_its_whole_mass():
    logits = torch.zeros(300, 384)
    tokens, _ = assert_as_reference(slices_between(0, 130, 140, 141, 200, 255, 384), **plain(logits))
    assert 70 < (tokens // 128 == 1).sum() < 130


def test_the_minimum_length_yields_only_when_no_rank_has_anything_else():
    logits = torch.full((4, 300), -INF)
    logits[:, 10], logits[:, 290] = 9.0, 5.0  # Stop tokens, on the first and last rank.
    logits[1, 150] = logits[2, 151] = logits[3, 150] = -3.0
    given = plain(logits, temperature=0.0)

    def each(*values):
        return torch.tensor(values, dtype=torch.int32).repeat(4, 1).squeeze(1)

    given["state"] = dataclasses.replace(
        given["state"],
        **dict(zip(MIN_TOKENS_FIELDS, (each(99), each(10, 290), each(2)), strict=True)),
        **dict(zip(BAD_WORD_FIELDS, (each(151, 0), each(0, 1), each(1)), strict=True)),
        history=each(0, 0),
        prompt_lengths=each(1),
        lengths=each(1),
    )
    tokens, _ = assert_as_reference(even_slices(300, 3), forced=torch.tensor([-1, -1, -1, 290]), **given)
    assert tokens.tolist() == [10, 150, -1, 290]  # Bad words come later, and do not make it yield.


def test_a_draft_of_another_rank_does_not_end_the_run():
    logits = torch.zeros(3, 300)
    logits[:, 290], logits[:, 291] = 2.0, 1.5
    one, counts = torch.ones(1), torch.zeros(1, 300, dtype=torch.int32)
    penalties = dict(zip(PENALTY_FIELDS, (one, one, one, counts[:, :10], counts), strict=True))
    state = ps.SlotState(temperature=one * 0, seeds=one.long(), **penalties)
    given = {"slots": torch.zeros(3, dtype=torch.int64), "positions": torch.arange(3), "state": state}
    drafts = {"drafts": torch.tensor([[5, 290]]), "row_starts": torch.tensor([0, 3])}
    tokens, _ = assert_as_reference(even_slices(300, 2), logits=logits, **given, **drafts)
    assert tokens.tolist() == [290, 290, 291]


@pytest.mark.parametrize(("rows", "num_slots"), [(0, 3), (3, 0)])
def test_no_rows_or_no_slots(rows, num_slots):
    state = plain(torch.zeros(num_slots, 1), top_k=5, top_p=0.5)["state"]
    logits, slots = torch.zeros(rows, 300), torch.arange(rows)

    def work(shard, cut):
        return shard.sample(cut(logits), slots, slots, state).tokens, shard.topk_logprobs(cut(logits), slots, 2)[0]

    tokens, ids = on_shards(OPS, 300, even_slices(300, 2), work)
    assert tokens.tolist() == [-1] * rows and ids.shape == (rows, 3)


def test_no_torch_call_syncs_needs_float64_or_changes_the_logits():
    given = arguments("sample", batch(3, 700, dtype=torch.bfloat16))
    expected, logits = REFERENCE.sample(**given).tokens, given.pop("logits")
    before = logits.clone()

    def work(shard, cut):
        tokens = shard.sample(logits[:, shard._window.start : shard._window.stop], **given).tokens
        return tokens, shard.topk_logprobs(cut(logits), tokens, 3)[2]

    tokens, ranks = on_shards(OPS, 700, slices_between(0, 0, 450, 700), work, AsOnAccelerator)
    assert torch.equal(tokens, expected) and torch.equal(ranks, REFERENCE.topk_logprobs(logits, expected, 3)[2])
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
