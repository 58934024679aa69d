"""An OpenAI-compatible server as a Python object, for running the audit many times. It shares no code with the audit.

Its model is a random bigram table, rounded as bfloat16 logits are, so that it has ties.
"""

import functools
import threading

import numpy as np

from portable_sampling_conformance.audit.check import Session
from portable_sampling_conformance.audit.connection import Refused
from portable_sampling_conformance.audit.runner import CHECKS, most_requests, run_check
from portable_sampling_conformance.audit.server import LENGTH, Server
from portable_sampling_conformance.reports.report import FALSE_ALARM

VOCAB, END = 48, 0
TEXTS = ["<end>", *(f" w{number}x" for number in range(1, VOCAB))]
ORDERS = {
    "vLLM": ("temperature", "min_p", "top_k", "top_p"),
    "transformers": ("temperature", "top_k", "top_p", "min_p"),
    "SGLang": ("temperature", "top_p", "top_k", "min_p"),
    "llama.cpp": ("top_k", "top_p", "min_p", "temperature"),
}
#: For each check, what a faulty server leaves out.
FAULTS = {
    "later-tokens": {"later sampling"},
    "later-tokens-unscored": {"unscored sampling"},
    "greedy": {"temperature"},
    "temperature": {"temperature"},
    "top-k": {"top_k"},
    "top-p": {"top_p"},
    "min-p": {"min_p"},
    "all-cuts": {"temperature", "top_k", "top_p", "min_p"},
    "presence-penalty": {"presence_penalty"},
    "frequency-penalty": {"frequency_penalty"},
    "repetition-penalty": {"repetition_penalty"},
    "logit-bias": {"small biases"},
    "logit-ban": {"small biases"},
    "seed": {"seed"},
    "seed-in-a-crowd": {"seed"},
    "n": {"own samples"},
    "stop": {"stop"},
    "max-tokens": {"max_tokens"},
    "min-tokens": {"min_tokens"},
}
# These faults strike a whole completion, and the others a token.
_WHOLE = {"unscored sampling", "own samples", "stop", "max_tokens", "min_tokens"}


@functools.cache
def bigrams(scale):
    random = np.random.default_rng(0)
    logits = 12 + scale * (1.5 * random.standard_normal((VOCAB, VOCAB)) + 1.5 * random.standard_normal(VOCAB))
    logits[:, END] = 0
    return np.round(logits * 16) / 16


def log_softmax(logits):
    return logits - logits.max() - np.log(np.exp(logits - logits.max()).sum())


@functools.lru_cache(maxsize=4096)
def all_shaped(row, steps):
    """The model has few rows, so this and `scored` take a row as bytes and remember their results."""
    return functools.reduce(lambda logits, step: shaped(logits, *step), steps, np.frombuffer(row))


@functools.lru_cache(maxsize=4096)
def scored(row, count):
    """Every token's log-probability, and the most likely tokens."""
    logprobs = log_softmax(np.frombuffer(row))
    best = np.argsort(-logprobs, kind="stable")[:count].tolist()
    return logprobs.tolist(), {TEXTS[at]: float(logprobs[at]) for at in best}


def shaped(logits, step, value):
    if step == "temperature":
        return logits / max(value, 1e-6)
    if step == "top_k":
        return np.where(logits >= np.sort(logits)[-value], logits, -np.inf) if value > 0 else logits
    if step == "min_p":
        return np.where(logits >= logits.max() + np.log(value), logits, -np.inf) if value else logits
    if value >= 1:
        return logits
    order = np.argsort(-logits, kind="stable")
    ahead = np.cumsum(sorted_p := np.exp(log_softmax(logits))[order]) - sorted_p
    return np.where(np.isin(np.arange(VOCAB), order[ahead < value]), logits, -np.inf)


def without(body, names):
    return {name: value for name, value in body.items() if name not in names} if names else body


class Simulated:
    """`fault` strikes with probability `share`. `rewrite` changes each request first, and may refuse it."""

    def __init__(self, seed=0, *, order="vLLM", fault=(), share=1.0, rewrite=dict, **model):
        self.random, self.lock = np.random.default_rng(seed), threading.Lock()
        self.order, self.fault, self.share, self.rewrite = ORDERS[order], set(fault), share, rewrite
        self.table, self.noise = bigrams(model.get("scale", 1)), model.get("noise", 0)
        self.reports_processed = model.get("processed", False)

    def redacted(self, text):
        return text

    def post(self, path, body):
        body = self.rewrite(body)
        if any(int(token) >= VOCAB for token in body.get("logit_bias", ())):
            raise Refused("a token id is outside the vocabulary")
        with self.lock:
            choices = []
            for number in range(body.get("n", 1)):
                whole = self.strikes() & _WHOLE
                choices.append(choices[0] if number and "own samples" in whole else self.choice(body, number, whole))
        return {"choices": choices, "usage": {"completion_tokens": sum(choice["length"] for choice in choices)}}

    def strikes(self):
        return self.fault if self.fault and self.random.random() < self.share else set()

    def choice(self, body, number, whole):
        body = without(body, whole)
        seeded = np.random.default_rng([body["seed"], number]) if "seed" in body else self.random
        previous, tokens, entries, text, finish = len(body["prompt"]) % VOCAB, [], [], "", "length"
        while finish == "length" and len(tokens) < body.get("max_tokens", 20):
            raw, left_out = self.table[previous], self.strikes() - _WHOLE
            raw = raw + self.noise * self.random.standard_normal(VOCAB) if self.noise else raw
            logits = self.processed(raw, tokens, without(body, left_out), left_out)
            noise = seeded.gumbel(size=VOCAB)
            noise = self.random.gumbel(size=VOCAB) if "seed" in left_out else noise
            is_greedy = "later sampling" in left_out or ("unscored sampling" in whole and "logprobs" not in body)
            tokens.append(previous := int((logits if is_greedy and tokens else logits + noise).argmax()))
            entries.append(logits if self.reports_processed else raw)
            text += TEXTS[previous] * (previous != END)
            if found := [text.find(stop) for stop in body.get("stop", ()) if stop in text]:
                text = text[: min(found)]
            finish = "stop" if found or previous == END else "length"
        logprobs = self.logprobs(tokens, entries, body["logprobs"]) if "logprobs" in body else None
        return {"text": text, "finish_reason": finish, "logprobs": logprobs, "length": len(tokens)}

    def processed(self, raw, tokens, body, left_out):
        logits, frequency, presence = raw.copy(), body.get("frequency_penalty", 0), body.get("presence_penalty", 0)
        for token, bias in body.get("logit_bias", {}).items():
            logits[int(token)] += bias * (bias == 100 or "small biases" not in left_out)
        if (penalty := body.get("repetition_penalty", 1)) != 1:
            logits[tokens] = np.where(logits > 0, logits / penalty, logits * penalty)[tokens]
        if tokens and (frequency or presence):
            counts = np.bincount(tokens, minlength=VOCAB)
            logits -= frequency * counts + presence * (counts > 0)
        if len(tokens) < body.get("min_tokens", 0):
            logits[END] = -np.inf
        return all_shaped(logits.tobytes(), tuple([(step, body[step]) for step in self.order if step in body]))

    def logprobs(self, tokens, rows, count):
        scores = (scored(row.tobytes(), count) for row in rows)
        tops = [best | {TEXTS[token]: every[token]} for token, (every, best) in zip(tokens, scores, strict=True)]
        values = [top[TEXTS[token]] for token, top in zip(tokens, tops, strict=True)]
        return {"tokens": [TEXTS[token] for token in tokens], "token_logprobs": values, "top_logprobs": tops}


class InOrder(Server):
    """Sends no requests side by side, so that a simulation repeats exactly."""

    def complete_all(self, requests):
        return [self.complete(prompt, **body) for prompt, body in requests]


def finding(name, simulated, draws=1024, false_alarm=FALSE_ALARM / len(CHECKS)):  # noqa: B008
    server = InOrder(simulated, "simulated", False, 8, most_requests([CHECKS[name]], draws))
    server.negotiate()
    return run_check(CHECKS[name], Session(server, draws // LENGTH, false_alarm))
