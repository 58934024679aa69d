"""Our marked draws, compared with vLLM's own code and read by its own detectors. No engine starts here."""

import functools
import importlib.util
import math
from types import SimpleNamespace

import pytest
import torch
from marked_text import text_of
from mended_interpreter import mend_interpreter

import portable_sampling as ps

pytestmark = pytest.mark.engine("vllm")

if importlib.util.find_spec("vllm"):  # Without it, the marker fails each test that is selected.
    import vllm_on_cpu  # isort: skip

    from vllm.config import VllmConfig
    from vllm.config.watermarking import WatermarkConfig
    from vllm.v1.watermarking import create_watermarker
    from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler
    from vllm.v1.watermarking.gumbel import DualKeyGumbelWatermarkDetector, GumbelWatermarkDetector
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

    from portable_sampling.engines.vllm import launchers, takeover
    from portable_sampling.engines.vllm.watermark import watermark_of

KEY, VOCAB = 2**63 + 987654321, 300
CONFIGS = {
    "default": {},
    "no search": {"context_width": 2, "deduplicate_contexts": "none"},
    "in the prompt too": {"context_width": 2, "deduplicate_contexts": "all"},
    "short history": {"context_width": 2, "deduplicate_contexts_max_history": 3},
    "wide, whole history": {"context_width": 6, "deduplicate_contexts_max_history": None},
    "two keys": {"context_width": 3, "algorithm": "dual_key_gumbel", "alpha": 0.25},
}


def vllms_sampler(config, text, prompt_length):
    """Just enough of a `GPUWatermarkSampler` to find the contexts of one request."""
    sampler = object.__new__(GPUWatermarkSampler)
    tables = {"all_token_ids": [text], "prompt_len": [prompt_length], "total_len": [len(text)]}
    sampler.req_states = SimpleNamespace(**{k: SimpleNamespace(gpu=torch.tensor(v)) for k, v in tables.items()})
    sampler.watermarker, sampler.deduplicate_contexts = create_watermarker(config), config.deduplicate_contexts
    sampler.deduplicate_contexts_max_history = config.deduplicate_contexts_max_history
    return sampler


@pytest.mark.parametrize("name", CONFIGS)
def test_our_sampler_marks_the_rows_and_draws_the_tokens_that_vllm_does(name):
    """Few tokens are likely, so contexts repeat. A row that vLLM does not mark must get the seed's own token."""
    config, ops = WatermarkConfig(key=KEY, **CONFIGS[name]), ps.select("cpu", backend="eager")
    prompt, zero, kinds = [5, 5, 6, 6, 5], torch.zeros(1, dtype=torch.int64), []
    sampler = ps.Sampler(ops, VOCAB, 1, 200, watermark=watermark_of(config))
    slots, text = [sampler.add(prompt, ps.SamplingParams(temperature=0.8, seed=3))], list(prompt)
    for logits in torch.randn(150, 1, VOCAB, generator=torch.Generator().manual_seed(0)):
        logits[0, 5:7] += 6
        token, theirs = sampler.step(logits, slots).tokens.item(), vllms_sampler(config, text, len(prompt))
        contexts = theirs._get_contexts(zero)
        is_repeat = config.deduplicate_contexts != "none" and theirs._get_repeated_contexts(zero, contexts)
        if contexts.min() < 0 or is_repeat:
            wanted = {"none": ops.gumbel_sample(logits, zero, torch.tensor([0.8]), zero + 3, zero + len(text))}
        else:
            both = theirs.watermarker
            keys = {"a": both.draft_watermarker, "b": both.target_watermarker} if name == "two keys" else {"a": both}
            wanted = {key: own._sample_watermarked(logits / 0.8, contexts).token_ids for key, own in keys.items()}
        kinds.append("".join(key for key, own in wanted.items() if own.item() == token))
        text.append(token)
    assert all(kinds) and sum("a" in kind for kind in kinds) > 20
    assert (kinds.count("none") > config.context_width) == (name != "no search")
    if name == "two keys":
        assert 0.1 < kinds.count("b") / (kinds.count("a") + kinds.count("b")) < 0.4


def test_a_rejected_draft_and_a_bonus_get_the_tokens_of_vllms_kernel(monkeypatch):
    """Each draft is either certain to be accepted or banned, so the two verifiers' own random numbers do not count."""
    vllm_on_cpu.prepare()
    libdevice = mend_interpreter(functools.partial(monkeypatch.setattr, raising=False))
    monkeypatch.setattr(rejection_sampler_utils, "tldevice", libdevice)
    count, generator = 12, torch.Generator().manual_seed(0)
    logits, drafted = torch.randn(2, count, 3, VOCAB, generator=generator)
    logits[..., 1], logits[..., 2], drafted[..., 2] = -math.inf, 2.0, -9.0
    inputs = torch.tensor([[0, 1, 1], [0, 2, 1], [0, 2, 2]]).repeat(count // 3, 1).flatten().int()
    slots, steps = torch.arange(count), torch.arange(3).repeat(count)
    cache = SimpleNamespace(values=drafted[:, :2].contiguous(), row_mapping=None)
    rows = 3 * torch.arange(count + 1).int(), steps, slots, slots.repeat_interleave(3), steps.int()
    given = logits.flatten(0, 1), cache, inputs, *rows, torch.ones(count), slots, 2
    marks = {"contexts": torch.randint(VOCAB, (3 * count, 5), generator=generator), "watermark_key": KEY}
    marks |= {"watermarking": slots != 0, "watermarking_skip_mask": rows[3] == 1}
    stock = (launchers.replaced["rejection_sample"] or [rejection_sampler_utils.rejection_sample])[0]
    (ours, counts), (theirs, their_counts) = launchers.rejection_sample(*given, **marks), stock(*given, **marks)
    assert counts.tolist() == their_counts.tolist() == [1, 2, 3] * (count // 3)
    assert ours[slots, counts - 1][2:].tolist() == theirs[slots, counts - 1][2:].tolist()
    assert ours[:2].equal(launchers.rejection_sample(*given)[0][:2])


def test_vllm_still_refuses_a_watermark_with_a_custom_sampler_that_we_do_not_replace():
    """We hold that refusal back while the model loads. If it were lost, the engine would serve unmarked text."""

    class Config:
        watermark_config, speculative_config = WatermarkConfig(key=KEY), None
        _check_supports_watermarking = VllmConfig._check_supports_watermarking

    runner = SimpleNamespace(vllm_config=Config(), sampler=object())
    runner.load_model = lambda: runner.vllm_config._check_supports_watermarking(custom_sampler=True)
    wrapper = SimpleNamespace(worker=SimpleNamespace(model_runner=runner, compile_or_warm_up_model=lambda: None))
    takeover.watch_worker(wrapper)
    with pytest.raises(ValueError, match="custom samplers are not supported"):
        runner.load_model()
    assert wrapper.portable_sampling_problem  # So the load had ended, and we had looked at the runner.
    assert Config._check_supports_watermarking is VllmConfig._check_supports_watermarking


@pytest.mark.parametrize("drafts", [None, "tokens", "logits"])
def test_vllms_detectors_find_our_samplers_mark_in_a_real_models_text(drafts):
    two_keys = drafts == "logits"  # About half of the tokens are then accepted drafts, so the keys weigh the same.
    detector = functools.partial(DualKeyGumbelWatermarkDetector, alpha=0.5) if two_keys else GumbelWatermarkDetector
    marked = text_of(ps.Watermark("vllm", KEY, second_key_share=0.1 if two_keys else None), drafts)
    found, *others = detector(KEY).detect(marked), detector(KEY + 1).detect(marked), detector(KEY).detect(text_of(None))
    print(f"marked: {found}\nanother key: {others[0]}\nunmarked: {others[1]}")
    assert found.p_value < 1e-6 and not any(other.is_watermarked for other in others)
