"""What a step's plan leaves out, and that none of it shows in the results."""

import copy
import functools
import random
import types

import pytest
import torch
from preparing_backend import EAGER, Preparing, described

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.registry import devices
from portable_sampling_conformance.probes.graphs import capture

VOCAB = 64
P = ps.SamplingParams
FEATURES = {
    "top_k": P(top_k=2, seed=1),
    "top_p": P(top_p=0.3, seed=2),
    "min_p": P(min_p=0.9, seed=3),
    "repetition": P(repetition_penalty=9, seed=4),
    "frequency": P(frequency_penalty=2, seed=5),
    "presence": P(presence_penalty=2, seed=6),
    "bias_ids": P(logit_bias={9: 5}, seed=7),
    "allowed_ids": P(allowed_token_ids=[20, 21], seed=8),
    "stop_ids": P(min_tokens=30, stop_sequences=[[0]], seed=9),
    "bad_word_ids": P(bad_words=[[0], [1, 1]], seed=10),
}
LOGITS = (-0.7 * torch.arange(VOCAB)).repeat(3, 1)
SLOTS = torch.arange(3)


def sampler_on(backend, **options):
    ops = EAGER if backend is None else ps.select("cpu", backend=backend, verify=False)
    return ps.Sampler(ops, VOCAB, 3, 200, seed=0, **options)


def last_state(backend):
    return next(given["state"] for _, _, given in reversed(backend.calls) if "state" in given).tensors().keys()


def assert_same(got, wanted):
    for name, tensor in vars(wanted).items():
        assert getattr(got, name) is None if tensor is None else getattr(got, name).equal(tensor), name


@pytest.mark.parametrize(
    "options", [{}, {"max_logprobs": 2, "entropy": True}, {"max_logprob_token_ids": 2}, {"entropy": True}]
)
def test_churn_gives_what_the_whole_state_gives(options):
    backend, rng = Preparing(), random.Random(0)
    samplers = sampler_on(backend, max_drafts=1, **options), sampler_on(None, max_drafts=1, **options)
    runs = {"drafts": torch.tensor([[0], [-1]]), "row_starts": torch.tensor([0, 2, 3])}
    steps = [
        (LOGITS, SLOTS, {}),
        (LOGITS[:2].half(), [2, 0], {"mask": torch.tensor([[-2, -1], [-1, -1]], dtype=torch.int32)}),
        (LOGITS, torch.tensor([1, 1, 0]), runs),
    ]
    for params in [P(temperature=0), *FEATURES.values(), P(), P(), P()]:
        for sampler in samplers:
            if not sampler.num_free_slots:
                sampler.remove(next(iter(sampler._requests)))
            sampler.resume(sampler.preempt(sampler.add([1], params)))
        logits, slots, extras = rng.choice(steps)
        for _ in range(5):
            assert_same(*(sampler.step(logits, slots, **extras) for sampler in samplers))
    assert last_state(backend) == {"temperature", "seeds"} and backend.calls[-1][1]
    assert ("sample_and_score" in backend.names()) == bool(options)
    assert not {"topk_logprobs", "token_logprobs", "entropy"} & set(backend.names())


@pytest.mark.parametrize("field", FEATURES)
def test_a_feature_is_given_only_while_a_request_uses_it(field):
    sampler = sampler_on(backend := Preparing())
    sampler.add([1])
    sampler.step(LOGITS, SLOTS)
    assert last_state(backend) == {"temperature", "seeds"}
    users = [sampler.add([1], FEATURES[field]) for _ in range(2)]
    for slot in users:
        sampler.step(LOGITS, SLOTS)
        assert field in last_state(backend) and len(last_state(backend)) <= 8
        sampler.remove(slot)
    sampler.step(LOGITS, SLOTS)
    assert last_state(backend) == {"temperature", "seeds"}


def test_a_backend_of_plain_functions_gets_only_the_tables_in_use_too():
    calls = []

    def spy(name):
        @functools.wraps(OPS[name].reference)
        def function(**given):
            calls.append((name, "state" in given and list(given["state"].tensors())))
            return getattr(EAGER, name)(**given)

        return function

    plain = Preparing()
    plain.implementations = lambda device: {name: spy(name) for name in OPS}
    sampler = sampler_on(plain, max_logprobs=1, entropy=True, penalties=False)
    sampler.add([1])
    for _ in range(4):
        sampler.step(LOGITS, SLOTS)
    names = "begin_step", "sample", "topk_logprobs", "entropy", "end_step"
    assert calls == [(name, name == "sample" and ["temperature", "seeds"]) for name in names] * 4


def taped(step):
    out, replay, _ = capture(step, torch.device("cpu"))
    return lambda: replay() or out


def compiled(step):
    step = torch.compile(step, backend="eager", fullgraph=True)
    step()
    return step


@pytest.mark.parametrize("record", [taped, compiled])
def test_a_step_recorded_after_quick_ones_serves_requests_added_later(record):
    ours, plain = sampler_on(Preparing(), max_logprobs=1), sampler_on(None, max_logprobs=1)
    for _ in range(4):
        ours.step(LOGITS, SLOTS)
    step = record(lambda: ours.step(LOGITS, SLOTS))
    for sampler in (ours, plain):
        for field in ("allowed_ids", "top_k", "frequency"):
            sampler.add([1], FEATURES[field])
    for _ in range(4):
        assert step().tokens.equal(plain.step(LOGITS, SLOTS).tokens)


def test_a_step_told_of_a_capture_gets_the_whole_state_and_refuses_a_list(monkeypatch):
    sampler = sampler_on(backend := Preparing())
    sampler.add([1])
    for _ in range(4):
        sampler.step(LOGITS, [0, 1, 2])
    monkeypatch.setattr(devices, "_capture_query", lambda device_type: lambda: True)
    for call in (functools.partial(sampler.step, LOGITS), sampler.next_inputs):
        with pytest.raises(TypeError, match="slots must be a tensor while a graph is captured"):
            call([0, 1, 2])
    assert sampler.state.lengths[0] == 5
    sampler.step(LOGITS, SLOTS)
    assert last_state(backend) == sampler.state.tensors().keys()


@pytest.mark.parametrize(("members", "is_recorded"), [({}, False), ({"VendorGraph": object}, True)])
def test_a_device_that_cannot_say_counts_as_capturing_only_if_it_has_graphs(monkeypatch, members, is_recorded):
    monkeypatch.setattr(torch, "vendor", types.SimpleNamespace(**members), raising=False)
    monkeypatch.setattr(devices, "_capture_query", devices._capture_query.__wrapped__)
    assert devices.may_be_recorded("vendor") is is_recorded
    assert not devices.may_be_recorded("cpu") and not devices.may_be_recorded("mps")


@pytest.mark.parametrize("has_drafts", [False, True])
@pytest.mark.parametrize("rows", [[0, 0, 1, 2, 3], [1, 0, 0, 2, 3], [0, 1, 0, 2, 3]])
def test_a_request_that_is_named_twice_does_not_push_another_out_of_its_rule(rows, has_drafts):
    def token_of_request_1(rows):
        sampler = ps.Sampler(EAGER, VOCAB, 4, 32, max_drafts=1)
        for params in [P(dry_multiplier=50, temperature=0)] * 2 + [P()] * 2:
            sampler.add([5, 6, 0, 5, 6], params)
        drafts = {"drafts": torch.full((5, 1), -1), "row_starts": torch.arange(6)} if has_drafts else {}
        unreadable = torch.nn.Parameter(torch.tensor(rows), requires_grad=False)  # Like a tensor on a device.
        return sampler.step(LOGITS[:1].repeat(5, 1), unreadable, **drafts).tokens[rows.index(1), 0]

    assert token_of_request_1(rows) == token_of_request_1([0, 1, 2, 3, -1]) == 1


def test_bad_arguments_are_still_refused_after_good_steps():
    sampler = sampler_on(Preparing())
    sampler.add([1])
    for _ in range(4):
        sampler.step(LOGITS, SLOTS)
    for logits, slots, extras, message in (
        (LOGITS[:, 1:], SLOTS, {}, "logits has V = 63"),
        (LOGITS, SLOTS[:2], {}, "logits has N = 3"),
        (LOGITS.to("meta"), SLOTS, {}, "logits is on meta"),
        (LOGITS, [0, 0, 1], {}, "more than once"),
        (LOGITS, SLOTS, {"mask": torch.zeros(2, 2, dtype=torch.int32)}, "mask"),
    ):
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                sampler.step(logits, slots, **extras)
    assert sampler.state.lengths[0] == 5


def test_a_copy_has_its_own_tables_and_storage_may_move():
    sampler, plain = sampler_on(Preparing()), sampler_on(None)
    for each in (sampler, plain):
        each.add([1], FEATURES["frequency"])
        for _ in range(4):
            each.step(LOGITS, SLOTS)
    twin = copy.deepcopy(sampler)
    for tensor in sampler.state.tensors().values():
        tensor.share_memory_()
    for _ in range(4):
        wanted = plain.step(LOGITS, SLOTS)
        assert_same(twin.step(LOGITS, SLOTS), wanted)
        assert_same(sampler.step(LOGITS, SLOTS), wanted)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_logprobs": 1, "max_logprob_token_ids": 1, "entropy": True},
        {"max_logprobs": 1, "logprobs_mode": "processed", "sampling_mask": True},
        {"max_drafts": 1, "max_logprobs": 1, "entropy": True},
    ],
)
def test_warm_up_reaches_what_the_sampler_calls_and_changes_nothing(options):
    def calls():
        made = {(name, getattr(given.get("logits"), "dtype", None)) for name, _, given in backend.calls}
        backend.calls.clear()
        return made

    sampler, logits = sampler_on(backend := Preparing(), **options), LOGITS.bfloat16()
    before = {name: tensor.clone() for name, tensor in sampler.state.tensors().items()}
    sampler.warm_up(torch.bfloat16)
    assert all(tensor.equal(before[name]) for name, tensor in sampler.state.tensors().items())
    warmed = calls()
    sampler.add([1, 2], P(frequency_penalty=1))
    sampler.next_inputs(SLOTS)
    sampler.step(logits, SLOTS)
    if "max_logprobs" in options:
        sampler.prompt_logprobs(0, logits[:2])
    if "max_drafts" in options:
        runs = {"drafts": torch.tensor([[0]]), "row_starts": torch.tensor([0, 2])}
        sampler.step(logits[:2], [0, 0], **runs)
        sampler.step(logits[:2], [0, 0], **runs, draft_logits=logits[:, None])
    served = calls()
    assert served <= warmed and (options or served == warmed)


@pytest.mark.parametrize("of_the_sampler", [True, False])
def test_warm_up_makes_the_calls_for_a_long_list_of_best_tokens(of_the_sampler):
    ops = ps.select("cpu", backend=(backend := Preparing()), verify=False)
    if of_the_sampler:
        ps.Sampler(ops, 160, 1, 8, max_logprobs=150).warm_up(torch.float32)
    else:
        ops.warm_up(160, torch.float32)
    for op in ("topk_logprobs", "sample_and_score"):
        longest = max(given.get("k", 0) for name, _, given in backend.calls if name == op)
        assert longest == (150 if of_the_sampler else 128)


def test_a_fused_op_that_fails_verification_gives_way_to_its_parts():
    backend = Preparing(sample_and_score=lambda **given: None)
    for warms_up in (True, False):
        ours = ps.Sampler(ps.select("cpu", backend=backend), VOCAB, 3, 200, seed=0, max_logprobs=1)
        plain = sampler_on(None, max_logprobs=1)
        with pytest.warns(ps.FallbackWarning, match="sample_and_score"):
            if warms_up:
                ours.warm_up(torch.float32)
            for sampler in (ours, plain):
                sampler.add([1])
            for _ in range(4):
                assert_same(ours.step(LOGITS, SLOTS), plain.step(LOGITS, SLOTS))


@pytest.mark.parametrize("has_two_variants", [True, False])
def test_after_warm_up_odd_rows_need_no_other_alignment(has_two_variants):
    def alignments():
        found = {given["logits"].data_ptr() % 16 for name, _, given in backend.calls if name == "sample"}
        backend.calls.clear()
        return found

    backend = Preparing()
    if has_two_variants:
        backend.alignment = 16
    ours, plain = sampler_on(backend), sampler_on(None)
    ours.warm_up(torch.float32)
    assert alignments() == ({0} if has_two_variants else {0, 4})
    for sampler in (ours, plain):
        sampler.add([1])
    wide = torch.randn(3, VOCAB + 16, generator=torch.Generator().manual_seed(0))
    for start in (0, 0, 0, 1, 1, 0):
        logits = wide[:, start : start + VOCAB]
        assert_same(ours.step(logits, SLOTS), plain.step(logits, SLOTS))
    assert alignments() == ({0} if has_two_variants else {0, 4})


def test_explain_gives_the_last_steps_calls():
    sampler = sampler_on(None, max_logprobs=1)
    assert sampler.explain() == "No step has run yet."
    slots = [sampler.add([1], params) for params in (P(top_k=3), P(dry_multiplier=1), P())]
    sampler.step(LOGITS, slots)
    assert sampler.explain().splitlines() == [
        "begin_step (eager)",
        "draw in two parts (torch)",
        "  on a float32 copy of the rows of 1 request:",
        "    apply_dry (eager)",
        "    sample (eager, fusing top_k_top_p)",
        "  on the other rows:",
        "    sample (eager, fusing top_k_top_p)",
        "topk_logprobs (eager)",
        "zero the side outputs of rows without a token (torch)",
        "end_step (eager)",
    ]


def test_a_step_takes_the_same_route_whatever_came_before_it():
    def route(sampler):
        backend.calls.clear()
        sampler.step(LOGITS, SLOTS)
        return [(name, is_prepared, described(given)) for name, is_prepared, given in backend.calls]

    backend = Preparing()
    fresh, busy = (sampler_on(backend, max_logprobs=1) for _ in range(2))
    busy.warm_up(torch.float32)
    for params in (*FEATURES.values(), P(dry_multiplier=1)):
        busy.step(LOGITS[:1], [slot := busy.add([1], params)])
        busy.remove(slot)
    for sampler in (fresh, busy):
        sampler.add([1], FEATURES["top_k"])
    first = route(fresh)
    assert first == route(fresh) == route(busy) and all(is_prepared for _, is_prepared, _ in first)


@pytest.mark.parametrize("as_given", [list, torch.tensor, lambda slots: torch.tensor(slots, dtype=torch.int32)])
def test_values_that_the_host_can_read_are_checked(as_given):
    sampler, mask = sampler_on(None, max_drafts=1), torch.full((2, 2), -1, dtype=torch.int32)
    sampler.add([1]), sampler.add([1])
    drafts = torch.zeros((2, 1), dtype=torch.int64)
    for _ in range(2):
        sampler.step(LOGITS, as_given([0, -1, 2]))
        sampler.step(LOGITS, as_given([2, 2, -1]))  # A free slot is padding.
    for slots, extras, message in (
        ([0, 99, 1], {}, "slots holds 99, but the Sampler has max_requests=3"),
        ([0, 3, 1], {}, "slots holds 3"),
        ([1, 0, 1], {}, "slots holds 1 more than once"),
        ([1, 1, 1], {"drafts": drafts, "row_starts": torch.tensor([0, 2, 3])}, "row_starts gives it to several"),
        ([0, 0, 1], {"drafts": drafts, "row_starts": torch.tensor([2, 0, 3])}, "row_starts must not decrease"),
        ([0, 1, 2], {"mask": mask, "mask_rows": torch.tensor([1, 1])}, "mask_rows holds 1 more than once"),
        ([0, 1, 2], {"mask": mask, "mask_rows": torch.tensor([0, 3])}, "mask_rows holds 3, but the step has 3 rows"),
    ):
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                sampler.step(LOGITS, as_given(slots), **extras)
    with pytest.raises(ValueError, match="slots holds 99"):
        sampler.next_inputs(as_given([99]))
    assert sampler.state.lengths.tolist() == [3, 1, 0]


def test_reshaping_what_state_returns_does_not_reach_the_steps():
    samplers = [ps.Sampler(ps.select("cpu"), VOCAB, 3, 200) for _ in range(2)]
    for step in range(6):
        if step == 0:
            for sampler in samplers:
                sampler.add([1], FEATURES["frequency"])
        if step == 3:
            samplers[0].state.counts.data = torch.zeros((1, 1), dtype=torch.int32)
        assert_same(*(sampler.step(LOGITS, SLOTS) for sampler in samplers))


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_len": 2**24}, r"need 1,1\d\d\.\d GB.* The largest is history.*Lower max_len"),
        ({"max_len": 8, "max_logit_bias": 2**20, "vocab_size": 8}, "The largest is bias_ids"),
        ({"max_len": 8, "vocab_size": 2**20}, "The largest is counts.*penalties=False"),
    ],
)
def test_limits_that_are_too_large_together_are_refused_by_name(monkeypatch, limits, message):
    monkeypatch.setattr("portable_sampling.decode.tables.total_memory", lambda device: 2**35)
    with pytest.raises(ValueError, match=message):
        ps.Sampler(EAGER, **{"vocab_size": 32000, "max_requests": 2**14} | limits)


def test_a_cpu_reports_its_memory():
    assert 2**28 < devices.total_memory(torch.device("cpu")) < 2**50
