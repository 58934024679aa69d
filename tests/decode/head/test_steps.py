"""A step from hidden states gives what a step from the whole product's logits gives."""

import dataclasses
import sys

import pytest
import torch
from head_steps import P, Twins, every_setting
from torch.fx.experimental.proxy_tensor import make_fx

import portable_sampling as ps
from portable_sampling.ops import huge_pages
from portable_sampling.stages.screening import KEPT
from portable_sampling_conformance.inputs.exact import Random

V, D = 6001, 43
LIKELY = list(range(100, 3000, 300))
SETTINGS = every_setting(V, LIKELY)


@pytest.fixture(scope="module")
def ops():
    return ps.select("cpu", backend="cpu")


@pytest.fixture(scope="module")
def layer(ops):
    weight, bias = Random("weight").bell(V, D).bfloat16(), torch.zeros(V).bfloat16()
    bias[LIKELY] = 8
    return ps.OutputLayer(ops, weight, bias, scale=1.1)


def states(count, label=0):
    return Random(f"hidden {label}").bell(count, D) * 0.4


@pytest.fixture
def true_logits(monkeypatch, layer):
    """How many true logits each row of the last step from hidden states had."""
    output, found = ps.decode.step_record.Step.output, []

    def watching(step, slots):
        if step.hidden is not None:
            found[:] = ((step.inputs.logits - layer(step.hidden)).abs() < 1e-4).sum(1).tolist()
        return output(step, slots)

    monkeypatch.setattr(ps.decode.step_record.Step, "output", watching)
    return found


@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_every_setting_in_one_batch(layer, backend):
    ops = ps.select("cpu", backend=backend)
    twins = Twins(ops, ps.OutputLayer(ops, layer.weight, layer.bias, layer.scale), SETTINGS, LIKELY * 2)
    for turn in range(30 if backend == "cpu" else 2):
        twins.step(states(len(SETTINGS), turn))


@pytest.mark.parametrize("options", [{}, {"max_logprobs": 2, "logprobs_mode": "tempered"}])
def test_a_soft_cap_is_screened_too(ops, layer, true_logits, options):
    twins = Twins(ops, layer, SETTINGS, LIKELY * 2, soft_cap=9.0, **options)
    for turn in range(10):
        twins.step(states(len(SETTINGS), turn))
    assert options or true_logits[twins.names.index("top-k and top-p")] < V / 10


def test_only_the_rows_that_need_every_logit_compute_them(ops, layer, true_logits):
    settings = SETTINGS | {"log-probabilities": P(temperature=0, logprobs=2)}
    got, wanted = (twins := Twins(ops, layer, settings, LIKELY, max_logprobs=2)).step(states(len(settings)))
    counts = dict(zip(twins.names, true_logits, strict=True))
    whole = {name for name, count in counts.items() if count == V}
    may_give_up = {"wide top-p", "penalties", "XTC after top-p"}  # Their top-p can need many tokens.
    assert whole - may_give_up == {"large top-k", "top-n-sigma", "typical-p", "log-probabilities"}
    assert counts["greedy"] < 30 and counts["allowed"] == 40 and counts["top-k and top-p"] < 150
    torch.testing.assert_close(got.logprobs[-1], wanted.logprobs[-1])
    assert got.logprobs[:-1].isnan().all() and not got.ranks[:-1].any() and (got.logprob_ids[:-1, 1:] == -1).all()


def test_top_p_weighs_the_row_again_after_it_has_settled_more_tokens(ops):
    """With only the first mass, which comes from upper bounds, four in five of these rows would give up."""
    generator, slots = torch.Generator().manual_seed(0), torch.zeros(1, dtype=torch.int64)
    layer = ps.OutputLayer(ops, torch.randn(V, 128, generator=generator))
    state = ps.SlotState(temperature=torch.ones(1), seeds=slots, top_p=torch.tensor([0.5]))
    hidden, logits = torch.randn(100, 128, generator=generator) * 0.35, torch.empty(100, V)
    arguments = layer.arguments(with_copy=True) | {"needs": torch.tensor([KEPT], dtype=torch.int32)}
    for row, own in zip(logits.split(1), hidden.split(1), strict=True):
        ops.screen_logits(row, slots, slots, state, own, **arguments)
    assert ((logits - layer(hidden)).abs() < 1e-4).all(1).sum() < 40


@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
@pytest.mark.parametrize("entropy", [False, True])
def test_side_outputs(ops, layer, true_logits, mode, entropy):
    settings = {name: dataclasses.replace(each, logprobs=1, logprob_token_ids=[100]) for name, each in SETTINGS.items()}
    options = {"max_logprobs": 1, "max_logprob_token_ids": 1, "sampling_mask": True}
    twins = Twins(ops, layer, settings, LIKELY, logprobs_mode=mode, entropy=entropy, **options)
    got, wanted = twins.step(states(len(settings)))
    for name in ("logprob_ids", "logprobs", "ranks", "named_logprobs", "entropy", "sampling_mask"):
        torch.testing.assert_close(getattr(got, name), getattr(wanted, name), atol=1e-4, rtol=1e-4)
    assert (true_logits[twins.names.index("top-k")] < V) == (mode == "processed")


@pytest.mark.parametrize("kind", ["chain", "tree", "draft logits"])
def test_drafts_masks_and_padding(ops, layer, kind):
    twins, count = Twins(ops, layer, SETTINGS, LIKELY, max_drafts=2), len(SETTINGS)
    accepted = 0
    for turn in range(4):
        hidden, random = states(3 * count + 1, turn), Random(f"drafts {turn}")
        given = {
            "drafts": layer(hidden[:-1]).argmax(1).view(count, 3)[:, :2],
            "row_starts": torch.arange(count + 1) * 3,
        }
        given |= {"mask": random.words(2, V // 32 + 1).int(), "mask_rows": torch.tensor([0, 21])}
        if kind == "tree":
            given["parents"] = torch.tensor([[-1, -1]]).repeat(count, 1)
        elif kind == "draft logits":
            given["draft_logits"] = layer(hidden[:-1]).view(count, 3, V)[:, :2] + random.bell(count, 2, V)
        got, _ = twins.step(hidden, torch.cat([twins.slots.repeat_interleave(3), torch.tensor([-1])]), **given)
        accepted += int((got.tokens[:, 1] >= 0).sum())
    assert accepted > count


def test_a_forced_token_and_a_users_stage(ops, layer):
    class Flip(ps.Stage):
        name, params = "flip", {"flip": False}

        def apply(self, logits, rows):
            logits.mul_(torch.where(rows.values["flip"][:, None], -1, 1))

    settings = {"flipped": P(temperature=0, extra={"flip": True}), "thinking": P(top_k=3, thinking_budget=1)}
    twins = Twins(ops, layer, settings, [5], stages=[Flip()], think_start=[5], think_end=[6])
    tokens = torch.cat([twins.step(states(2, turn))[0].tokens for turn in range(3)], dim=1)
    assert tokens[0, 0] == layer(states(2))[0].argmin() and tokens[1, 1] == 6


def test_logits_do_not_depend_on_the_batch_the_route_or_the_threads(ops, layer):
    def logits(rows, threads, **options):
        slots, result = torch.zeros(len(rows), dtype=torch.int64), torch.empty(len(rows), V)
        state = ps.SlotState(temperature=torch.ones(1), seeds=slots[:1], top_k=torch.tensor([20]))
        torch.set_num_threads(threads)
        ops.screen_logits(result, slots, slots, state, rows, **layer.arguments(**options))
        return result.topk(20).values

    hidden, threads = states(157), torch.get_num_threads()
    hidden[:20], hidden[20::3] = hidden[:20].bfloat16(), hidden[20::3].bfloat16()  # These may take other instructions.
    try:
        alone = torch.cat([logits(row, 1, with_copy=True) for row in hidden.split(1)])
        assert all(torch.equal(logits(hidden, 3, with_copy=each), alone) for each in (True, False))
    finally:
        torch.set_num_threads(threads)


def test_a_captured_step_serves_later_requests_and_survives_a_refresh(ops):
    layer = ps.OutputLayer(ops, weight := Random("captured").bell(V, D))
    sampler, slots = ps.Sampler(ops, V, 2, 16), torch.arange(2)
    sampler.warm_up(torch.float32, head=layer)
    replay = make_fx(lambda hidden: sampler.step(hidden, slots, head=layer).tokens)(states(2))
    sampler.add([1], P(temperature=0))
    sampler.add([1], P(top_k=1, logit_bias={9: 100}))
    for _ in range(2):
        assert replay(states(2)).flatten().tolist() == [layer(states(2))[0].argmax(), 9]
        weight.neg_()
        layer.refresh()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has transparent huge pages")
def test_a_large_batch_reuses_the_memory_of_its_logits_once_it_is_free(ops, layer, monkeypatch):
    rows, mapped, sizes = 2**23 // V + 1, huge_pages._mapped, []
    monkeypatch.setattr(huge_pages, "_kept", huge_pages._KeptMemory())
    monkeypatch.setattr(huge_pages, "_mapped", lambda size: sizes.append(size) or mapped(size))
    sampler, hidden = ps.Sampler(ops, V, rows, 8), states(rows)
    slots = [sampler.add([1], P(temperature=0)) for _ in range(rows)]
    outputs = [sampler.step(hidden, slots, head=layer) for _ in range(3)]
    assert len(sizes) == 1 and all(torch.equal(each.tokens[:, 0], layer(hidden).argmax(1)) for each in outputs)
    held = huge_pages.large_scratch(hidden, (rows, V))[5].fill_(7)
    sampler.step(hidden, slots, head=layer)
    assert len(sizes) == 2 and (held == 7).all()


@pytest.mark.slow
def test_a_compiled_step(ops, layer):
    twins = Twins(ops, layer, {name: SETTINGS[name] for name in ("top-p", "penalties")}, LIKELY)
    step = torch.compile(lambda x: twins.samplers[0].step(x, twins.slots, head=layer).tokens, fullgraph=True)
    for turn in range(3):
        assert torch.equal(step(states(2, turn)), twins.samplers[1].step(layer(states(2, turn)), twins.slots).tokens)


@pytest.mark.slow
def test_a_compiled_step_follows_weights_that_move_to_new_memory(ops):
    layer = ps.OutputLayer(ops, weight := torch.nn.Parameter(Random("moved").bell(V, D)))
    sampler = ps.Sampler(ops, V, 1, 16)
    slots = torch.tensor([sampler.add([1], P(temperature=0))])
    step = torch.compile(lambda x: sampler.step(x, slots, head=layer).tokens, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert step(states(1)).item() == (states(1) @ weight.T).argmax()
        weight.data = -weight.data


def test_an_accelerator_takes_its_librarys_product_for_a_large_batch():
    ops = ps.select("meta")
    layer, sampler = ps.OutputLayer(ops, torch.empty(V, D, device="meta")), ps.Sampler(ops, V, 9, 8)
    sampler.step(torch.empty(9, D, device="meta"), torch.arange(9, device="meta"), head=layer)
    assert "compute every logit (torch)" in sampler.explain()
