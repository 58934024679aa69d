"""Text that SmolLM2 writes through our `Sampler`, for the engines' watermark detectors."""

import functools

import torch
import transformers

import portable_sampling as ps

#: "Once upon a time, there was a"
PROMPT = [6403, 1980, 253, 655, 28, 665, 436, 253]
LENGTH = 40


@functools.cache
def _model():
    return transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)


@functools.cache
@torch.inference_mode()
def text_of(watermark, drafts=None):
    """The output's tokens. With `drafts`, each step verifies one draft, by its "tokens" or with its "logits".

    The draft model is the same model with noise on its logits.
    """
    model, ops, generator = _model(), ps.select("cpu", backend="eager"), torch.Generator().manual_seed(0)
    sampler = ps.Sampler(ops, model.config.vocab_size, 1, 64, max_drafts=1, watermark=watermark)
    slot = sampler.add(PROMPT, ps.SamplingParams(temperature=1.0, top_k=100, seed=1))
    text, cache, runs = list(PROMPT), transformers.DynamicCache(), set()

    def logits_after(tokens):
        if (extra := cache.get_seq_length() - (len(tokens) - 1)) > 0:
            cache.crop(-extra)
        return model(torch.tensor([tokens[cache.get_seq_length() :]]), past_key_values=cache).logits[:, -1]

    while len(text) < len(PROMPT) + LENGTH:
        logits, drafting = logits_after(text), {}
        if drafts is not None:
            guess, state = logits + torch.randn(logits.shape, generator=generator), sampler.state
            rows = torch.tensor([slot]), state.temperature, state.seeds, torch.tensor([len(text)])
            draft = ops.gumbel_sample(guess, *rows, drafting=True, marks=sampler.draft_marks([slot]))
            logits = torch.cat((logits, logits_after([*text, draft.item()])))
            drafting = {"drafts": draft[None], "row_starts": torch.tensor([0, 2])}
            drafting |= {"draft_logits": guess[None]} if drafts == "logits" else {}
        out = sampler.step(logits, [slot] * len(logits), **drafting)
        runs.add(count := out.num_tokens.item())
        text += out.tokens[0, :count].tolist()
    assert runs == ({1} if drafts is None else {1, 2}), "some drafts must be accepted, and some rejected"
    return text[len(PROMPT) :]
