"""A stage that a backend does not fuse is still applied, before that backend's own draw."""

import dataclasses
import functools
import sys

import pytest
import torch
from decode_interpreter import in_interpreter
from own_stages import NoEcho, decode, sampler_with

import portable_sampling as ps
from portable_sampling.ops import OPS, examples
from portable_sampling.stages.call import SampleCall
from portable_sampling.stages.table import NOT_STANDARD, RULES, STAGES

EAGER = ps.select("cpu", backend="eager")
REFERENCE = ps.select("cpu", backend="reference")


class Vendor(ps.Backend):
    """A third party's `sample`, which notes its calls."""

    name = "vendor"

    def __init__(self, **attributes):
        vars(self).update(attributes, calls=[])

    def implementations(self, device):
        @functools.wraps(OPS["sample"].reference)
        def sample(**given):
            self.calls.append(given)
            return REFERENCE.sample(**given)

        return {"sample": sample}


def example(*stages, dtype=torch.bfloat16):
    given = examples.arguments(OPS["sample"], examples.batch(304), examples.Variant(dtype), torch.device("cpu"))
    return given | {"state": dataclasses.replace(given["state"], stages={s.name: s.example(304) for s in stages})}


def tokens_with_every_stage(ops, steps=3):
    """Through a `Sampler`: each rule decides some request's tokens, and so does a user's."""
    sampler = sampler_with(ops, *(stage.name for stage in RULES), NoEcho())
    settings = [
        {"temperature": 9.0, "top_p": 0.4, "temperature_last": True, "extra": {"no_echo": 4}},
        {"temperature": 0.0, "logit_bias": {5: 30.0}, "no_repeat_ngram_size": 2},
        {"temperature": 0.0, "logit_bias": {5: 30.0}, "dry_multiplier": 50.0},
        {"xtc_probability": 1.0, "xtc_threshold": 0.02, "top_k": 5},
    ]
    slots = [sampler.add([5, 5, 5], ps.SamplingParams(seed=seed, **own)) for seed, own in enumerate(settings)]
    return decode(sampler, slots, steps)


def test_the_stages_decide_those_tokens():
    plain = sampler_with(EAGER)
    settings = [{"temperature": 9.0, "top_p": 0.4}, *[{"temperature": 0, "logit_bias": {5: 30.0}}] * 2, {"top_k": 5}]
    slots = [plain.add([5, 5, 5], ps.SamplingParams(seed=seed, **own)) for seed, own in enumerate(settings)]
    assert all(map(list.__ne__, decode(plain, slots, 3), tokens_with_every_stage(REFERENCE)))


def test_a_third_partys_backend_draws_after_stages_that_it_never_heard_of():
    vendor = Vendor()
    ops = ps.select("cpu", backend=vendor, verify=False)
    assert tokens_with_every_stage(ops) == tokens_with_every_stage(REFERENCE)
    assert len(vendor.calls) == 3 and all(call["state"].stages is None for call in vendor.calls)


@pytest.mark.long
def test_the_triton_backends_do_in_the_interpreter():
    wanted = tokens_with_every_stage(REFERENCE)
    assert in_interpreter(__file__, "cuda", "ascend", "xpu").splitlines() == [str(wanted)] * 3


if __name__ == "__main__":
    for name in sys.argv[1:]:
        kernels = ps.select("cpu", backend=name, verify=False)
        assert kernels.providers["sample"] == name
        print(tokens_with_every_stage(kernels))


@pytest.mark.parametrize("unfused", STAGES, ids=str)
def test_the_backend_gets_exactly_the_stages_after_the_one_that_it_lacks(unfused):
    vendor = Vendor(fuses=[stage.name for stage in STAGES if stage is not unfused])
    ops, given = ps.select("cpu", backend=vendor, verify=True), example(*NOT_STANDARD)
    assert ops.providers["sample"] == "vendor" and f"single ops run before it for {unfused}" in ops.explain()
    before = given["logits"].clone()
    assert ops.sample(**given).tokens.equal(REFERENCE.sample(**given).tokens) and given["logits"].equal(before)
    rest = SampleCall.of(vendor.calls[-1])
    assert rest.logits.dtype == torch.float32
    assert [stage for stage in STAGES if stage.is_on(rest)] == list(STAGES[STAGES.index(unfused) + 1 :])


def test_a_kernel_that_fuses_only_the_cuts_needs_no_other_argument():
    calls = []

    def sample(logits, slots, positions, state):
        calls.append(state)
        return REFERENCE.sample(logits, slots, positions, state)

    vendor = Vendor(fuses=("min_p", "top_k_top_p"), implementations=lambda device: {"sample": sample})
    ops, given = ps.select("cpu", backend=vendor, verify=True), example()
    calls.clear()
    assert ops.sample(**given).tokens.equal(REFERENCE.sample(**given).tokens)
    assert len(calls) == 1 and calls[0].top_k is not None and calls[0].repetition is None
    assert "calls with drafts, marks, parents, row_starts" in ops.explain()


@pytest.mark.parametrize("backend", ["eager", "reference"])
@pytest.mark.slow
def test_stages_compile_both_traced_and_as_a_custom_op(backend):
    torch.compiler.reset()
    ops, given = ps.select("cpu", backend=backend), example(*NOT_STANDARD)
    compiled = torch.compile(lambda **given: ops.sample(**given).tokens, fullgraph=True, backend="eager")
    assert compiled(**given).equal(REFERENCE.sample(**given).tokens)
    assert not compiled(**given).equal(REFERENCE.sample(**example()).tokens)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"min_p": {}}, "names 'min_p', but takes only"),
        ({"temperature_last": {}}, r"\['cut_temperature'\] must be a tensor"),
        ({"temperature_last": {"cut_temperature": torch.ones(3)}}, "has R = 3"),
        ({"temperature_last": {"cut_temperature": torch.ones(4), "heat": 1}}, "has no 'heat'"),
        ({"temperature_last": {"cut_temperature": [1.0]}}, "must be a table or an int"),
        (["temperature_last"], "must map each stage's name"),
    ],
)
def test_bad_tables_are_refused(stages, message):
    given = example()
    with pytest.raises((TypeError, ValueError), match=message):
        EAGER.sample(**given | {"state": dataclasses.replace(given["state"], stages=stages)})


def test_the_default_and_our_backends_name_their_stages_literally():
    """So a stage that joins the table is fused by nobody until somebody says so."""
    from portable_sampling_backends import ascend, cpu, cuda, eager, xpu

    standard = ["mask", "logit_bias", "min_tokens", "penalties", "bad_words", "forced_tokens", "min_p", "top_k_top_p"]
    # A Triton backend can serve `sample` from torch or from an override. Its own kernels name their further stages.
    for backend in (ps.Backend, cuda.Cuda, ascend.Ascend, xpu.Xpu):
        assert list(backend.fuses) == standard
    on_the_history, cuts = (
        ["penalty_window", "dry", "no_repeat_ngram"],
        ["top_n_sigma", "top_p_over", "typical_p", "xtc"],
    )
    assert list(cpu.Cpu.fuses) == [*standard, "soft_cap", *on_the_history, *cuts, "temperature_last"]
    assert list(eager.Eager.fuses) == [*standard, "soft_cap", "top_p_over"]


def test_the_table_has_every_stages_settings_and_op():
    for stage in STAGES:
        assert stage.settings is None or issubclass(ps.SamplingParams, stage.settings)
    declared = {name: getattr(ps.Ops, name) for name in dir(ps.Ops) if name in OPS}
    assert declared == {name: op.reference for name, op in OPS.items()}
