"""Who wins each op, and what `explain` says about it."""

import copy
import functools
import warnings

import pytest
import torch

import portable_sampling as ps
from portable_sampling.ops import OPS, examples

EAGER = ps.select("cpu", backend="eager")
VALUES = examples.batch(300)


@pytest.fixture(autouse=True)
def no_variable(monkeypatch):
    monkeypatch.delenv("PORTABLE_SAMPLING_BACKEND", raising=False)


def backend(functions, **attributes):
    members = {"name": "toy", "implementations": lambda self, device: functions} | attributes
    return type("Toy", (ps.Backend,), members)()


def example(name):
    return examples.arguments(OPS[name], VALUES, examples.Variant(), torch.device("cpu"))


def spy(name, calls):
    @functools.wraps(OPS[name].reference)
    def function(**given):
        calls.append(given)
        return getattr(EAGER, name)(**given)

    return function


def line_of(ops, name):
    return next(line for line in ops.explain().splitlines() if line.split()[0] == name)


def test_without_numba_a_cpu_gets_eager_without_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ps.FallbackWarning)
        ops = ps.select("cpu", strict=True, verify=True)
    assert (ops.backend, ops.device, ops.evidence) == ("eager", torch.device("cpu"), "device")
    assert dict(ops.providers) == dict.fromkeys(OPS, "eager")
    assert "only when asked for by name" in line_of(ops, "reference:")


def test_with_numba_a_cpu_gets_native_code_which_is_also_the_first_fallback(monkeypatch):
    monkeypatch.undo()
    monkeypatch.delenv("PORTABLE_SAMPLING_BACKEND", raising=False)
    assert dict(ps.select("cpu", strict=True).providers) == dict.fromkeys(OPS, "cpu")
    ops = ps.select("cpu", backend=backend({"entropy": spy("entropy", [])}))
    assert (ops.providers["entropy"], ops.providers["sample"]) == ("toy", "cpu")


def test_the_variable_names_a_backend_and_the_argument_overrides_it(monkeypatch):
    monkeypatch.setenv("PORTABLE_SAMPLING_BACKEND", " reference ")
    ops = ps.select("cpu")
    assert set(ops.providers.values()) == {"reference"} and "named by PORTABLE_SAMPLING_BACKEND" in ops.explain()
    assert ps.select("cpu", backend="eager").backend == "eager"
    monkeypatch.setenv("PORTABLE_SAMPLING_BACKEND", "")
    assert ps.select("cpu").backend == "eager"


def test_a_wrong_name_lists_the_right_ones_and_says_where_it_came_from(monkeypatch):
    with pytest.raises(ps.BackendError, match=r"backend= names 'Eagr'.*cuda, eager, reference.*Did you mean 'eager'"):
        ps.select("cpu", backend="Eagr")
    monkeypatch.setenv("PORTABLE_SAMPLING_BACKEND", "nothing")
    with pytest.raises(ps.BackendError, match="PORTABLE_SAMPLING_BACKEND names 'nothing'"):
        ps.select("cpu")


def test_bad_arguments_to_select():
    with pytest.raises(TypeError, match="name or a Backend instance"):
        ps.select("cpu", backend=ps.Backend)
    with pytest.raises(ValueError, match="does not know the device 'gpu'"):
        ps.select("gpu")
    with pytest.raises(ValueError, match=r"no (cuda )?device"):
        ps.select("cuda:100")


def test_an_unavailable_backend_says_what_is_missing():
    with pytest.raises(ps.BackendError, match="'toy' cannot run on cpu: pip install toychip"):
        ps.select("cpu", backend=backend({}, unavailable=lambda self, device: "pip install toychip"))


def test_ops_fall_back_one_by_one():
    calls = []
    toy = backend({"entropy": spy("entropy", calls), "entropi": print}, notes=lambda self, device: {"entropy": "fused"})
    ops = ps.select("cpu", backend=toy, verify=False)
    assert dict(ops.providers) == dict.fromkeys(OPS, "eager") | {"entropy": "toy"}
    assert torch.equal(ops.entropy(VALUES["logits"]), EAGER.entropy(VALUES["logits"])) and len(calls) == 1
    assert "fused; eager: ranks lower" in line_of(ops, "entropy")
    assert "toy: does not implement it" in line_of(ops, "bitmask")
    assert "ignored: entropi" in line_of(ops, "toy:")


def test_a_backend_without_a_name_goes_by_its_class():
    assert ps.select("cpu", backend=backend({"entropy": spy("entropy", [])}, name="")).providers["entropy"] == "Toy"


def test_strict_names_every_op_that_would_fall_back():
    functions = {name: spy(name, []) for name in OPS if name not in ("entropy", "bincount")}
    with pytest.raises(ps.BackendError, match="strict=True") as raised:
        ps.select("cpu", backend=backend(functions), strict=True, verify=False)
    assert {line.split(":")[0].strip() for line in str(raised.value).splitlines()[1:]} == {"entropy", "bincount"}


def test_strict_refuses_an_absent_optional_op_only_when_it_is_called():
    required = {name: spy(name, []) for name, op in OPS.items() if not op.optional}
    ops = ps.select("cpu", backend=backend(required), strict=True, verify=False)
    assert ops.providers == dict.fromkeys(required, "toy")
    assert "suffix_drafts" in line_of(ops, "Refused")
    ops.warm_up(33, torch.float32)
    with pytest.raises(ps.BackendError, match="no fallback for suffix_drafts: toy: does not implement it"):
        ops.suffix_drafts(**example("suffix_drafts"))


def test_strict_refuses_eager_off_the_cpu_unless_it_is_named():
    with pytest.raises(ps.BackendError, match=r"(?s)only the fallback 'eager'.*cuda: not used"):
        ps.select("meta", strict=True)
    assert ps.select("meta", strict=True, backend="eager").backend == "eager"


def test_sample_is_composed_so_that_a_single_op_is_used():
    calls = []
    ops = ps.select("cpu", backend=backend({"apply_penalties": spy("apply_penalties", calls)}), verify=False)
    assert torch.equal(ops.sample(**example("sample")).tokens, EAGER.sample(**example("sample")).tokens)
    assert len(calls) == 1 and "composed of the single ops, with its apply_penalties" in line_of(ops, "sample")


def scribbles(logits):
    result = EAGER.entropy(logits)
    logits[0, 0] = 99
    return result


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda logits: EAGER.entropy(logits) * 1.01, r"result\[0\] is .* but the reference has"),
        (lambda logits: EAGER.entropy(logits) * torch.nan, "is nan"),
        (lambda logits: EAGER.entropy(logits).double(), "is torch.float64"),
        (lambda logits: EAGER.entropy(logits)[:, None], r"\[8, 1\], not"),
        (lambda logits: None, "it gave no tensor"),
        (lambda logits: 1 / 0, "raised ZeroDivisionError"),
        (scribbles, r"logits\[0, 0\] is 99"),
    ],
)
def test_verify_demotes_a_wrong_op(function, reason):
    toy = backend({"entropy": function})
    with pytest.warns(ps.FallbackWarning, match=reason):
        ops = ps.select("cpu", backend=toy, verify=True)
    assert ops.providers["entropy"] == "eager" and "toy: failed verification" in line_of(ops, "entropy")
    with pytest.raises(ps.BackendError, match=reason):
        ps.select("cpu", backend=toy, verify=True, strict=True)


def test_verify_sees_a_changed_state_and_is_not_spoiled_by_it():
    @functools.wraps(OPS["sample"].reference)
    def sample(**given):
        result = EAGER.sample(**given)
        given["state"].seeds.add_(1)
        return result

    with pytest.warns(ps.FallbackWarning, match=r"state\.seeds\[0\] is 1, but the reference has 0"):
        assert ps.select("cpu", backend=backend({"sample": sample}), verify=True).providers["sample"] == "eager"


@pytest.mark.filterwarnings("ignore::portable_sampling.FallbackWarning")
@pytest.mark.parametrize(
    ("proven", "verify", "winner"),
    [(False, None, "eager"), (True, None, "toy"), (True, True, "eager"), (False, False, "toy")],
)
def test_only_an_unproven_backend_is_verified_by_default(proven, verify, winner):
    toy = backend({"entropy": lambda logits: None}, proven=lambda self, device: proven)
    assert ps.select("cpu", backend=toy, verify=verify).providers["entropy"] == winner


def test_verify_and_warm_up_under_an_engines_global_modes():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.device("meta"):
            ops = ps.select("cpu", verify=True, strict=True)
            ops.warm_up(33, torch.float32)
    finally:
        torch.set_default_dtype(torch.float32)
    assert "taken from eager" in ops.explain()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda logits: None, "does not name 'mask'"),
        (lambda *args, **kwargs: None, "does not name 'logits', 'mask'"),
        (lambda logits, mask, stream, rows=None: None, "requires 'stream'"),
        (lambda logits, /, mask, rows=None: None, "by position only"),
        (lambda logits, mask, rows=0: None, "'rows' must default to None"),
        (lambda logits, mask, rows=VALUES["rows"]: None, "'rows' must default to None"),
        (lambda logits, mask, rows: None, "'rows' must default to None"),
        (torch.add, "cannot be read"),
        (7, "not callable"),
    ],
)
def test_a_contradicting_signature_is_refused(function, reason):
    with pytest.warns(ps.FallbackWarning, match=reason):
        ops = ps.select("cpu", backend=backend({"bitmask": function}), verify=False)
    assert ops.providers["bitmask"] == "eager" and reason in line_of(ops, "bitmask")


def test_calls_with_a_later_keyword_go_to_the_next_backend():
    calls = []

    def gumbel_sample(logits, slots, temperature, seeds, positions, scaled=False, block=64, **swallowed):
        calls.append(swallowed)
        return EAGER.gumbel_sample(logits, slots, temperature, seeds, positions, scaled)

    everything = {name: spy(name, []) for name in OPS} | {"gumbel_sample": gumbel_sample}
    ops, given = ps.select("cpu", backend=backend(everything), verify=False), example("gumbel_sample")
    assert "calls with drafting, marks go to eager" in line_of(ops, "gumbel_sample")
    ops.gumbel_sample(**given, drafting=False)
    assert torch.equal(ops.gumbel_sample(**given, drafting=True), EAGER.gumbel_sample(**given, drafting=True))
    assert calls == [{}]
    strict = ps.select("cpu", backend=backend(everything), strict=True, verify=False)
    with pytest.raises(ps.BackendError, match="lacks drafting"):
        strict.gumbel_sample(**given, drafting=True)


def test_an_older_signature_is_verified_and_warmed_with_valid_calls():
    def bitmask(logits, mask):
        EAGER.bitmask(logits, mask)

    def sample(logits, slots, positions, state, drafts=None):
        return EAGER.sample(logits, slots, positions, state, drafts=drafts)

    ops = ps.select("cpu", backend=backend({"bitmask": bitmask, "sample": sample}), verify=True)
    ops.warm_up(40, torch.float32)
    assert ops.providers["bitmask"] == ops.providers["sample"] == "toy"


def test_the_order_of_a_functions_arguments_does_not_matter():
    ops = ps.select(
        "cpu", backend=backend({"bitmask": lambda mask, logits, rows=None: EAGER.bitmask(logits, mask, rows)})
    )
    assert ops.providers["bitmask"] == "toy"


def test_ops_cannot_be_assigned_to():
    for change in (lambda: setattr(EAGER, "sample", None), lambda: delattr(EAGER, "sample")):
        with pytest.raises(AttributeError, match="read-only"):
            change()
    with pytest.raises(TypeError):
        EAGER.providers["sample"] = "other"
    assert copy.deepcopy(EAGER) is EAGER


def test_two_devices_have_two_selections():
    meta, logits = ps.select("meta"), VALUES["logits"]
    assert meta.entropy(logits.to("meta")).is_meta and EAGER.entropy(logits).is_cpu
    with pytest.raises(ValueError, match="logits is on cpu, but must be on meta"):
        meta.entropy(logits)


def test_warm_up_reaches_every_op_dtype_and_alignment_and_spares_the_generator():
    calls = {name: [] for name in OPS}
    ops = ps.select("cpu", backend=backend({name: spy(name, calls[name]) for name in OPS}), verify=False)
    before = torch.get_rng_state()
    ops.warm_up(48, torch.float16)
    on_request = {"replay_forward", "replay_backward", "screen_logits", "mark_rows"}
    assert {name for name in OPS if not calls[name]} == on_request
    ops.warm_up(48, torch.float16, training=True, head=True, watermark=True)
    assert all(calls.values()) and torch.equal(torch.get_rng_state(), before)
    kinds = {
        (c["logits"].dtype, c["logits"].data_ptr() % 16 == 0, c["slots"].dtype, "mask" in c) for c in calls["sample"]
    }
    assert len(kinds) == 16 and {call["logits"].shape[1] for call in calls["sample"]} == {48}


@pytest.mark.parametrize("vocab_size", [0, 2**20 + 1, 5.0, True])
def test_warm_up_refuses_a_bad_size(vocab_size):
    with pytest.raises(ValueError, match="vocab_size"):
        EAGER.warm_up(vocab_size, torch.float32)


def test_warm_up_refuses_a_bad_dtype():
    with pytest.raises(TypeError, match="dtype"):
        EAGER.warm_up(8, torch.float64)


def test_warm_up_reaches_aligned_rows_of_a_vocabulary_that_is_no_multiple_of_16():
    calls = []
    ps.select("cpu", backend=backend({"sample": spy("sample", calls)}), verify=False).warm_up(33, torch.float16)
    assert {(call["logits"].shape[1], call["logits"].stride(0) % 16 == 0) for call in calls} == {
        (33, True),
        (33, False),
    }


def test_warm_up_reaches_a_cut_rule_without_any_edit():
    calls = []
    fusing = backend({"sample": spy("sample", calls)})
    fusing.fuses = (*ps.Backend.fuses, "top_n_sigma")
    ps.select("cpu", backend=fusing, verify=False).warm_up(48, torch.float16)
    with_rule = [call for call in calls if "top_n_sigma" in (call["state"].stages or {})]
    assert {"mask" in call or call["state"].seen is not None for call in with_rule} == {True, False}


def test_warm_up_reaches_temperature_last_without_any_edit():
    calls = []
    fusing = backend({"sample": spy("sample", calls)})
    fusing.fuses = (*ps.Backend.fuses, "temperature_last")
    ps.select("cpu", backend=fusing, verify=False).warm_up(48, torch.float16)
    with_rule = [call for call in calls if "temperature_last" in (call["state"].stages or {})]
    assert {"mask" in call or call["state"].seen is not None for call in with_rule} == {True, False}
