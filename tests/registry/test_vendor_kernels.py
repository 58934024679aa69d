"""What real vendors' kernels need: declining calls, handing work on, and optional ops that may fail."""

import dataclasses
import functools
import inspect
import warnings

import pytest
import torch

import portable_sampling as ps
from portable_sampling.ops import OPS, examples
from portable_sampling.registry import discovery
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.harness.case import run_case
from portable_sampling_conformance.harness.settings import Settings

EAGER = ps.select("cpu", backend="eager")
BF16 = torch.bfloat16


def backend(functions, **attributes):
    members = {"name": "toy", "implementations": lambda self, device: functions} | attributes
    return type("Toy", (ps.Backend,), members)()


def example(name, vocab_size=300, **variant):
    values = examples.batch(vocab_size)
    return examples.arguments(OPS[name], values, examples.Variant(**variant), torch.device("cpu"))


def kernel(name, calls, demand=lambda given: True):
    """Right, but it raises on a call that it does not take."""

    @functools.wraps(OPS[name].reference)
    def function(**given):
        assert demand(given)
        calls.append(given)
        return getattr(EAGER, name)(**given)

    return function


def selected(name, function, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ops = ps.select("cpu", backend=backend({name: function}), **options)
    assert ops.providers[name] == "toy"
    return ops


def test_a_bfloat16_kernel_is_verified_in_bfloat16_and_other_calls_go_on():
    calls = []
    ops = selected("entropy", ps.accepts(dtypes=BF16)(kernel("entropy", calls, lambda g: g["logits"].dtype == BF16)))
    assert calls and "calls with a dtype other than bfloat16 go to eager" in ops.explain()
    ops.warm_up(32, torch.float16)
    calls.clear()
    for dtype in (torch.float32, BF16) * 3:
        given = example("entropy", dtype=dtype)
        assert ops.entropy(**given).equal(EAGER.entropy(**given))
    assert len(calls) == 3


def test_a_wrong_bfloat16_kernel_is_still_demoted():
    wrong = ps.accepts(dtypes=[BF16])(lambda logits: EAGER.entropy(logits) + 1)
    with pytest.warns(ps.FallbackWarning, match="failed verification"):
        assert ps.select("cpu", backend=backend({"entropy": wrong})).providers["entropy"] == "eager"


def test_sizes_and_index_types():
    def demand(given):
        return given["logits"].shape[1] % 128 == 0 and given["slots"].dtype == torch.int32

    calls, limits = [], ps.accepts(dtypes=[torch.int32], sizes={"V": range(128, 2049, 128), "N": 8})
    ops = selected("gumbel_sample", limits(kernel("gumbel_sample", calls, demand)))
    assert {given["logits"].shape[1] for given in calls} == {1152, 2048}
    assert "V outside 128 to 2048 in steps of 128" in ops.explain()
    calls.clear()
    for vocab_size, index_dtype in ((256, torch.int32), (256, torch.int64), (300, torch.int32), (4096, torch.int32)):
        given = example("gumbel_sample", vocab_size, index_dtype=index_dtype)
        assert ops.gumbel_sample(**given).equal(EAGER.gumbel_sample(**given))
    assert len(calls) == 1


def test_a_kernel_that_declines_every_example_is_said_to_be_unverified():
    function = ps.accepts(sizes={"N": 1})(kernel("entropy", []))
    with pytest.warns(RuntimeWarning, match="entropy of backend 'toy' is used unverified"):
        ps.select("cpu", backend=backend({"entropy": function}))


def small_top_k(name, calls):
    def demand(given):
        top_k = given["state"].top_k if name == "sample" else given["top_k"]
        return all(1 <= top_k[slot] <= 64 for slot in given["slots"].tolist() if 0 <= slot < len(top_k))

    return ps.accepts(bounds={"top_k": range(1, 65)})(kernel(name, calls, demand))


def test_a_bounded_kernel_gets_a_call_only_within_a_declared_range():
    calls = []
    ops, given = selected("sample", small_top_k("sample", calls)), example("sample")
    given["state"].top_k.clamp_(min=1)
    calls.clear()
    for bounds, served in (({}, 0), ({"top_k": range(1, 21)}, 3), ({"top_k": 20}, 0), ({"top_k": range(1, 66)}, 0)):
        with ops.within(**bounds):
            for _ in range(3):
                assert ops.sample(**given).tokens.equal(EAGER.sample(**given).tokens)
        assert len(calls) == served
        calls.clear()
    with ops.within(top_k=range(1, 21)):
        ops.sample(**given | {"state": dataclasses.replace(given["state"], top_k=None)})
    assert not calls and "calls with top_k not known to be 1 to 64 go to eager" in ops.explain()


@pytest.mark.parametrize("name", ["sample", "apply_top_k_top_p"])
def test_a_sampler_knows_its_requests_bounds(name):
    calls = []
    sampler = ps.Sampler(selected(name, small_top_k(name, calls)), 300, 4, 32)
    slots = [sampler.add([1], ps.SamplingParams(top_k=k)) for k in (5, 64)]

    def is_served():
        calls.clear()
        assert (sampler.step(torch.zeros((len(slots), 300)), slots).tokens >= 0).all()
        return bool(calls)

    assert is_served() and is_served()
    for top_k in (65, 0):
        slots.append(sampler.add([1], ps.SamplingParams(top_k=top_k)))
        assert not is_served()
        sampler.remove(slots.pop())
        assert is_served()


def test_check_counts_declined_calls_as_fallback_and_still_finds_faults():
    def outcome(function, op, name):
        ops = ps.select("cpu", backend=backend({op: function}), verify=False)
        return run_case(all_cases()[f"{op}/{name}"], ops, Settings()).outcome

    right = ps.accepts(dtypes=[BF16])(kernel("entropy", [], lambda given: given["logits"].dtype == BF16))
    wrong = ps.accepts(dtypes=[BF16])(lambda logits: EAGER.entropy(logits) + 1)
    assert outcome(right, "entropy", "differential/v129-bfloat16") == "passed"
    assert outcome(right, "entropy", "differential/v1000") == "fallback"
    assert outcome(wrong, "entropy", "differential/v1000") == "failed"
    bounded = small_top_k("apply_top_k_top_p", calls := [])
    assert outcome(bounded, "apply_top_k_top_p", "differential/v1000") == "fallback" and calls
    assert outcome(bounded, "apply_top_k_top_p", "hard/ties-at-a-cut") == "passed"
    unwatched = ps.accepts(bounds={"top_k": range(1, 65)})(kernel("apply_top_k_top_p", []))
    assert outcome(unwatched, "apply_top_k_top_p", "serving/no-host-sync") == "passed"


def test_strict_raises_for_a_declined_call():
    functions = {name: kernel(name, []) for name in OPS}
    functions["entropy"] = ps.accepts(dtypes=BF16)(functions["entropy"])
    ops = ps.select("cpu", backend=backend(functions), strict=True, verify=False)
    with pytest.raises(ps.BackendError, match="a dtype other than bfloat16, and there is no fallback"):
        ops.entropy(**example("entropy"))


def test_limits_that_make_no_sense():
    for limits in ({"dtypes": [torch.float64]}, {"sizes": {"V": -1}}, {"bounds": {"top_k": (1, 64)}}):
        with pytest.raises(ValueError, match=r"no op takes|rising range"):
            ps.accepts(**limits)
    function = ps.accepts(sizes={"vocab": 5})(kernel("entropy", []))
    with pytest.warns(ps.FallbackWarning, match="entropy has no size 'vocab'; it has N, V"):
        ps.select("cpu", backend=backend({"entropy": function}))


@pytest.mark.parametrize("below", [True, False], ids=["below", "plain-select"])
def test_installed_backends_can_call_the_next_one(monkeypatch, below):
    started = []

    def make(name, priority):
        def implementations(self, device):
            started.append(name)
            following = ps.select(device, below=self) if below else ps.select(device)
            return {"entropy": lambda logits: (started.append(following.backend), following.entropy(logits))[1]}

        return backend({}, name=name, priority=priority, implementations=implementations, proven=lambda *_: True)

    installed = {"upper": make("upper", 90), "lower": make("lower", 80)}
    monkeypatch.setattr(discovery, "discover", lambda discover=discovery.discover: discover() | installed)
    monkeypatch.setenv("PORTABLE_SAMPLING_BACKEND", "upper")
    ops, given = ps.select("cpu"), example("entropy")
    assert len(started) <= 4
    started.clear()
    assert ops.entropy(**given).equal(EAGER.entropy(**given)) and started == ["lower", "eager"]


@pytest.mark.parametrize("strict", [False, True])
def test_an_optional_op_that_fails_everywhere_stops_only_its_own_calls(monkeypatch, strict):
    @functools.wraps(OPS["store_outputs"].reference)
    def store_outputs(**given):
        raise NotImplementedError("no such reduction")

    eager = type(discovery.discover()["eager"])
    working = eager().implementations("cpu")
    monkeypatch.setattr(eager, "implementations", lambda *_: working | {"store_outputs": store_outputs})
    with pytest.warns(ps.FallbackWarning, match="store_outputs of backend 'eager' is not used"):
        ops = ps.select("cpu", backend="eager", strict=strict, verify=True)
    ops.warm_up(33, torch.float32)
    assert "store_outputs" not in ops.providers and "no such reduction" in ops.explain()
    with pytest.raises(ps.BackendError, match="for store_outputs: eager: failed verification"):
        ops.store_outputs(**example("store_outputs"))


def test_a_sampler_refuses_a_stage_that_nobody_serves():
    required = {name: kernel(name, []) for name, op in OPS.items() if not op.optional}
    ops = ps.select("cpu", backend=backend(required), strict=True, verify=False)
    with pytest.raises(ps.BackendError, match="no fallback for apply_xtc"):
        ps.Sampler(ops, 10, 1, 8, stages=["xtc"])


def test_strict_composes_sample_of_single_ops_that_know_no_tree_and_no_rule():
    def without_trees(name):
        function, signature = kernel(name, []), inspect.signature(OPS[name].reference)
        kept = [each for each in signature.parameters.values() if each.name != "parents" or name == "accept_tree"]
        function.__signature__ = signature.replace(parameters=kept)
        return function

    singles = {name: without_trees(name) for name, op in OPS.items() if not op.optional and name != "sample"}
    ops, given = ps.select("cpu", backend=backend(singles), strict=True), example("sample")
    ps.Sampler(ops, 48, 1, 8, max_drafts=2).warm_up(torch.float32)
    assert ops.sample(**given).tokens.equal(EAGER.sample(**given).tokens)
    with pytest.raises(ps.BackendError, match="lacks parents"):
        ops.sample(**example("sample", rare=["parents"]))


def test_a_composed_sample_calls_a_rules_op_only_for_a_request_that_uses_it():
    calls = []
    functions = {"apply_min_p": kernel("apply_min_p", []), "apply_xtc": kernel("apply_xtc", calls)}
    ops = ps.select("cpu", backend=backend(functions))
    calls.clear()
    ps.Sampler(ops, 48, 1, 8).warm_up(torch.float32)
    assert ops.providers["sample"] == "toy" and not calls
    sampler = ps.Sampler(ops, 4, 1, 8, stages=["xtc"])
    slot = sampler.add([1], ps.SamplingParams(xtc_probability=1, xtc_threshold=0))
    assert sampler.step(torch.tensor([[9.0, 8, -9, 7]]), [slot]).tokens.item() == 2 and len(calls) == 1


@pytest.mark.parametrize("form", ["method", "wraps", "partial"])
def test_limits_hold_on_a_method_and_under_a_wrapper(form):
    calls = []
    plain = kernel("entropy", calls)
    limited = ps.accepts(sizes={"V": 2048})(plain)

    class Kernels:
        @ps.accepts(sizes={"V": 2048})
        def entropy(self, logits):
            return plain(logits=logits)

    wrapper = functools.wraps(limited)(lambda **given: limited(**given))
    forms = {"method": Kernels().entropy, "wraps": wrapper, "partial": functools.partial(limited)}
    ops = selected("entropy", forms[form])
    calls.clear()
    ops.entropy(torch.zeros(1, 2048)), ops.entropy(torch.zeros(1, 2049))
    assert [given["logits"].shape[1] for given in calls] == [2048]


def test_two_sets_of_limits_are_refused():
    function = ps.accepts(sizes={"N": 8})(ps.accepts(sizes={"V": 2048})(kernel("entropy", [])))
    with pytest.warns(ps.FallbackWarning, match="in one call of accepts"):
        assert ps.select("cpu", backend=backend({"entropy": function})).providers["entropy"] == "eager"


def test_a_samplers_bounds_say_nothing_of_the_tables_of_a_users_stage():
    calls = []
    ops = selected("apply_top_k_top_p", small_top_k("apply_top_k_top_p", calls))

    class WideTopK(ps.Stage):
        def apply(self, logits, rows):
            ops.apply_top_k_top_p(logits, torch.arange(1), rows.temperature, torch.tensor([200]))

    sampler = ps.Sampler(ops, 300, 1, 8, stages=[WideTopK()])
    calls.clear()
    sampler.step(torch.arange(300.0)[None], [sampler.add([1], ps.SamplingParams(top_k=5))])
    assert [given["top_k"].tolist() for given in calls] == [[5]]


def test_a_range_for_no_table_is_refused():
    with pytest.raises(ValueError, match="no op has a table of ints called 'topk'"):
        EAGER.within(topk=64)


def test_a_bounded_kernel_that_takes_over_after_a_demotion_keeps_to_its_range(monkeypatch):
    def broken(**given):
        raise RuntimeError("does not compile")

    calls, given = [], example("sample")
    given["state"].top_k.clamp_(min=1)
    lower = backend({"sample": small_top_k("sample", calls)})
    lower.name, lower.priority = "lower", 90
    installed = discovery.discover() | {"lower": lower}
    monkeypatch.setattr(discovery, "discover", lambda: installed)
    function = ps.Preparable(functools.wraps(OPS["sample"].reference)(broken), lambda _: lambda given: broken())
    ops = ps.select("cpu", backend=backend({"sample": function}))
    with pytest.warns(ps.FallbackWarning, match="does not compile"), ops.within(top_k=range(1, 21)):
        ops.sample(**given)
    assert calls
    calls.clear()
    ops.sample(**given)
    assert not calls
