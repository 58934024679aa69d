"""The references against transformers' logits processors."""

import math

import pytest
import torch
import transformers as hf

import portable_sampling as ps
from portable_sampling.ops.rows import unpack_bits

ops = ps.select("cpu", backend="reference")
ROWS, VOCAB, PROMPT, LENGTH = 6, 700, 5, 12
SLOTS = torch.arange(ROWS)


@pytest.fixture(params=range(3))
def generator(request):
    return torch.Generator().manual_seed(request.param)


@pytest.fixture
def logits(generator):
    return 3 * torch.randn(ROWS, VOCAB, generator=generator)


@pytest.fixture
def history(generator):
    return torch.randint(0, 4, (ROWS, LENGTH), generator=generator) * 230 + 1


def each(value):
    """The same setting or list for every slot."""
    row = torch.tensor(value)
    return torch.stack([row if row.is_floating_point() else row.int()] * ROWS)


def tables(history):
    seen, counts = torch.zeros(ROWS, 22, dtype=torch.int32), torch.zeros(ROWS, VOCAB, dtype=torch.int32)
    ops.bincount(SLOTS, history.int(), each(PROMPT), each(LENGTH), seen, counts)
    return seen, counts


def assert_same(op, logits, arguments, expected, rtol=0.0):
    changed = logits.clone()
    op(changed, SLOTS, *arguments)
    torch.testing.assert_close(changed, expected, rtol=rtol, atol=0)


@pytest.mark.parametrize("penalty", [0.6, 1.3])
def test_repetition(logits, history, penalty):
    expected = hf.RepetitionPenaltyLogitsProcessor(penalty)(history, logits)
    # They divide where we multiply by the reciprocal, which rounds once more.
    assert_same(ops.apply_penalties, logits, (each(penalty), each(0.0), each(0.0), *tables(history)), expected, 2e-7)


@pytest.mark.parametrize("temperature", [0.3, 1.7])
def test_temperature(logits, temperature):
    assert_same(
        ops.apply_temperature, logits, (each(temperature),), hf.TemperatureLogitsWarper(temperature)(None, logits)
    )


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
@pytest.mark.parametrize("min_p", [0.001, 0.2, 1.0])
def test_min_p(logits, temperature, min_p):
    expected = hf.MinPLogitsWarper(min_p)(None, logits / temperature) * temperature
    assert_same(ops.apply_min_p, logits, (each(temperature), each(min_p)), expected)


@pytest.mark.parametrize("k", [2, 50, VOCAB - 1, VOCAB + 1])
def test_top_k_with_ties(logits, k):
    tied = logits.mul(4).round()
    assert_same(ops.apply_top_k_top_p, tied, (each(1.0), each(k)), hf.TopKLogitsWarper(k)(None, tied))


@pytest.mark.parametrize("temperature", [0.5, 2.0])
@pytest.mark.parametrize("p", [0.01, 0.6, 0.95])
def test_top_p(logits, temperature, p):
    expected = hf.TopPLogitsWarper(p)(None, logits.double() / temperature).float() * temperature
    assert_same(ops.apply_top_k_top_p, logits, (each(temperature), None, each(p)), expected)


def test_bad_words(logits, history):
    words = [[9], [1, 20], [231, 21], [*history[0, -2:].tolist(), 22], [*history[1, -4:].tolist(), 23]]
    expected = hf.NoBadWordsLogitsProcessor(words)(history, logits)
    assert expected[0, 22] == expected[1, 23] == -math.inf
    listed = each([token for word in words for token in word]), each([0, 1, 3, 5, 8, 13]), each(5)
    assert_same(ops.apply_bad_words, logits, (*listed, history.int(), each(PROMPT), each(LENGTH)), expected)


@pytest.mark.parametrize("min_tokens", [LENGTH - PROMPT - 1, LENGTH - PROMPT, LENGTH - PROMPT + 1])
def test_min_tokens_at_its_boundary(logits, history, min_tokens):
    expected = hf.MinNewTokensLengthLogitsProcessor(PROMPT, min_tokens, [2, 699])(history, logits)
    arguments = each(LENGTH), each(PROMPT + min_tokens), each([2, 699]), each(2)
    assert_same(ops.apply_min_tokens, logits, arguments, expected)


def test_logit_bias(logits, history):
    expected = hf.SequenceBiasLogitsProcessor([[[3], 1.1], [[699], -7.3], [[128], -math.inf]])(history, logits)
    assert_same(ops.apply_logit_bias, logits, (each([3, 699, 128]), each([1.1, -7.3, -math.inf]), each(3)), expected)


def test_allowed_ids(logits, history):
    expected = hf.PrefixConstrainedLogitsProcessor(lambda *_: [4, 500], num_beams=1)(history, logits)
    assert_same(ops.apply_logit_bias, logits, (None, None, None, each([4, 500]), each(2)), expected)


def test_the_cuts_in_our_order(logits):
    expected = logits.double()
    for warper in (hf.TemperatureLogitsWarper(2.0), hf.MinPLogitsWarper(0.05), hf.TopKLogitsWarper(30)):
        expected = warper(None, expected)
    expected = hf.TopPLogitsWarper(0.8)(None, expected)
    mask = ops.sampling_mask(logits, SLOTS, each(2.0), each(30), each(0.8), each(0.05))
    assert torch.equal(unpack_bits(mask, VOCAB), expected > -math.inf)


def test_logprobs_and_entropy_against_torch(logits):
    best = logits.log_softmax(1).topk(5)
    ids, logprobs, ranks = ops.topk_logprobs(logits, best.indices[:, 3], 5)
    assert torch.equal(ids[:, 1:], best.indices) and ranks.tolist() == [4] * ROWS
    torch.testing.assert_close(logprobs, best.values[:, [3, 0, 1, 2, 3, 4]])
    torch.testing.assert_close(ops.entropy(logits), torch.distributions.Categorical(logits=logits).entropy())
