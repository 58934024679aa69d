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


def assert_as_reference(slices, logits, **given):
    tokens = on_shards(OPS, logits.shape[1], slices, lambda shard, cut: shard.sample(cut(logits), **given).tokens)
    assert tokens.tolist() == REFERENCE.sample(logits, **given).tokens.tolist()
    return tokens


def plain(logits, **settings):
    """Arguments with a slot and a seed for each row."""
    rows = torch.arange(len(logits))
    tables = {
        name: torch.tensor(value).expand(len(rows)).clone() for name, value in ({"temperature": 1.0} | settings).items()
    }
    return {"logits": logits, "slots": rows, "positions": rows + 3, "state": ps.SlotState(seeds=rows * 77, **tables)}


def without(state, *names):
    return dataclasses.replace(state, **dict.fromkeys(names))


@pytest.mark.parametrize("seed", range(28))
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


@pytest.mark.parametrize("is_tree", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_requests_whose_rows_are_on_several_ranks(seed, is_tree):
    """Each row is penalized for the drafts before it. Requests have too few rows, too many, or none."""
    rng = random.Random(seed)
    starts = torch.tensor([rng.randrange(3), *(rng.randrange(8) for _ in range(16))]).cumsum(0)
    drafts = torch.tensor([rng.sample(range(4), 3) for _ in range(16)])
    parents = torch.tensor([[rng.randrange(-1, j) for j in range(3)] for _ in range(16)]) if is_tree else None
    one, counts = torch.ones(1), torch.zeros(1, 40, dtype=torch.int32)
    penalties = dict(zip(PENALTY_FIELDS, (one, one * 99, one, counts[:, :2], counts), strict=True))
    state = ps.SlotState(temperature=one * 0, seeds=one.long(), **penalties)
    slots = torch.zeros(int(starts[-1]) + 1, dtype=torch.int64)
    given = {"slots": slots, "positions": slots, "drafts": drafts, "row_starts": starts, "parents": parents}
    logits = -torch.arange(40.0).repeat(len(slots), 1)
    assert assert_as_reference(even_slices(40, 3 + seed), logits, state=state, **given).any()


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
    tokens = assert_as_reference(even_slices(300, 3), forced=torch.tensor([-1, -1, -1, 290]), **given)
    assert tokens.tolist() == [10, 150, -1, 290]  # Bad words come later, and do not make it yield.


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
        own = shard._slices[shard._link.rank]
        tokens = shard.sample(logits[:, own.start : own.stop], **given).tokens
        return tokens, shard.topk_logprobs(cut(logits), tokens, 3)[2]

    tokens, ranks = on_shards(OPS, 700, slices_between(0, 0, 450, 700), work, AsOnAccelerator)
    assert torch.equal(tokens, expected) and torch.equal(ranks, REFERENCE.topk_logprobs(logits, expected, 3)[2])
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
