"""Each route of the CUDA draw and of its k best tokens, at launch shapes that the interpreter does not otherwise use.

test_in_interpreter.py runs this module, in a process with TRITON_INTERPRET=1.
"""

import dataclasses

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

import portable_sampling as ps
from portable_sampling.ops import stream
from portable_sampling_backends.cuda import Cuda, candidates, fused, gumbel_argmax, logprobs, nucleus, tile_selection
from portable_sampling_backends.kernels.common import noise, scalars
from portable_sampling_backends.kernels.common.launch import Runtime

pytestmark = pytest.mark.interpreter

REFERENCE = ps.select("cpu", backend="reference")
SHAPES = {
    "shipped": {name: getattr(Runtime, name) for name in ("block_tiles", "row_tiles", "summary_chunk")},
    "many-chunks": {"block_tiles": 32, "row_tiles": 16, "summary_chunk": 128},
}
VOCAB = 20_000
INF = float("inf")


def kernels(shape):
    return dataclasses.replace(Cuda()._untuned_runtime(torch.device("cpu")), **SHAPES[shape]).implementations()


def normal(rows, deviation, vocab=VOCAB):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0)) * deviation


def call(logits, top_k=0, top_p=1.0, min_p=0.0, temperature=1.0):
    state = ps.SlotState(
        temperature=torch.tensor([temperature]),
        seeds=torch.tensor([-12345678901]),
        top_k=torch.tensor([top_k]),
        top_p=torch.tensor([top_p]),
        min_p=torch.tensor([min_p]),
    )
    return logits, torch.zeros(len(logits), dtype=torch.int64), torch.arange(len(logits)), state


def watch(monkeypatch, module, name):
    """The arguments of each call from now on."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def number(scalar):
    return scalar.handle.data.item()


RAMP = torch.linspace(-9, 9, VOCAB)[None]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("logits", "cuts", "route"),
    [
        pytest.param(normal(2, 3).bfloat16(), {"top_k": 20, "top_p": 0.9}, "shortlist", id="few"),
        pytest.param(normal(2, 0.01), {"top_k": 100}, "shortlist", id="flat"),
        pytest.param(RAMP, {"top_k": 5, "top_p": 0.9}, "shortlist", id="rising-so-the-buffer-fills"),
        pytest.param(normal(1, 3).masked_fill(RAMP < 8.99, -INF), {"top_k": 50}, "shortlist", id="fewer-than-k"),
        pytest.param(normal(1, 1).clamp(min=0) * 1e37 - 1e9, {"top_k": 7, "temperature": 1e30}, "shortlist", id="huge"),
        pytest.param(normal(1, 1e-4) + 100, {"min_p": 0.1, "top_k": 9, "temperature": 1e-4}, "shortlist", id="cold"),
        pytest.param(normal(1, 1), {"top_k": 200, "top_p": 0.8}, "buffer", id="k-above-the-tiles"),
        pytest.param(normal(1, 1).clamp(max=2.4), {"top_k": 3}, "buffer", id="some-ties"),
        pytest.param(normal(1, 1), {"top_k": 1900, "top_p": 0.8}, "in place", id="k-above-the-buffer"),
        pytest.param(normal(1, 0.6).round().clamp(max=1), {"top_k": 3}, "in place", id="many-ties"),
    ],
)
def test_cuts_are_exact(monkeypatch, shape, logits, cuts, route):
    ops, (logits, slots, positions, state) = kernels(shape), call(logits, **cuts)
    settings = state.temperature, state.top_k, state.top_p, state.min_p
    assert ops["sampling_mask"](logits, slots, *settings).equal(REFERENCE.sampling_mask(logits, slots, *settings))
    searches, shortlists = watch(monkeypatch, candidates, "search"), watch(monkeypatch, fused, "draw_from_shortlist")
    arguments = logits, slots, positions, state
    assert ops["sample"](*arguments).tokens.equal(REFERENCE.sample(*arguments).tokens)
    taken = ["shortlist"] * len(shortlists) + ["buffer" if number(args[2]) >= 0 else "in place" for args in searches]
    assert taken == [route] * len(logits)


def test_a_shortlist_weighs_each_tile_by_all_its_candidates():
    logits = torch.full((24, 1024), -9.0)
    logits[:, 130:160], logits[:, 600:610], logits[:, 900] = 0.0, 1.0, 3.0
    arguments = call(logits, top_k=41)
    tokens = kernels("shipped")["sample"](*arguments).tokens
    assert tokens.equal(REFERENCE.sample(*arguments).tokens)
    assert set((tokens // 128).tolist()) == {1, 4, 7}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("deviation", "top_p", "min_p"), [(2.0, 0.5, 0.0), (0.01, 0.6, 0.0), (1.0, 0.4, 0.05)])
def test_top_p_needs_no_cutoff_and_few_passes(monkeypatch, shape, deviation, top_p, min_p):
    cutoffs, passes = watch(monkeypatch, fused, "exact_cutoff"), watch(monkeypatch, nucleus, "measure")
    ops, passes_per_row = kernels(shape), []
    logits, slots, _, state = call(normal(1, deviation, 6000), top_p=top_p, min_p=min_p)
    for position in range(6):
        arguments = logits, slots, torch.tensor([position]), state
        assert ops["sample"](*arguments).tokens.equal(REFERENCE.sample(*arguments).tokens)
        passes_per_row.append(len(passes) - sum(passes_per_row))
    assert not cutoffs
    assert 1 <= max(passes_per_row) <= 6  # Five-way splits tell 6,000 values apart in six rounds.


def test_a_few_tiles_show_that_a_draw_is_inside_a_wide_nucleus(monkeypatch):
    passes, blocks = watch(monkeypatch, nucleus, "measure"), watch(monkeypatch, nucleus, "open_listed")
    arguments = call(normal(4, 2), top_p=0.98)
    assert kernels("many-chunks")["sample"](*arguments).tokens.equal(REFERENCE.sample(*arguments).tokens)
    assert not passes
    assert 0 < len(blocks) < 20  # One whole pass over one row has 20.


@pytest.mark.parametrize("shape", SHAPES)
def test_tiles_that_the_cut_empties_are_weighed_together(monkeypatch, shape):
    argmaxes, selections = watch(monkeypatch, fused, "argmax_tile"), watch(monkeypatch, tile_selection, "list_tiles")
    arguments = call(normal(4, 0.01), min_p=0.98)
    assert kernels(shape)["sample"](*arguments).tokens.equal(REFERENCE.sample(*arguments).tokens)
    assert len(argmaxes) == len(selections) == 4


def awkward_rows(vocab):
    bell, ramp = normal(1, 2, vocab)[0], torch.linspace(-9, 9, vocab)
    zeros = torch.zeros(vocab).masked_fill(bell < 0, -0.0).masked_fill(bell < -1, -1e-42)
    late_ties = bell.round().clamp(max=1).masked_fill(ramp > 8.99, 2)
    few = torch.full((vocab,), -INF).masked_fill(bell > 6.5, torch.finfo().min).masked_fill(bell < -6.5, torch.nan)
    return torch.stack([bell, ramp, zeros, late_ties, few, torch.full((vocab,), -INF)])


@pytest.mark.parametrize(
    ("shape", "k"), [("shipped", 20), ("shipped", 96), ("many-chunks", 5), ("shipped", 97), ("shipped", 2049)]
)
def test_the_best_tokens_come_in_order_whatever_ties(shape, k):
    logits, tokens = awkward_rows(VOCAB), torch.tensor([3, 19_000, 5, 7, 11, 13])
    got, expected = kernels(shape)["topk_logprobs"](logits, tokens, k), REFERENCE.topk_logprobs(logits, tokens, k)
    torch.testing.assert_close(got, expected)


def test_ties_do_not_open_more_tiles(monkeypatch):
    blocks = watch(monkeypatch, logprobs, "open_listed")
    kernels("shipped")["topk_logprobs"](torch.zeros(1, VOCAB).half(), torch.tensor([0]), 20)
    assert len(blocks) == 1


def test_scores_from_the_draws_own_pass_are_of_the_raw_logits():
    logits, slots, positions, state = call(awkward_rows(2000)[:5], temperature=2.0)
    bias = {
        "bias_ids": torch.tensor([[1999]]).int(),
        "bias_values": torch.tensor([[3.0]]),
        "num_bias": torch.ones(1).int(),
    }
    arguments, named = (logits, slots, positions, dataclasses.replace(state, **bias)), torch.tensor([[1999, -1]] * 5)
    tokens = REFERENCE.sample(*arguments).tokens
    scores = (
        *REFERENCE.topk_logprobs(logits, tokens, 5),
        REFERENCE.token_logprobs(logits, named),
        REFERENCE.entropy(logits),
    )
    got = kernels("shipped")["sample_and_score"](*arguments, token_ids=named, k=5, entropy=True)
    torch.testing.assert_close(got[:6], (tokens, *scores))


def test_every_token_can_have_a_bias():
    logits, slots, positions, state = call(torch.zeros(3, 1001), temperature=0.5)
    ids = torch.randperm(1001, generator=torch.Generator().manual_seed(0)).int()[None]
    biased = dataclasses.replace(
        state, bias_ids=ids, bias_values=normal(1, 3, 1001), num_bias=torch.tensor([1001]).int()
    )
    arguments = logits, slots, positions, biased
    assert kernels("shipped")["sample"](*arguments).tokens.equal(REFERENCE.sample(*arguments).tokens)


@triton.jit
def _over_noise(values):
    at = tl.arange(0, 4096)
    tl.store(values + at, gumbel_argmax.over_noise(tl.full((4096,), 1.0, tl.float32), tl.load(values + at)))


def test_the_noise_is_accurate_from_the_least_uniform_to_the_greatest():
    small = torch.logspace(-32, 0, 2048, base=2)
    u = torch.cat([small, 1 - small]).clamp(2**-32, 1 - 2**-24)
    expected = -1 / torch.log1p(-u.double())
    _over_noise[(1,)](u)
    torch.testing.assert_close(u.double(), expected, rtol=2**-21, atol=0)


@triton.jit
def _uniforms(out, low, high, position, UNSIGNED: tl.constexpr, JOIN: tl.constexpr):
    tl.store(out + tl.arange(0, 128), noise.uniform(low, high, position, 6, 1 << 19, 128, UNSIGNED, JOIN))


@pytest.mark.parametrize("unsigned", [True, False])
@pytest.mark.parametrize("join", [True, False])
def test_every_route_gives_the_stream(unsigned, join):
    out = torch.empty(128)
    _uniforms[(1,)](out, -5, -7, -1, unsigned, join)
    expected = stream.uniform((-7 << 32) | (-5 & 0xFFFFFFFF), 2**32 - 1, 6, torch.arange(128) + (1 << 19))
    torch.testing.assert_close(out, expected.float(), rtol=2**-23, atol=0)


@triton.jit
def _just_below(values):
    tl.store(values + tl.arange(0, 8), scalars.just_below(tl.load(values + tl.arange(0, 8))))


def test_just_below_steps_over_denormals():
    tiny, largest, inf = torch.finfo().tiny, torch.finfo().max, float("inf")
    values = torch.tensor([1.0, -1.0, 0.0, -0.0, tiny, -largest, -inf, 2.0])
    _just_below[(1,)](values)
    assert values.tolist() == [1 - 2**-24, -1 - 2**-23, -tiny, -tiny, 0.0, -inf, -inf, 2 - 2**-23]
