"""Steps from hidden states beside steps from the whole product's logits, in every setting."""

import dataclasses

import torch

import portable_sampling as ps

P = ps.SamplingParams


def every_setting(vocab_size, likely):
    """`likely` are some tokens that the model favours, so that what is done to them changes the draw."""
    return {
        "greedy": P(temperature=0),
        "temperature": P(temperature=0.8),
        "hot": P(temperature=2.5),
        "min-p": P(min_p=0.05),
        "top-k": P(top_k=40),
        "large top-k": P(top_k=vocab_size // 2),
        "top-k and top-p": P(temperature=0.7, top_k=50, top_p=0.9),
        "top-p": P(temperature=0.8, top_p=0.9),
        "wide top-p": P(temperature=1.4, top_p=0.98),
        "min-p and top-p": P(min_p=0.02, top_p=0.8),
        "top-p over top-k": P(top_k=20, min_p=0.2, top_p=0.7, top_p_over="top_k"),
        "top-p over all": P(top_k=20, top_p=0.7, top_p_over="all"),
        "temperature last": P(temperature=1.8, top_p=0.8, temperature_last=True),
        "penalties": P(top_p=0.9, repetition_penalty=1.5, frequency_penalty=0.4, presence_penalty=0.6),
        "rewards": P(top_k=10, repetition_penalty=0.5, presence_penalty=-6),
        "penalty window": P(temperature=0, presence_penalty=5, penalty_last_n=3),
        "bias": P(top_k=5, logit_bias={likely[0]: -8, vocab_size - 1: 25, 7: 18}),
        "allowed": P(allowed_token_ids=range(3, vocab_size, vocab_size // 40)),
        "many allowed": P(top_p=0.9, allowed_token_ids=range(1000)),
        "bans": P(temperature=0, min_tokens=50, stop_token_ids=likely[:3], bad_words=[[each] for each in likely[3:6]]),
        "DRY": P(temperature=0.5, dry_multiplier=4, dry_allowed_length=1),
        "n-grams": P(temperature=0, no_repeat_ngram_size=1),
        "top-n-sigma": P(temperature=2, top_n_sigma=1.5),
        "typical-p": P(typical_p=0.5),
        "typical-p after top-k": P(top_k=30, typical_p=0.5),
        "XTC after top-p": P(top_p=0.9, xtc_probability=1, xtc_threshold=0.05),
        "repetition stop": P(top_k=5, repetition_stop=(1, 4, 50)),
    }


class Twins:
    """Two samplers with the same requests. One gets hidden states, and the other the float64 product in float32."""

    def __init__(self, ops, layer, settings, prompt, **options):
        self.layer, self.names, self._weight = layer, list(settings), layer.weight.detach().double()
        self.samplers = [ps.Sampler(ops, len(layer.weight), len(settings), 256, **options) for _ in range(2)]
        for sampler in self.samplers:
            seeded = (dataclasses.replace(params, seed=seed) for seed, params in enumerate(settings.values()))
            self.slots = torch.tensor([sampler.add(prompt, params) for params in seeded])

    def step(self, hidden, slots=None, **arguments):
        """Both outputs, once their tokens have been found equal."""
        slots, bias = self.slots if slots is None else slots, self.layer.bias
        logits = ((hidden.double() @ self._weight.T).float() + (0 if bias is None else bias)) * self.layer.scale
        got = self.samplers[0].step(hidden, slots, head=self.layer, **arguments)
        wanted = self.samplers[1].step(logits, slots, **arguments)
        differ = (got.tokens != wanted.tokens).any(1).nonzero().flatten().tolist()
        assert not differ, [self.names[request] for request in differ]
        return got, wanted
