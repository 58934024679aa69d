"""Users' own stages give a plain loop's tokens, however the requests are served."""

import json
import math
import warnings

import numpy as np
import pytest
import torch
from own_stages import TABLE, VOCAB, Mirostat, NoEcho, decode, decode_with_drafts, sampler_with
from sharded_threads import even_slices, on_shards
from transformers import NoRepeatNGramLogitsProcessor, TopPLogitsWarper

import portable_sampling as ps
from portable_sampling.ops.draw import draw
from portable_sampling.ops.rows import pack_bits
from portable_sampling_conformance.probes.graphs import capture
from portable_sampling_conformance.probes.syncs import watching_syncs

P = ps.SamplingParams
EAGER = ps.select("cpu", backend="eager")
PROMPT, STEPS = [1, 2], 20
REQUESTS = [
    P(seed=1, temperature=0.8, extra={"mirostat_tau": 2.5, "mirostat_eta": 0.5}),
    P(seed=2, top_k=9, extra={"mirostat_tau": 2, "no_echo": 3, "never": [7, 8]}),
    P(seed=3),
    P(temperature=0, extra={"mirostat_tau": 0.1, "no_echo": 4}),
]


def by_hand(params):
    extra, tokens = dict(params.extra or {}), list(PROMPT)
    tau, mu = extra.get("mirostat_tau", 0), 2 * extra.get("mirostat_tau", 0)
    for _ in range(STEPS):
        row = TABLE[tokens[-1]].double()
        row[[*tokens[::-1][: extra.get("no_echo", 0)], *extra.get("never", ())]] = -math.inf
        if params.temperature == 0:
            tokens.append(int(row.argmax()))
            continue
        row /= params.temperature
        if params.top_k:
            row[row < row.topk(params.top_k).values[-1]] = -math.inf
        if tau:
            row[(-row.softmax(0).log2() > mu) & (row < row.max())] = -math.inf
        tokens.append(draw(row - row.max(), params.seed, len(tokens), 0))
        mu -= extra.get("mirostat_eta", 0.1) * (-math.log2(row.softmax(0)[tokens[-1]]) - tau)
    return tokens[len(PROMPT) :]


WANTED = [by_hand(params) for params in REQUESTS]


def filled(ops=EAGER, **options):
    sampler = sampler_with(ops, Mirostat(), NoEcho(), **options)
    return sampler, [sampler.add(PROMPT, params) for params in REQUESTS]


@pytest.mark.parametrize("backend", ["reference", "eager", "cpu"])
def test_a_plain_loop_gives_the_same_tokens(backend):
    assert decode(*filled(ps.select("cpu", backend=backend)), STEPS) == WANTED
    assert WANTED[0] != by_hand(P(seed=1, temperature=0.8))


@pytest.mark.parametrize("options", [{}, {"max_logprobs": 2, "logprobs_mode": "processed", "sampling_mask": True}])
def test_drafts_change_no_token(options):
    made, steps = decode_with_drafts(*filled(max_drafts=3, **options), WANTED)
    assert made == WANTED and steps < STEPS * 0.75


@pytest.mark.parametrize("drafting", [False, True])
def test_ranks_run_them(drafting):
    def work(shard, cut):
        sampler, slots = filled(shard, max_drafts=3)
        whole_step = sampler.step
        sampler.step = lambda logits, *given, **named: whole_step(cut(logits), *given, **named)
        return decode_with_drafts(sampler, slots, WANTED)[0] if drafting else decode(sampler, slots, STEPS)

    assert on_shards(EAGER, VOCAB, even_slices(VOCAB, 3), work) == WANTED


def test_state_follows_preemption_and_export():
    sampler, slots = filled()
    first = decode(sampler, slots, 6)
    parked = [sampler.preempt(slot) for slot in slots]
    slots = [sampler.resume(request) for request in reversed(parked)][::-1]
    second = decode(sampler, slots, 6)
    other = sampler_with(EAGER, NoEcho(), Mirostat())
    exports = [json.loads(json.dumps(sampler.export_request(slot), allow_nan=False)) for slot in slots]
    third = decode(other, [other.import_request(data) for data in exports], STEPS - 12)
    assert [a + b + c for a, b, c in zip(first, second, third, strict=True)] == WANTED


def test_an_import_needs_the_stage_and_its_state():
    class Always(ps.Stage):
        state = {"count": [0, 0]}  # noqa: RUF012

        def apply(self, logits, rows):
            pass

    source = sampler_with(EAGER, Always())
    data = source.export_request(source.add(PROMPT))
    with pytest.raises(ValueError, match="the stage 'Always', which this Sampler would not run"):
        sampler_with(EAGER).import_request(data)
    for state, message in (({"count": [0] * 3}, "'count' as 3 of torch.int32"), ({"other": 0}, r"keeps \['other'\]")):
        Always.state = state
        with pytest.raises(ValueError, match=message):
            sampler_with(EAGER, Always()).import_request(data)


def test_steps_in_flight_are_delivered():
    sampler, slots = filled()
    requests = [sampler.request(slot) for slot in slots]
    with ps.OutputQueue(sampler, capacity=STEPS) as queue:
        for _ in range(STEPS):
            queue.put(sampler.step(TABLE[sampler.next_inputs(slots)[0]], slots), requests)
    assert [request.tokens for request in requests] == WANTED


@pytest.mark.parametrize("width", [0, 2])
def test_a_captured_step_waits_for_nothing_and_serves_requests_added_later(width):
    sampler, slots = sampler_with(EAGER, Mirostat(), NoEcho(), max_drafts=2), torch.arange(4)
    given = {"drafts": torch.full((4, width), -1), "row_starts": torch.arange(5)} if width else {}

    def step():
        return sampler.step(TABLE[sampler.next_inputs(slots, **given)[0]], slots, **given)

    step(), step()
    with watching_syncs(torch.device("cpu")) as syncs:
        step()
    out, replay, _ = capture(step, torch.device("cpu"))
    assert syncs == [] and [sampler.add(PROMPT, params) for params in REQUESTS] == slots.tolist()
    for position in range(8):
        replay()
        assert out.tokens[:, 0].tolist() == [tokens[position] for tokens in WANTED]


def test_a_step_compiles_into_one_graph():
    sampler, slots = filled()
    step = torch.compile(lambda *given: sampler.step(*given).tokens, backend="eager", fullgraph=True)
    for position in range(4):
        tokens = step(TABLE[sampler.next_inputs(slots)[0]], torch.tensor(slots))
        assert tokens[:, 0].tolist() == [tokens[position] for tokens in WANTED]


def test_a_cut_runs_after_the_grammar_and_raw_logprobs_before_both():
    sampler, logits = sampler_with(EAGER, Mirostat(), max_logprobs=0), TABLE[:1]
    slot, worst = sampler.add(PROMPT, P(logprobs=0, extra={"mirostat_tau": 0.01})), int(logits.argmin())
    out = sampler.step(logits, [slot], mask=pack_bits(torch.arange(VOCAB)[None] == worst))
    assert out.tokens.item() == worst
    assert out.logprobs.item() == pytest.approx(logits.log_softmax(1).min().item(), abs=1e-5)


def test_a_stage_is_skipped_while_unused_and_harms_no_other_row():
    calls = []

    class Wrecker(ps.Stage):
        params = {"wreck": False}  # noqa: RUF012

        def apply(self, logits, rows):
            calls.append(rows.values["wreck"].tolist())
            logits.fill_(math.nan)

    sampler = sampler_with(EAGER, Wrecker())
    slot = sampler.add(PROMPT, REQUESTS[2])
    assert decode(sampler, [slot], 3) == [WANTED[2][:3]] and not calls
    wrecked = sampler.add(PROMPT, P(extra={"wreck": True}))
    out = sampler.step(TABLE[sampler.next_inputs([slot, wrecked])[0]], [slot, wrecked])
    assert out.tokens[:, 0].tolist() == [WANTED[2][3], -1] and out.finish[1] == ps.Finish.ERROR
    assert calls == [[True]], "the stage sees only the row that uses it"


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("apply", torch.zeros(3), "apply must return None, or logits of shape"),
        ("advance", None, "must return the new state as a dict"),
        ("advance", {"nu": torch.zeros(4)}, "gave 'nu', which is not in its state"),
        ("advance", {"mu": torch.zeros(2, 1)}, r"'mu' as a tensor of shape \[2\]"),
    ],
)
def test_a_faulty_stage_is_named_and_changes_nothing(monkeypatch, method, result, message):
    sampler, slots = filled()
    with monkeypatch.context() as patch, pytest.raises((TypeError, ValueError), match=message):
        patch.setattr(Mirostat, method, lambda *_: result)
        decode(sampler, slots, 1)
    assert decode(sampler, slots, STEPS) == WANTED


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"mirostat_tao": 1.0}, "extra has 'mirostat_tao'.*Did you mean 'mirostat_tau'"),
        ({"no_echo": 5}, "no_echo is at most 4"),
        ({"no_echo": 1.5}, r"extra\['no_echo'\] must be"),
        ({"mirostat_tau": [1.0]}, r"extra\['mirostat_tau'\] must be a number"),
        ({"mirostat_tau": math.nan}, "mirostat_tau"),
        ({"never": [1, 2, 3, 4]}, "has 4 entries, but its stage takes at most 3"),
        ({"never": "a"}, "a number or a list of numbers"),
        ({3: 1}, "extra must map names to values"),
    ],
)
def test_a_bad_value_is_refused_by_name(extra, message):
    sampler = sampler_with(EAGER, Mirostat(), NoEcho())
    with pytest.raises((TypeError, ValueError), match=message):
        sampler.add(PROMPT, P(extra=extra))
    assert sampler.num_free_slots == 4


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["temperature-last"], "Did you mean 'temperature_last'"),
        ([Mirostat], "instances of portable_sampling.Stage"),
        ([Mirostat(), Mirostat()], "two stages have the name 'Mirostat'"),
        ([NoEcho(), type("Other", (NoEcho,), {})()], "two stages have the parameter 'no_echo'"),
        ([type("Untyped", (NoEcho,), {"params": {"limit": None}})()], "Untyped's 'limit' is None"),
        ([ps.Stage()], "does not define apply"),
        ([type("Late", (NoEcho,), {"phase": "after"})()], "Late's phase must be 'edit' or 'cut'"),
    ],
)
def test_bad_stages_are_refused(stages, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sampler_with(EAGER, *stages)


def test_no_path_skips_a_stage_that_it_does_not_know():
    with pytest.raises(ValueError, match=r"state\.stages names 'NoEcho'"):
        EAGER.sample(TABLE[:1], torch.tensor([0]), torch.tensor([2]), sampler_with(EAGER, NoEcho()).state)


def test_logits_processors_see_each_rows_tokens_and_tempered_scores():
    def made(stages, params):
        sampler = sampler_with(EAGER, *stages, max_drafts=3)
        return sampler, [sampler.add(PROMPT, params), sampler.add(PROMPT, REQUESTS[2])]

    nucleus = ps.LogitsProcessorStage(TopPLogitsWarper(0.6), switch="nucleus", phase="cut")
    built_in = decode(*made([], P(seed=4, temperature=2, top_p=0.6)), STEPS)
    assert decode(*made([nucleus], P(seed=4, temperature=2, extra={"nucleus": True})), STEPS) == built_in

    unique = [ps.LogitsProcessorStage(NoRepeatNGramLogitsProcessor(1))]
    plain = decode(*made(unique, P(temperature=0)), STEPS)
    assert all(len({*PROMPT, *tokens}) == len(PROMPT) + STEPS for tokens in plain)
    assert decode_with_drafts(*made(unique, P(temperature=0)), plain)[0] == plain


@pytest.mark.parametrize("neutral", [[0.0, 0.0], np.zeros(2), torch.zeros(2)], ids=type)
def test_a_stage_is_off_at_its_neutral_list_of_any_type(neutral):
    stage = type("First", (ps.Stage,), {"params": {"x": neutral}, "apply": lambda _, logits, rows: logits * 0})()
    sampler = sampler_with(EAGER, stage)
    slots = [sampler.add(PROMPT, P(temperature=0, extra=extra)) for extra in (None, {"x": [1]})]
    assert sampler.step(torch.arange(VOCAB).float().repeat(2, 1), slots).tokens.tolist() == [[VOCAB - 1], [0]]


def test_floats_are_not_cut_down_to_a_state_of_ints():
    class Counter(ps.Stage):
        state = {"total": 0}  # noqa: RUF012

        def apply(self, logits, rows):
            pass

        def advance(self, tokens, logits, rows):
            return {"total": rows.state["total"] + 0.5}

    sampler = sampler_with(EAGER, Counter())
    with pytest.raises(TypeError, match="Counter's advance gave 'total' as floats"):
        decode(sampler, [sampler.add(PROMPT)], 1)


def test_a_draft_outside_the_vocabulary_never_reaches_a_stage():
    seen = []
    stage = type("Spy", (ps.Stage,), {"apply": lambda _, logits, rows: seen.append(rows.drafts.tolist())})()
    sampler = sampler_with(EAGER, stage, max_drafts=3)
    given = {"drafts": torch.tensor([[4, VOCAB, 5]]), "row_starts": torch.tensor([0, 4])}
    sampler.step(TABLE[:4], torch.tensor([sampler.add(PROMPT)] * 4), **given)
    assert seen == [[[-1, -1, -1], *[[4, -1, -1]] * 3]]


def test_a_stage_may_add_a_models_parameter_in_place():
    class Learned(ps.Stage):
        bias = torch.nn.Parameter(torch.arange(VOCAB) * 100.0)

        def apply(self, logits, rows):
            logits += self.bias

    sampler = sampler_with(EAGER, Learned(), max_logprobs=0, logprobs_mode="processed")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert decode(sampler, [sampler.add(PROMPT)], 1) == [[VOCAB - 1]]


@pytest.mark.parametrize("phase", ["edit", "cut"])
@pytest.mark.parametrize("change", [torch.tanh, lambda x: x.clamp_(min=0), lambda x: x.fill_(1), torch.nan_to_num])
def test_a_stage_cannot_undo_a_ban(change, phase):
    stage = type("Squash", (ps.Stage,), {"phase": phase, "apply": lambda _, logits, rows: change(logits)})()
    sampler = sampler_with(EAGER, stage)
    slots = [sampler.add(PROMPT, P(seed=seed, allowed_token_ids=[5, 6])) for seed in range(4)]
    mask = pack_bits(torch.arange(VOCAB).expand(4, -1) != 6)
    assert all(sampler.step(TABLE[:4], slots, mask=mask).tokens.eq(5).all() for _ in range(5))


class MeanProbability(ps.Stage):
    """Like adaptive-p, it needs the probability that a token had before the stage changed it."""

    state = {"total": 0.0}  # noqa: RUF012

    def apply(self, logits, rows):
        return logits * (1 + rows.state["total"][:, None]), {"before": logits.softmax(1)}

    def advance(self, tokens, logits, rows):
        return (
            {"total": rows.state["total"] + rows.saved["before"].gather(1, tokens[:, None])[:, 0]} if rows.saved else {}
        )


def test_apply_can_save_tensors_for_advance():
    def start():
        sampler = sampler_with(EAGER, MeanProbability(), max_drafts=3)
        return sampler, [sampler.add(PROMPT, P(seed=5))]

    tokens, total = list(PROMPT), 0.0
    for _ in range(STEPS):
        row = TABLE[tokens[-1]].double()
        tokens.append(draw((row - row.max()) * (1 + total), 5, len(tokens), 0))
        total += row.softmax(0)[tokens[-1]].item()
    wanted = [tokens[len(PROMPT) :]]
    assert decode(*start(), STEPS) == wanted and decode_with_drafts(*start(), wanted)[0] == wanted
    sampler, slots = start()
    sampler.append(slots[0], [3])
