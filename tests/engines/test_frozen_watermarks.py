"""Answers that the watermark code of vLLM 0.35.0 and SGLang 1.0.1 gave. These tests need neither engine.

If one fails, that engine's detector no longer finds our mark. Never update the numbers from our own code.
"""

import pytest
import torch

import portable_sampling as ps
from portable_sampling.ops.marks import SGLANG, VLLM, mark_of, marked_uniform

KEY, TEXT = 0xFEDC_BA98_7654_3210, [11, 4999, 0, 257, 3, 1024]
LOGITS = (torch.arange(5003) % 7)[None] / 2
#: The tokens that follow `TEXT` at a temperature of 0.5. They come from vLLM's `GumbelWatermarker._sample_watermarked`
#: and from SGLang's `select_watermark_tokens_torch`.
TOKENS = {
    "vllm": (ps.Watermark("vllm", KEY), [3002, 1658, 47, 3702, 2540, 1714]),
    "vllm, two blocks": (ps.Watermark("vllm", KEY, context_width=6), [4906, 4654, 3842, 3190, 4807, 348]),
    "vllm, key A": (ps.Watermark("vllm", KEY, second_key_share=0), [734, 3015, 3806, 3877, 951, 4052]),
    "vllm, key B": (ps.Watermark("vllm", KEY, second_key_share=1), [3562, 2154, 3631, 2876, 2092, 3546]),
    "sglang": (ps.Watermark("sglang", KEY), [4078, 2007, 243, 1161, 3730, 713]),
    "sglang, short text": (ps.Watermark("sglang", KEY, context_width=8), [2651, 3737, 1455, 3259, 4871, 4737]),
    "sglang, two keys": (
        ps.Watermark("sglang", KEY, second_key=0x1234ABCD, second_key_share=0.75),
        [3270, 2134, 2281, 2001, 2218, 762],
    ),
}


@pytest.mark.parametrize("backend", ["reference", "eager", "cpu"])
@pytest.mark.parametrize("name", TOKENS)
def test_a_sampler_draws_the_engines_tokens(backend, name):
    watermark, wanted = TOKENS[name]
    sampler = ps.Sampler(ps.select("cpu", backend=backend), LOGITS.shape[1], 1, 16, watermark=watermark)
    in_prompt = 0 if name.startswith("vllm") else len(TEXT)  # vLLM's contexts must lie in the output.
    slot = sampler.add(TEXT[:in_prompt] or [1], ps.SamplingParams(temperature=0.5))
    sampler.append(slot, TEXT[in_prompt:])
    assert [sampler.step(LOGITS, [slot]).tokens.item() for _ in wanted] == wanted


def test_the_noise_is_the_engines():
    """The numbers come from vLLM's `PhiloxPRF.uniform`, in float32, and from SGLang's `_watermark_hash32_torch`."""
    tokens = torch.tensor([0, 5, 151_935])
    vllm, sglang = (marked_uniform(torch.tensor(mark_of(scheme, KEY, TEXT[-4:])), tokens) for scheme in (VLLM, SGLANG))
    assert vllm.tolist() == pytest.approx([0.23539797961711884, 0.671139121055603, 0.9798049926757812], abs=2**-24)
    assert (sglang * 2**32 - 0.5).tolist() == [3888850731, 257852459, 2519619728]
