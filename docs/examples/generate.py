"""Stream text from SmolLM2 for a batch of requests, each with parameters of its own, drawing from hidden states."""

import argparse
import dataclasses

import torch
from smol_model import SmolModel

import portable_sampling as ps

QUESTION = "Describe a lighthouse in two sentences."
PROMPT_ROOM = 64


def settings(tokenizer, max_tokens):
    """Each request's label and parameters."""
    words = [tokenizer.encode(word) for word in (" lighthouse", " light")]
    varied = {
        "greedy": ps.SamplingParams(temperature=0),
        "top-p": ps.SamplingParams(temperature=0.8, top_p=0.9, seed=1),
        "top-k, penalties": ps.SamplingParams(top_k=20, repetition_penalty=1.2, frequency_penalty=0.3, seed=2),
        "min-p, bad words": ps.SamplingParams(temperature=1.1, min_p=0.15, bad_words=words, seed=3),
    }
    common = {"max_tokens": max_tokens, "stop_token_ids": [tokenizer.eos_token_id]}
    return {label: dataclasses.replace(params, **common) for label, params in varied.items()}


def stream(model, layer, sampler, requests):
    """Yields deltas until every request has finished. Step n + 1 is launched before step n's tokens are read."""
    slots = torch.tensor([request.slot for request in requests], device=sampler.ops.device)
    with ps.OutputQueue(sampler) as outputs:
        while not all(request.finish for request in requests):
            hidden = model.hidden(*sampler.next_inputs(slots))
            outputs.put(sampler.step(hidden, slots, head=layer), requests)
            if len(outputs) > 1:
                yield from outputs.get()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="the default is this machine's accelerator, or else its CPU")
    parser.add_argument("--backend", help="the default is the best one for the device")
    parser.add_argument("--max-tokens", type=int, default=60)
    options = parser.parse_args()

    ops = ps.select(options.device, backend=options.backend)
    print(f"Sampling with {ops.providers['sample']} on {ops.device}.\n{QUESTION}\n", flush=True)
    max_len = PROMPT_ROOM + options.max_tokens
    model = SmolModel(ops.device, max_requests=4, max_len=max_len)
    layer = ps.OutputLayer(ops, model.model.lm_head)  # Steps then compute only the logits that can matter.
    sampler = ps.Sampler(ops, vocab_size=model.vocab_size, max_requests=4, max_len=max_len)

    prompt_ids, labels = model.chat(QUESTION), {}
    for label, params in settings(model.tokenizer, options.max_tokens).items():
        slot = sampler.add(prompt_ids, params)
        model.prefill(slot, prompt_ids)
        labels[sampler.request(slot)] = label

    def text_of(request):
        return model.tokenizer.decode(request.tokens, skip_special_tokens=True)

    shown = dict.fromkeys(labels, 0)
    for delta in stream(model, layer, sampler, list(labels)):
        request, text = delta.request, text_of(delta.request)
        end = len(text) if delta.finish else text.rfind(" ")  # A word, or a character, may take several tokens.
        if delta.finish or end - shown[request] >= 40:
            print(f"{labels[request]:>16} | {' '.join(text[shown[request] : end].split())}", flush=True)
            shown[request] = end

    for request, label in labels.items():
        print(f"\n{label} ({len(request.tokens)} tokens, {request.finish.name}):\n{text_of(request)}")
        sampler.remove(request.slot)


if __name__ == "__main__":
    main()
