"""A stage that no kernel fuses gets only the rows that use it, and every token is what it would be alone."""

import random

import pytest
import torch
from own_stages import TABLE, VOCAB, Mirostat, NoEcho
from preparing_backend import EAGER, Preparing

import portable_sampling as ps
from portable_sampling.ops.rows import pack_bits
from portable_sampling.stages.table import RULES
from portable_sampling_conformance.probes.graphs import capture

P = ps.SamplingParams
BATCH, DRAFTS, PROMPT = 12, 2, [5, 6, 5, 6, 5]
USERS = {
    "penalty_window": {"repetition_penalty": 9.0, "penalty_last_n": 3, "logit_bias": {6: 5.0}},
    "dry": {"dry_multiplier": 50.0, "logit_bias": {5: 9.0, 6: 9.0}, "dry_sequence_breakers": [1]},
    "no_repeat_ngram": {"no_repeat_ngram_size": 2, "logit_bias": {5: 9.0, 6: 9.0}},
    "top_n_sigma": {"top_n_sigma": 0.3, "temperature": 3.0},
    "typical_p": {"typical_p": 0.1, "min_p": 0.01},
    "xtc": {"xtc_probability": 1.0, "xtc_threshold": 0.02, "top_k": 5},
    "temperature_last": {"temperature_last": True, "temperature": 9.0, "top_p": 0.4},
    "Mirostat": {"extra": {"mirostat_tau": 2.0}},
    "NoEcho": {"extra": {"no_echo": 3}, "temperature": 0},
}
PLAIN = [{}, {"temperature": 0}, {"top_k": 7, "top_p": 0.9}, {"frequency_penalty": 1.0, "bad_words": [[5, 6]]}]


def sampler_on(ops, **options):
    options = {"stages": [Mirostat(), NoEcho()], "max_drafts": DRAFTS, "think_start": [1], "think_end": [2]} | options
    return ps.Sampler(ops, VOCAB, BATCH, 64, **options)


def random_step(rng, slots, kind):
    """Requests in any order and with any number of rows, with padding between them and masks on some rows."""
    order = [*rng.sample(slots, len(slots) - 1), -1]
    rng.shuffle(order)
    rows = [1 if kind == "plain" else rng.randint(1, DRAFTS + 2) for _ in order]
    row_slots = [slot for slot, count in zip(order, rows, strict=True) for _ in range(count)]
    given = {"logits": TABLE[[rng.randrange(VOCAB) for _ in row_slots]].bfloat16(), "slots": torch.tensor(row_slots)}
    if kind != "plain":
        given["drafts"] = torch.tensor([[rng.choice([5, 6, -1]) for _ in range(DRAFTS)] for _ in order])
        given["row_starts"] = torch.tensor([0, *rows]).cumsum(0)
    if kind == "tree":
        given["parents"] = torch.tensor([[-1, rng.choice([-1, 0])] for _ in order])
    if kind == "draft model":
        given["draft_logits"] = TABLE[: BATCH * DRAFTS].view(BATCH, DRAFTS, VOCAB)
    masked = [-1, *rng.sample(range(len(row_slots)), 5)] if rng.random() < 0.5 else None
    bits = [[rng.random() < 0.8 for _ in range(VOCAB)] for _ in masked or row_slots]
    return given | {"mask": pack_bits(torch.tensor(bits)), "mask_rows": masked and torch.tensor(masked)}


@pytest.mark.parametrize("options", [{}, {"max_logprobs": 1, "logprobs_mode": "processed"}], ids=["raw", "processed"])
@pytest.mark.parametrize("kind", ["plain", "chain", "tree", "draft model"])
@pytest.mark.parametrize("backend", ["cpu", "preparing"])
def test_a_few_rows_give_what_the_whole_batch_gives(backend, kind, options):
    """A captured step cannot count its requests, so it runs every stage on every row."""
    rng, ops = random.Random(kind), ps.select("cpu", backend=Preparing() if backend == "preparing" else backend)
    for names in (["dry"], ["Mirostat", "temperature_last"], rng.sample(sorted(USERS), 4), sorted(USERS)[-3:]):
        samplers = sampler_on(ops, **options), sampler_on(EAGER, **options)
        settings = [USERS[name] for name in names] + [rng.choice(PLAIN) for _ in range(BATCH - len(names))]
        rng.shuffle(settings)
        for seed, own in enumerate(settings):
            slots = [sampler.add(PROMPT, P(seed=seed, **own)) for sampler in samplers]
        plans = ""
        for _ in range(4):
            given = random_step(rng, list(range(slots[0] + 1)), kind)
            got = samplers[0].step(**given)
            wanted = capture(lambda: samplers[1].step(**given), torch.device("cpu"))[0]  # noqa: B023
            assert got.tokens.equal(wanted.tokens) and got.finish.equal(wanted.finish)
            torch.testing.assert_close(got.logprobs, wanted.logprobs)
            plans += samplers[0].explain()
        is_fused = backend == "cpu" and not {"Mirostat", "NoEcho"}.intersection(names)
        assert ("the rows of" in plans) != is_fused and "the rows of" not in samplers[1].explain()


def rows_given_to(backend, name):
    return [(len(given["logits"]), given["logits"].dtype) for op, _, given in backend.calls if op == name]


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule.op], ids=str)
def test_one_request_with_a_rule_costs_one_float32_row(rule):
    sampler = ps.Sampler(ps.select("cpu", backend=(backend := Preparing()), verify=False), VOCAB, BATCH, 64)
    slots = [sampler.add(PROMPT, P(**(USERS[rule.name] if slot == 7 else {}))) for slot in range(BATCH)]
    logits = TABLE[:BATCH].bfloat16()
    sampler.step(logits, slots)
    assert rows_given_to(backend, rule.op.name) == [(1, torch.float32)]
    assert rows_given_to(backend, "sample") == [(1, torch.float32), (BATCH, torch.bfloat16)]
    backend.calls.clear()
    sampler.step(logits[:2], [0, 1])
    assert backend.names() == ["begin_step", "sample", "end_step"], "it is not in this step"


def test_slots_that_the_host_cannot_read_are_bounded_by_the_requests_that_hold_a_slot():
    """A meta tensor has no values, so any read of one would raise."""
    sampler = ps.Sampler(ps.select("meta"), VOCAB, BATCH, 64, stages=[Mirostat()], max_drafts=DRAFTS)
    for own in (USERS["dry"], USERS["dry"], USERS["Mirostat"], {}, {}):
        sampler.add(PROMPT, P(**own))
    with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("portable_sampling.registry.devices._capture_query", lambda device_type: lambda: False)
        drafts = {"drafts": torch.zeros(8, DRAFTS, dtype=torch.int64), "row_starts": torch.arange(9) * 3}
        for rows, given in ((8, {}), (24, drafts)):
            sampler.step(torch.zeros(rows, VOCAB), torch.zeros(rows, dtype=torch.int64), **given)
            plan = " ".join(sampler.explain().split())
            assert "a float32 copy of the rows of up to 3 requests" in plan
            assert "on the rows of up to 2 requests: apply_dry" in plan and "on the rows of 1 request: Mirostat" in plan


def test_a_rule_has_no_tables_until_a_request_uses_it():
    sampler, told = ps.Sampler(EAGER, VOCAB, 2, 64), ps.Sampler(EAGER, VOCAB, 2, 64, stages=["temperature_last"])
    assert sampler.state.stages is None
    tokens = []
    for each in (sampler, told):
        slots = [
            each.add(PROMPT, P(seed=1, temperature=5.0, top_p=0.5)),
            each.add(PROMPT, P(seed=2, **USERS["temperature_last"])),
        ]
        tokens.append([each.step(TABLE[row : row + 2], slots).tokens.tolist() for row in range(8)])
    assert list(sampler.state.stages) == ["temperature_last"] and tokens[0] == tokens[1]
    assert sampler.state.stages["temperature_last"]["cut_temperature"].tolist() == [5.0, 1.0]


@pytest.mark.parametrize("record", ["capture", "compile"])
def test_after_a_capture_a_rule_that_it_lacks_is_refused(record):
    sampler, slots = ps.Sampler(EAGER, VOCAB, 4, 64, stages=["xtc"]), torch.arange(4)
    parked = sampler.preempt(sampler.add(PROMPT, P(**USERS["typical_p"])))
    sampler.add(PROMPT, P(**USERS["dry"]))
    if record == "capture":
        capture(lambda: sampler.step(TABLE[:4], slots), torch.device("cpu"))
    else:
        torch.compile(lambda: sampler.step(TABLE[:4], slots).tokens, backend="eager", fullgraph=True)()
    sampler.remove(0)
    for name in ("dry", "xtc"):
        slot = sampler.add(PROMPT, P(**USERS[name]))
    wanted = P(**USERS["typical_p"])
    for call in (
        lambda: sampler.add(PROMPT, wanted),
        lambda: sampler.update(slot, wanted),
        lambda: sampler.resume(parked),
    ):
        with pytest.raises(ValueError, match=r"typical_p is 0.1, which needs .*stages=\['typical_p'\], because"):
            call()
    assert sampler.num_free_slots == 2 and sampler.request(slot).params == P(**USERS["xtc"])


def test_a_slot_does_not_keep_its_last_requests_rule():
    used, fresh = (ps.Sampler(EAGER, VOCAB, 2, 64) for _ in range(2))
    for own in USERS.values():
        if "extra" not in own:
            used.remove(used.add(PROMPT, P(**own)))
    every_rule = {name: value for own in list(USERS.values())[:-2] for name, value in own.items()}
    for sampler in (used, fresh):
        sampler.add(PROMPT, P(seed=1)), sampler.add(PROMPT, P(seed=2, **every_rule))
    slots, logits = torch.arange(2), TABLE[:2].clone()
    out, replay, _ = capture(lambda: used.step(logits, slots), torch.device("cpu"))
    for row in range(1, 8):
        assert out.tokens.equal(fresh.step(logits, slots).tokens)
        logits.copy_(TABLE[row : row + 2])
        replay()
