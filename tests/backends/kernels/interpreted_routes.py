"""Each route of the CUDA draw, at launch shapes that the interpreter does not otherwise use.

test_routes.py runs this module, in a process with TRITON_INTERPRET=1.
"""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

import portable_sampling as ps
from portable_sampling.ops import stream
from portable_sampling_backends.cuda import candidates, fused, nucleus, plans
from portable_sampling_backends.cuda import tile_selection as contest
from portable_sampling_backends.kernels.common import noise, scalars
from portable_sampling_backends.kernels.common.launch import Plan

REFERENCE = ps.select("cpu", backend="reference")
SHAPES = {
    "shipped": {name: getattr(Plan, name) for name in ("block_tiles", "row_tiles", "summary_chunk")},
    "many-chunks": {"block_tiles": 32, "row_tiles": 16, "summary_chunk": 16},
}
VOCAB = 6000


def kernels(shape):
    return dataclasses.replace(plans.plan_for(torch.device("cpu")), **SHAPES[shape]).implementations()


def normal(rows, deviation):
    return torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0)) * deviation


def call(logits, top_k=0, top_p=1.0, min_p=0.0, temperature=1.0):
    state = ps.SlotState(
        temperature=torch.tensor([temperature]),
        seeds=torch.tensor([-12345678901]),
        top_k=torch.tensor([top_k]),
        top_p=torch.tensor([top_p]),
        min_p=torch.tensor([min_p]),
    )
    return logits, torch.zeros(len(logits), dtype=torch.int64), torch.arange(len(logits)), state


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(name) or function(*args))
    return calls


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("logits", "cuts", "overflows"),
    [
        pytest.param(normal(2, 3).bfloat16(), {"top_k": 20, "top_p": 0.9}, False, id="buffer"),
        pytest.param(normal(2, 3), {"min_p": 0.02, "top_p": 0.7}, False, id="min-p-then-top-p"),
        pytest.param(normal(2, 1), {"top_k": 500, "top_p": 0.8}, True, id="k-above-the-tiles"),
        pytest.param(normal(2, 0.6).round().clamp(max=1), {"top_k": 3}, True, id="ties"),
        pytest.param(normal(2, 1).clamp(min=0) * 1e37 - 1e9, {"top_k": 7, "temperature": 1e30}, False, id="huge"),
        pytest.param(normal(2, 1e-4) + 100, {"min_p": 0.1, "top_k": 9, "temperature": 1e-4}, False, id="cold"),
    ],
)
def test_cuts_are_exact(monkeypatch, shape, logits, cuts, overflows):
    searches = count_calls(monkeypatch, candidates, "search")
    ops, (logits, slots, positions, state) = kernels(shape), call(logits, **cuts)
    settings = state.temperature, state.top_k, state.top_p, state.min_p
    assert ops["sampling_mask"](logits, slots, *settings).equal(REFERENCE.sampling_mask(logits, slots, *settings))
    arguments = logits, slots, positions, state
    assert ops["sample"](*arguments).tokens.equal(REFERENCE.sample(*arguments).tokens)
    assert bool(searches) == overflows


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("deviation", "top_p", "min_p"), [(2.0, 0.5, 0.0), (0.01, 0.6, 0.0), (1.0, 0.4, 0.05)])
def test_top_p_needs_no_cutoff_and_few_passes(monkeypatch, shape, deviation, top_p, min_p):
    cutoffs, passes = count_calls(monkeypatch, fused, "exact_cutoff"), count_calls(monkeypatch, nucleus, "measure")
    ops, passes_per_row = kernels(shape), []
    logits, slots, _, state = call(normal(1, deviation), top_p=top_p, min_p=min_p)
    for position in range(6):
        arguments = logits, slots, torch.tensor([position]), state
        assert ops["sample"](*arguments).tokens.equal(REFERENCE.sample(*arguments).tokens)
        passes_per_row.append(len(passes) - sum(passes_per_row))
    assert not cutoffs
    assert 1 < max(passes_per_row) <= 6  # Five-way splits tell 6,000 values apart in six rounds.


@pytest.mark.parametrize("shape", SHAPES)
def test_tiles_that_the_cut_empties_are_weighed_together(monkeypatch, shape):
    leaders, contests = count_calls(monkeypatch, fused, "leader"), count_calls(monkeypatch, contest, "list_tiles")
    arguments = call(normal(6, 0.01), top_k=60)
    assert kernels(shape)["sample"](*arguments).tokens.equal(REFERENCE.sample(*arguments).tokens)
    assert len(leaders) == len(contests) == 6


@triton.jit
def _uniforms(out, low, high, position, UNSIGNED: tl.constexpr):
    tl.store(out + tl.arange(0, 128), noise.uniform(low, high, position, 6, 1 << 19, 128, UNSIGNED))


@pytest.mark.parametrize("unsigned", [True, False])
def test_both_multiplies_give_the_stream(unsigned):
    out = torch.empty(128)
    _uniforms[(1,)](out, -5, -7, -1, unsigned)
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
