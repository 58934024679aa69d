"""What engines rely on: tokens that ignore the batch, tracing, torch's global modes, and bounded scratch."""

import contextlib
import math

import pytest
import torch
from eager_inputs import COVERED, PATHS, arguments, assert_matches_reference, batch, outputs

import portable_sampling as ps
from portable_sampling.batched.noise import gumbels, gumbels_at, uniforms
from portable_sampling.ops import OPS, examples, stream

ops = ps.select("cpu", backend="eager")


def uniform_state(rows, **settings):
    tables = {name: torch.full((rows,), value) for name, value in ({"temperature": 1.0} | settings).items()}
    return ps.SlotState(seeds=torch.arange(rows), **tables)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("vocab", [3, 700, 2049, 40_001])
def test_a_row_is_bit_identical_alone_and_in_a_batch_on_other_threads(path, vocab):
    values = batch(vocab, vocab, rows=24)

    def results(rows):
        logits, slots, positions, tokens = (values[name][rows] for name in ("logits", "slots", "positions", "tokens"))
        with PATHS[path]():
            drawn = ops.sample(logits, slots, positions, values["state"]).tokens
            return drawn, ops.entropy(logits), *ops.topk_logprobs(logits, tokens, 2)

    with threads(3):
        together = results(slice(None))
    with threads(1):
        alone = [results(slice(row, row + 1)) for row in range(24)]
    for whole, parts in zip(together, zip(*alone, strict=True), strict=True):
        assert torch.equal(whole, torch.cat(parts))


@pytest.mark.parametrize("rows", [1, 2, 40])
def test_noise_follows_the_stream_by_either_route(rows):
    seeds, positions = torch.arange(rows) * 0x123456789ABCDEF - 2**63 + 5, 2**33 - 1 - torch.arange(rows) * 2**30
    first = torch.arange(rows)[:, None] * 128
    expected = [
        stream.uniform(int(s), int(p), 4, f + torch.arange(130))
        for s, p, f in zip(seeds, positions, first, strict=True)
    ]
    torch.testing.assert_close(
        uniforms(seeds, positions, 4, 130, first), torch.stack(expected).float(), rtol=2e-7, atol=0
    )
    assert torch.equal(
        gumbels_at(seeds, positions, 4, first + torch.arange(130)), gumbels(seeds, positions, 4, 130, first)
    )


ROWS = {
    "normal": lambda x: 2 * x,
    "flat": lambda x: x / 100,
    "all equal": torch.zeros_like,
    "two values": lambda x: (x > 0).float(),
    "peaked": lambda x: x.pow(3) / 4,
    "a cluster beside outliers": lambda x: torch.where(x.abs() > 3.5, x, x * 1e-4),
    "far from zero": lambda x: x + 1e6,
    "huge": lambda x: x * 1e37,
    "mostly banned": lambda x: x.masked_fill(x < 2.5, -math.inf),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", ROWS)
def test_cutoffs_on_every_kind_of_long_row(path, kind):
    logits = ROWS[kind](torch.randn(1, 50_257, generator=torch.Generator().manual_seed(3))).expand(7, -1).contiguous()
    tables = {
        "temperature": torch.tensor([1.0, 0.5, 2.0, 1.0, 1.0, 0.7, 1.0]),
        "top_k": torch.tensor([0, 0, 0, 40, 5000, 0, 0]),
        "top_p": torch.tensor([0.9, 0.5, 0.2, 0.8, 0.7, 0.6, 1.0]),
        "min_p": torch.tensor([0.0, 0.0, 0.0, 0.0, 0.0, 0.01, 0.1]),
    }
    rows = {"logits": logits, "slots": torch.arange(7), "positions": torch.arange(7)}
    values = rows | tables | {"state": ps.SlotState(seeds=torch.arange(7), **tables)}
    assert_matches_reference(ops.sampling_mask, "sampling_mask", values, PATHS[path])
    assert_matches_reference(ops.sample, "sample", values, PATHS[path])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ROWS)
def test_top_k_draws_are_the_same_together_and_alone(kind, dtype):
    """Together they come from shortlists, and alone from summaries."""
    slots = torch.arange(24)
    logits = ROWS[kind](torch.randn(24, 9001, generator=torch.Generator().manual_seed(5))).to(dtype)
    logits[0, 77], logits[1, 8999], logits[2], logits[3, 2:] = math.nan, math.inf, -math.inf, -math.inf
    state = ps.SlotState(
        seeds=slots,
        temperature=torch.tensor([0.7, 3.0]).repeat(12),
        top_k=torch.tensor([2, 7, 50]).repeat(8),
        top_p=torch.tensor([1.0, 0.9, 0.0, 0.6]).repeat_interleave(6),
        min_p=torch.tensor([0.0, 0.0, 0.0, 0.3]).repeat(6),
    )
    alone = [ops.sample(logits[row], row, row, state).tokens for row in slots.split(1)]
    assert torch.equal(ops.sample(logits, slots, slots, state).tokens, torch.cat(alone))


@pytest.mark.parametrize("path", PATHS)
def test_zeros_of_either_sign_rank_by_id(path):
    logits = torch.full((1, 3000), -1.0)
    logits[0, 5], logits[0, 6], logits[0, 200], logits[0, 2999] = -0.0, 0.0, -0.0, 0.0
    with PATHS[path]():
        ids = ops.topk_logprobs(logits, torch.arange(1), 5)[0]
    assert ids.tolist() == [[0, 5, 6, 200, 2999, 0]]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("vocab", [300, 4224])
def test_draws_beside_infinite_logits(path, vocab):
    for seed in range(4):
        values = batch(seed, vocab)
        values["logits"][::2, 7::131] = math.inf
        for name in ("sample", "gumbel_sample", "topk_logprobs", "entropy", "apply_penalties", "apply_min_p"):
            assert_matches_reference(getattr(ops, name), name, values, PATHS[path])


@pytest.mark.parametrize("flush", [False, True])
def test_a_cutoff_of_zero_survives_flushed_denormals(flush):
    logits, slots = torch.full((1, 5000), -1.0), torch.arange(1)
    logits[0, 4000] = 0
    state = uniform_state(1, min_p=1.0)
    torch.set_flush_denormal(flush)
    try:
        assert ops.sample(logits, slots, slots, state).tokens.tolist() == [4000]
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("vocab", [200, 3000])
@pytest.mark.parametrize("default_dtype", [torch.bfloat16, torch.float64])
def test_inference_mode_and_changed_defaults(path, vocab, default_dtype):
    @contextlib.contextmanager
    def engine():
        torch.set_default_dtype(default_dtype)
        try:
            with torch.inference_mode(), torch.device("meta"), PATHS[path]():
                yield
        finally:
            torch.set_default_dtype(torch.float32)

    for name in COVERED:
        assert_matches_reference(getattr(ops, name), name, batch(4, vocab), engine)


@pytest.mark.parametrize("name", OPS)
def test_runs_where_there_are_no_values_to_read(name):
    meta = torch.device("meta")
    given, wanted = (
        examples.arguments(OPS[name], examples.batch(3000), examples.Variant(), device)
        for device in (meta, torch.device("cpu"))
    )
    actual = outputs(getattr(ps.select(meta, backend="eager"), name)(**given), {})
    expected = outputs(OPS[name].reference(**wanted), {})
    assert {key: (x.shape, x.dtype, x.device) for key, x in actual.items()} == {
        key: (x.shape, x.dtype, meta) for key, x in expected.items()
    }


@pytest.mark.parametrize("name", OPS)
def test_traces_as_one_graph(name):
    torch.compiler.reset()
    compiled = torch.compile(lambda **given: getattr(ops, name)(**given), fullgraph=True, backend="eager")
    values = batch(2, 3000)
    if name not in COVERED:
        values = examples.arguments(OPS[name], examples.batch(300), examples.Variant(), torch.device("cpu"))
    if name == "apply_soft_cap":  # No float32 tanh has the reference's bits. The suite judges the untraced op's error.
        traced, untraced = arguments(name, values), arguments(name, values)
        compiled(**traced)
        ops.apply_soft_cap(**untraced)
        assert torch.equal(traced["logits"], untraced["logits"]) and not torch.equal(traced["logits"], values["logits"])
    else:
        assert_matches_reference(compiled, name, values)


@pytest.mark.slow
def test_one_traced_graph_serves_any_batch_size():
    torch.compiler.reset()
    graphs, state = [], uniform_state(9, top_p=0.8, top_k=30)

    def step(logits, slots):
        return ops.sample(logits, slots, slots, state).tokens

    compiled = torch.compile(step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for rows in (3, 5, 8):
        logits, slots = torch.randn(rows, 3000, generator=torch.Generator().manual_seed(rows)), torch.arange(rows)
        torch._dynamo.mark_dynamic(logits, 0)
        torch._dynamo.mark_dynamic(slots, 0)
        assert torch.equal(compiled(logits, slots), step(logits, slots))
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sample", "post_update", "rejection_sample"])
def test_survives_functionalization(name):
    torch.compiler.reset()
    compiled = torch.compile(lambda **given: getattr(ops, name)(**given), fullgraph=True, backend="aot_eager")
    assert_matches_reference(compiled, name, batch(2, 300))


def peak_bytes(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())


@pytest.mark.parametrize("name", ["sample", "apply_top_k_top_p", "topk_logprobs", "entropy", "rejection_sample"])
def test_scratch_stays_under_a_quarter_of_the_logits(name):
    values = batch(1, 151_936, rows=8, dtype=torch.bfloat16, num_slots=3)
    values |= {key: torch.cat([values[key]] * 12) for key in ("logits", "slots", "positions", "tokens", "forced")}
    values["temperature"].fill_(1), values["top_p"].fill_(0.9), values["top_k"].zero_(), values["min_p"].zero_()
    given = arguments(name, values)
    assert 0 < peak_bytes(lambda: getattr(ops, name)(**given)) < values["logits"].numel() * 2 / 4


def test_a_sampling_mask_of_32_half_precision_rows_stays_under_a_quarter_too():
    logits = torch.randn(32, 151_936, generator=torch.Generator().manual_seed(0)).bfloat16()
    slots, temperature, top_k = torch.arange(32), torch.ones(32), torch.full((32,), 50)
    assert 0 < peak_bytes(lambda: ops.sampling_mask(logits, slots, temperature, top_k)) < logits.numel() * 2 / 4
