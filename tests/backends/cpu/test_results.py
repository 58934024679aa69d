"""The routes that the conformance cases reach least, against the reference."""

import dataclasses
import math

import pytest
import torch
from cpu_calls import OPS_ON_CPU, assert_matches_reference, draws, normal
from eager_inputs import COVERED, arguments, batch

from portable_sampling.ops import OPS
from portable_sampling.ops.rows import pack_bits

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
EACH_DTYPE = pytest.mark.parametrize("dtype", DTYPES, ids=str)
VOCAB = 20_001

ROWS = {
    "normal": lambda: normal(12, VOCAB),
    "peaked": lambda: normal(12, VOCAB, 6.0),
    "flat": lambda: normal(12, VOCAB, 1 / 64),
    "tied": lambda: normal(12, VOCAB, 1.0).round(),
    "negative": lambda: normal(12, VOCAB) - 30,
    "sorted": lambda: normal(12, VOCAB).sort().values,
    "over many magnitudes": lambda: -(normal(12, VOCAB, 3.0).exp()),
}
# The candidates' buffer holds 640 of these tokens, and there are 157 tiles.
CUTS = [
    *({"top_k": k} for k in (2, 39, 40, 157, 158, 640, 641, VOCAB - 1)),
    *({"top_p": p} for p in (1e-4, 0.05, 0.5, 0.95, 0.9999)),
    {"top_k": 40, "top_p": 0.8},
    {"top_k": 5000, "top_p": 0.8},
    {"min_p": 0.01, "top_p": 0.6, "temperature": 1.7},
]


@pytest.mark.parametrize("name", COVERED)
@pytest.mark.parametrize(("vocab", "seeds"), [(1, 3), (129, 6), (1024, 6), (9001, 6)])
def test_unruly_batches(name, vocab, seeds):
    for seed in range(vocab, vocab + seeds):
        assert_matches_reference(name, **arguments(name, batch(seed, vocab, dtype=DTYPES[seed // 2 % 3])))


@pytest.mark.parametrize("name", COVERED)
@pytest.mark.parametrize("empty", ["rows", "num_slots", "requests", "most_drafts"])
def test_empty_dimensions(name, empty):
    assert_matches_reference(name, **arguments(name, batch(1, 300, **{empty: 0})))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("kind", ROWS)
def test_every_search_for_a_cutoff(kind, dtype):
    logits = ROWS[kind]().to(dtype)
    for cuts in CUTS:
        given = draws(logits, **cuts)
        assert_matches_reference("sample", **given)
        tables = {name: table for name, table in given["state"].tensors().items() if name != "seeds"}
        assert_matches_reference("sampling_mask", logits=logits[:1], slots=given["slots"][:1], **tables)


def with_stages(given, tables=None, **stages):
    """`draws` with built-in rules, each given as a dict of its one request's settings."""
    dtypes = {int: torch.int32, float: torch.float32}
    stages = {
        stage: {name: x if torch.is_tensor(x) else torch.tensor([x], dtype=dtypes[type(x)]) for name, x in own.items()}
        for stage, own in stages.items()
    }
    return given | {"state": dataclasses.replace(given["state"], stages=stages, **tables or {})}


@pytest.mark.parametrize("kind", ROWS)
def test_the_rules_cuts_after_one_another_on_rows_that_overflow_the_candidates(kind):
    logits = ROWS[kind]()[:3]
    sigma, typical = {"top_n_sigma": {"top_n_sigma": 4.5}}, {"typical_p": {"typical_p": 0.7}}
    xtc = {"xtc": {"xtc_probability": 1.0, "xtc_threshold": 2e-4}}
    for cuts, stages in (
        ({}, typical),
        ({}, xtc),
        ({"top_p": 0.9}, sigma | typical | xtc),
        ({"top_k": 3000, "top_p": 0.5}, sigma | {"top_p_over": {"top_p_over": 2}}),
        ({"top_k": 50, "top_p": 0.9}, typical | {"top_p_over": {"top_p_over": 2}}),
        ({"min_p": 0.01, "top_p": 0.6}, xtc | {"top_p_over": {"top_p_over": 1}}),
    ):
        assert_matches_reference("sample", **with_stages(draws(logits, **cuts), **stages))


@pytest.mark.parametrize("window", [(1.7, 0.01, 0.5), (0.4, -0.02, -1.0)], ids=["lowering", "raising"])
@pytest.mark.parametrize("distinct", [3, 40, 2000])
def test_the_penalties_the_window_dry_and_the_ngram_ban_on_the_same_tokens(window, distinct):
    """The history ends by repeating its start. Its tokens are the likely ones, so each rule decides some draws."""
    generator = torch.Generator().manual_seed(distinct)
    history = (torch.randint(distinct, (1, 3000), generator=generator) * 7 % 3000).int()
    history[0, -4:] = history[0, :4]
    counts = history[0, 1000:].bincount(minlength=3000).int()[None]
    tables = {"history": history, "prompt_lengths": torch.tensor([1000]).int(), "lengths": torch.tensor([3000]).int()}
    tables |= {"seen": pack_bits(counts > 0), "counts": counts, "repetition": torch.tensor([1.2])}
    tables |= {"frequency": torch.zeros(1), "presence": torch.tensor([0.3])}
    penalties = dict(zip(("window_repetition", "window_frequency", "window_presence"), window, strict=True))
    dry = {"dry_multiplier": 0.8, "dry_base": 1.0005, "dry_allowed_length": 0, "dry_last_n": -1}
    stages = {
        "penalty_window": penalties | {"penalty_last_n": 200},
        "dry": dry | {"dry_breakers": torch.zeros(1, 94, dtype=torch.int32)},
        "no_repeat_ngram": {"ngram_size": 5, "ngram_window": -1},
    }
    logits = normal(4, 3000) + 5 * (counts > 0)
    for cuts in ({"temperature": 0.0}, {"top_k": 10}):
        assert_matches_reference("sample", **with_stages(draws(logits, **cuts), tables, **stages))


@pytest.mark.parametrize(("temperature", "for_the_cuts"), [(0.4, 1.0), (3.0, 1.0), (1.0, 1.0), (0.0, 1.0), (2.0, 0.0)])
def test_cuts_at_another_temperature_than_the_draw(temperature, for_the_cuts):
    stages = {"temperature_last": {"cut_temperature": torch.tensor([for_the_cuts])}}
    for cuts in ({}, {"top_k": 1}, {"top_p": 0.5}, {"top_k": 40, "top_p": 0.8}, {"min_p": 0.01, "top_p": 0.6}):
        given = draws(normal(12, 3001), temperature=temperature, **cuts)
        assert_matches_reference("sample", **given | {"state": dataclasses.replace(given["state"], stages=stages)})


@pytest.mark.parametrize("top_p", [0.3, 0.9])
def test_top_p_where_many_winners_lie_near_the_cutoff(top_p):
    """Within 6% of the cutoff's mass, the rough exponential cannot decide."""
    assert_matches_reference("sample", **draws(normal(1, 1500, 1.0).repeat(1500, 1), top_p=top_p))


@EACH_DTYPE
@pytest.mark.parametrize("penalties", [(1.8, 0.5, 1.0), (0.5, 0.0, 0.0), (1.0, -0.7, 0.0), (1.0, 0.0, -3.0)], ids=str)
@pytest.mark.parametrize("share", [0.01, 0.9])
def test_penalties_that_lower_or_raise_a_tiles_best_token(dtype, penalties, share):
    generator = torch.Generator().manual_seed(0)
    seen, allowed = torch.rand(1, 3000, generator=generator) < share, torch.rand(24, 3000, generator=generator) < 0.7
    logits = (normal(24, 3000) + 3 * seen).to(dtype)
    tables = {"seen": pack_bits(seen), "counts": torch.randint(4, seen.shape, generator=generator).int()}
    tables |= dict(zip(("repetition", "frequency", "presence"), torch.tensor(penalties)[:, None], strict=True))
    for cuts in ({"temperature": 0.0}, {}, {"top_k": 10}, {"top_p": 0.7}, {"min_p": 0.2}):
        given = draws(logits, **cuts)
        given["state"] = dataclasses.replace(given["state"], **tables)
        assert_matches_reference("sample", **given)
        assert_matches_reference("sample", **given, mask=pack_bits(allowed))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_16_bit_value_is_read_ranked_and_rounded_as_torch_does(dtype):
    """NaNs of both signs included. `make check-cpu-targets` repeats this without the conversion instructions."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    shuffled = values[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    for logits in (values.view(-1, 128), values.roll(70).view(-1, 128), shuffled.view(-1, 128)):
        assert_matches_reference("sample", **draws(logits, temperature=0.0))
    for width in (8, 256):  # One at a time, and in vectors.
        for temperature in (0.125, 2.0, 4096.0):  # Their reciprocals are exact, so only the result is rounded.
            logits, slots = values.view(-1, width).clone(), torch.zeros(2**16 // width, dtype=torch.int64)
            wide = logits.float().nan_to_num(nan=-math.inf, neginf=-math.inf)
            best = wide.amax(1, keepdim=True)
            fits = ((best / temperature).abs() <= torch.finfo(dtype).max) | (best == -math.inf)
            wanted = ((wide - best.masked_fill(fits, 0)) / temperature).to(dtype)
            OPS_ON_CPU.apply_temperature(logits, slots, torch.tensor([temperature]))
            assert torch.equal(logits, wanted)


@EACH_DTYPE
@pytest.mark.parametrize("k", [1, 157, 700, VOCAB])
def test_the_best_tokens_among_ties_and_banned_ones(dtype, k):
    logits = normal(3, VOCAB).round().to(dtype)
    logits[1, 100:], logits[2, ::2] = -math.inf, math.nan
    assert_matches_reference("topk_logprobs", logits=logits, tokens=torch.tensor([5, 200, 2]), k=k)


@pytest.mark.parametrize(("unlikely", "draft_width"), [(-1e9, 300), (torch.finfo(torch.float32).min, 2)])
def test_an_empty_residual_never_gives_a_token_of_probability_0(unlikely, draft_width):
    logits, draft_logits = torch.full((2, 300), unlikely), torch.full((1, 1, draft_width), -math.inf)
    logits[:, 0] = draft_logits[..., 0] = 0
    zeros, drafts, row_starts = torch.zeros(2, dtype=torch.int64), torch.tensor([[1]]), torch.tensor([0, 2])
    tokens, _ = OPS_ON_CPU.rejection_sample(
        logits, zeros, torch.ones(1), zeros[:1], zeros, drafts, row_starts, draft_logits
    )
    assert tokens.tolist() == [[0, -1]]


@pytest.mark.parametrize("best", [{200: 5.0, 250: 3.0}, {7: 1.5e-38}], ids=str)
def test_searches_end_and_rank_rightly_when_subnormals_are_flushed(best):
    logits, tokens = torch.zeros(1, 300), torch.tensor([0])
    logits[0, list(best)] = torch.tensor(list(best.values()))
    wanted = OPS["topk_logprobs"].reference(logits, tokens, 3)[0]
    OPS_ON_CPU.topk_logprobs(logits, tokens, 3)  # It compiles with the usual arithmetic.
    torch.set_flush_denormal(True)
    try:
        assert torch.equal(OPS_ON_CPU.topk_logprobs(logits, tokens, 3)[0], wanted)
    finally:
        torch.set_flush_denormal(False)
