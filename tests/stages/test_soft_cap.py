"""A `Sampler` with a soft cap gives what one without gives for logits that have been capped already."""

import functools
import sys

import numpy as np
import pytest
import torch
from decode_interpreter import in_interpreter
from own_stages import TABLE, VOCAB, NoEcho
from preparing_backend import Preparing
from sharded_threads import on_shards, slices_between

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.stages.table import STAGES_BY_NAME
from portable_sampling_conformance.probes.graphs import capture

EAGER, REFERENCE = ps.select("cpu", backend="eager"), ps.select("cpu", backend="reference")
P = ps.SamplingParams
CAP = 3.0
REQUESTS = [
    {"temperature": 0, "frequency_penalty": 0.4, "logit_bias": {7: 1.5}, "logprob_token_ids": [3, 9]},
    {"top_k": 9, "top_p": 0.9, "min_tokens": 30, "stop_token_ids": [4]},
    {"temperature": 0.7, "min_p": 0.1, "dry_multiplier": 0.5, "dry_allowed_length": 1},
    {"top_n_sigma": 1.0, "typical_p": 0.8, "xtc_probability": 0.5, "temperature": 1.4, "temperature_last": True},
    {"top_p": 0.8},
]
OUTPUTS = {
    "none": {},
    "raw": {"max_logprobs": 3, "entropy": True},
    "processed": {"max_logprobs": 3, "logprobs_mode": "processed", "sampling_mask": True},
    "own stage": {"max_logprobs": 3, "logprobs_mode": "tempered", "stages": [NoEcho()]},
    "marked": {"max_logprobs": 3, "watermark": ps.Watermark("vllm", 7, second_key_share=0.3)},
}
DRAFTS = (None, "tree", "draft model")
FIELDS = ("tokens", "logprob_ids", "logprobs", "ranks", "named_logprobs", "entropy", "sampling_mask")


class Unaware(ps.Backend):
    """A third party's `sample`, from before there was a soft cap."""

    name = "unaware"

    def implementations(self, device):
        @functools.wraps(OPS["sample"].reference)
        def sample(**given):
            assert given["state"].stages is None
            return EAGER.sample(**given)

        return {"sample": sample}


def capped_by(ops, logits):
    ops.apply_soft_cap(copy := logits.float().clone(), torch.zeros(len(logits), dtype=torch.int64), torch.tensor([CAP]))
    return copy


def seated(ops, outputs, soft_cap):
    options = OUTPUTS[outputs] | {"max_logprob_token_ids": 2 * (outputs != "none")}
    sampler = ps.Sampler(ops, VOCAB, len(REQUESTS), 64, soft_cap=soft_cap, max_drafts=2, seed=1, **options)
    for number, own in enumerate(REQUESTS):
        if outputs == "none":
            own = own | {"logprob_token_ids": []}
        elif outputs == "own stage" and number == 1:
            own = own | {"extra": {"no_echo": 3}}
        sampler.add([5, 6, 5], P(**own, logprobs_mode="raw" if number % 2 == 0 else None))
    return sampler


def steps(ops, outputs, drafts, soft_cap, change=lambda logits: logits, count=3, wrap=lambda step: step):
    """Every result of a few steps. `change` is applied to the model's logits."""
    sampler, requests, results = seated(ops, outputs, soft_cap), torch.arange(len(REQUESTS)), []
    slots, step = requests.repeat_interleave(3 if drafts else 1), wrap(sampler.step)
    for _ in range(count):
        given, first = {}, TABLE[sampler.next_inputs(requests)[0]]
        draft_logits = torch.stack([first, TABLE[first.argmax(1)]], dim=1)
        if drafts:
            given = {"drafts": draft_logits.argmax(2), "row_starts": torch.arange(len(requests) + 1) * 3}
        if drafts == "tree":
            given["parents"] = torch.full((len(requests), 2), -1)
        logits = (2 * TABLE[sampler.next_inputs(slots, **given)[0]]).bfloat16()
        logits[:, 1], logits[:, 2] = -torch.inf, torch.finfo(logits.dtype).min
        if drafts == "draft model":
            given["draft_logits"] = draft_logits
        mask = torch.full((len(slots), 2), ~0x1100, dtype=torch.int32)
        out = step(change(logits), slots, mask=mask, **given)
        results.append({name: getattr(out, name).clone() for name in FIELDS if getattr(out, name) is not None})
    return results


def check(ops, outputs, drafts, count=3):
    wanted = steps(REFERENCE, outputs, drafts, None, functools.partial(capped_by, ops), count)
    torch.testing.assert_close(steps(ops, outputs, drafts, CAP, count=count), wanted, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("drafts", DRAFTS)
@pytest.mark.parametrize("outputs", OUTPUTS)
@pytest.mark.parametrize("backend", ["eager", "unaware", "cpu"])
def test_the_cap_comes_before_every_feature(backend, outputs, drafts):
    check(ps.select("cpu", backend=Unaware() if backend == "unaware" else backend, verify=False), outputs, drafts)


def test_the_cap_decides_those_tokens():
    capped, plain = (torch.cat([out["tokens"] for out in steps(EAGER, "none", None, cap)], 1) for cap in (CAP, None))
    assert (capped != plain).any(1).all()


@pytest.mark.long
def test_the_triton_backends_do_the_same_in_the_interpreter():
    assert in_interpreter(__file__, "cuda", "ascend", "xpu").split() == ["cuda", "ascend", "xpu"]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for outputs, drafts in zip(OUTPUTS, (None, "tree", "draft model", None, "draft model"), strict=True):
            check(ps.select("cpu", backend=name, verify=False), outputs, drafts, count=1)
        print(name)


@pytest.mark.parametrize("outputs", ["none", "raw"])
def test_the_ranks_of_a_sharded_sampler_cap_their_rows(outputs):
    def on_a_rank(shard, cut):
        return [{name: x.tolist() for name, x in out.items()} for out in steps(shard, outputs, None, CAP, cut)]

    assert on_shards(EAGER, VOCAB, slices_between(0, 5, 30, 50), on_a_rank) == on_a_rank(EAGER, lambda logits: logits)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "reference"])
def test_a_compiled_step_keeps_the_cap(backend):
    torch.compiler.reset()
    ops, compiled = ps.select("cpu", backend=backend), functools.partial(torch.compile, fullgraph=True, backend="eager")
    torch.testing.assert_close(steps(ops, "raw", None, CAP, wrap=compiled), steps(ops, "raw", None, CAP))


def test_a_captured_step_keeps_the_cap():
    plain, recorded = (seated(EAGER, "raw", CAP) for _ in range(2))
    slots, logits = torch.arange(len(REQUESTS)), 2 * TABLE[: len(REQUESTS)]
    out, replay, _ = capture(lambda: recorded.step(logits, slots), EAGER.device)
    plain.step(logits, slots)  # On a CPU, the capture itself takes a step.
    for _ in range(3):
        logits.copy_(2 * TABLE[plain.next_inputs(slots)[0]])
        replay()
        wanted = plain.step(logits, slots)
        torch.testing.assert_close((out.tokens, out.logprobs), (wanted.tokens, wanted.logprobs))


@pytest.mark.slow
@pytest.mark.parametrize("of_the_sampler", [True, False])
@pytest.mark.parametrize("outputs", ["none", "marked"])
def test_warm_up_makes_the_capped_calls(outputs, of_the_sampler):
    def draws():
        calls, backend.calls = backend.calls, []
        return {
            (name, given["logits"].dtype, "soft_cap" in (given["state"].stages or {}), given.get("marks") is not None)
            for name, _, given in calls
            if name.startswith("sample")
        }

    backend = Preparing()
    backend.fuses = tuple(STAGES_BY_NAME)
    ops = ps.select("cpu", backend=backend, verify=False)
    if of_the_sampler:
        seated(ops, outputs, CAP).warm_up(torch.bfloat16)
    else:
        ops.warm_up(VOCAB, torch.bfloat16, drafts=False, watermark=outputs == "marked", soft_cap=True)
    warmed = draws()
    steps(ops, outputs, None, CAP, count=1)
    (served,) = draws()
    assert served[2] and served in warmed
    assert not any(is_capped and dtype is torch.float32 for _, dtype, is_capped, _ in warmed)


@pytest.mark.slow
@pytest.mark.parametrize("of_the_sampler", [True, False])
def test_warm_up_makes_the_capped_calls_of_a_head(of_the_sampler):
    def capped_calls():
        calls, backend.calls = backend.calls, []
        capped = (call for call in calls if "state" in call[2] and "soft_cap" in (call[2]["state"].stages or {}))
        return {(name, given.get("weight", given["logits"]).dtype) for name, _, given in capped}

    backend = Preparing()
    backend.fuses = tuple(STAGES_BY_NAME)
    ops = ps.select("cpu", backend=backend, verify=False)
    layer, sampler = ps.OutputLayer(ops, torch.eye(VOCAB, 8).bfloat16()), ps.Sampler(ops, VOCAB, 1, 8, soft_cap=CAP)
    if of_the_sampler:
        sampler.warm_up(torch.bfloat16, head=layer)
    else:
        ops.warm_up(VOCAB, torch.bfloat16, drafts=False, head=True, soft_cap=True)
    assert capped_calls() >= {("screen_logits", torch.bfloat16), ("sample", torch.float32)}


def test_a_trainer_that_caps_its_logits_gets_the_samplers_logprobs():
    sampler = ps.Sampler(EAGER, VOCAB, 4, 8, soft_cap=CAP, max_logprobs=0, logprobs_mode="tempered")
    out = sampler.step(TABLE[:4], [sampler.add([1], P(temperature=0.7)) for _ in range(4)])
    capped = CAP * torch.tanh(TABLE[:4] / CAP)
    logprobs, _ = ps.replay_logprobs(capped, out.tokens[:, 0], temperature=0.7, ops=EAGER)
    torch.testing.assert_close(logprobs, out.logprobs[:, 0])


def test_a_backend_that_lacks_the_cap_gets_a_capped_copy():
    sampler = ps.Sampler(ops := ps.select("cpu", backend=Unaware()), VOCAB, 1, 8, soft_cap=CAP)
    sampler.step(TABLE[:1], [sampler.add([1], P())])
    capper = ops.providers["apply_soft_cap"]
    calls = ["copy the logits to float32 (torch)", f"apply_soft_cap ({capper})", "sample (unaware)"]
    assert sampler.explain().splitlines()[1:-1] == calls


def test_verification_notices_a_backend_that_only_claims_to_fuse_the_cap():
    def sample(logits, slots, positions, state):
        return EAGER.sample(logits, slots, positions, ps.SlotState(**state.tensors()))

    backend = Unaware()
    backend.fuses, backend.implementations = ("soft_cap",), lambda device: {"sample": sample}
    with pytest.warns(ps.FallbackWarning, match="sample of backend 'unaware' is not used"):
        ps.select("cpu", backend=backend)


def test_a_prompts_logprobs_are_capped():
    sampler, prompt = ps.Sampler(EAGER, VOCAB, 1, 8, soft_cap=CAP), [3, 9, 4, 4]
    logits = TABLE[prompt]
    _, logprobs, _ = sampler.prompt_logprobs(sampler.add(prompt, P()), logits, chunk_rows=2)
    wanted = (CAP * torch.tanh(TABLE[prompt].double() / CAP)).log_softmax(1)[range(3), prompt[1:]]
    torch.testing.assert_close(logprobs[:, 0], wanted.float())
    assert logits.equal(TABLE[prompt])


def test_a_step_from_hidden_states_is_capped():
    generator = torch.Generator().manual_seed(0)
    weight, hidden = torch.randn((2000, 32), generator=generator), torch.randn((5, 32), generator=generator)
    ops = ps.select("cpu")
    layer, tokens = ps.OutputLayer(ops, weight), []
    for inputs, head in ((hidden, layer), (layer(hidden), None)):
        sampler = ps.Sampler(ops, len(weight), 5, 8, soft_cap=CAP, seed=1)
        slots = [sampler.add([1], P(top_k=top_k, min_p=0.1)) for top_k in (0, 0, 0, 500, 20)]
        tokens.append(sampler.step(inputs, slots, head=head).tokens.tolist())
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize(("given", "cap"), [(30, 30.0), (np.float32(2.5), 2.5), (None, None), (0, None), (0.0, None)])
def test_the_cap_is_read_as_a_models_config_has_it(given, cap):
    stages = ps.Sampler(EAGER, VOCAB, 2, 8, soft_cap=given).state.stages
    assert (stages and stages["soft_cap"]["soft_cap"].tolist()) == (cap and [cap] * 2)


@pytest.mark.parametrize("given", [-30.0, float("nan"), float("inf"), 1e-4, 1e5, "30", True])
def test_a_bad_cap_is_refused(given):
    with pytest.raises((TypeError, ValueError), match=r"^soft_cap must be"):
        ps.Sampler(EAGER, VOCAB, 1, 8, soft_cap=given)


def test_the_cap_is_not_named_as_a_rule():
    with pytest.raises(ValueError, match=r"soft_cap=30\.0"):
        ps.Sampler(EAGER, VOCAB, 1, 8, stages=["soft_cap"])
