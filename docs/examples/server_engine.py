"""The decode loop of `server.py`: one thread that owns the model and the sampler."""

import dataclasses
import queue
from collections.abc import Callable
from typing import NamedTuple

import llguidance.hf
import llguidance.numpy
import torch
from smol_model import SmolModel
from tokenizers.decoders import DecodeStream

import portable_sampling as ps

SLOTS, MAX_LEN, MAX_LOGPROBS = 8, 256, 20
# Naming the built-in rules compiles them at start-up. Otherwise the first request that uses one would delay the others.
RULES = "penalty_window", "dry", "no_repeat_ngram", "top_n_sigma", "top_p_over", "typical_p", "xtc", "temperature_last"


class Piece(NamedTuple):
    """The new text and tokens of one choice. The first token of an echoed prompt has None for its log-probabilities."""

    index: int
    text: str
    tokens: tuple = ()
    logprobs: tuple = ()
    finish: ps.Finish = ps.Finish.NONE
    is_echo: bool = False


@dataclasses.dataclass
class Job:
    """One HTTP request. It has `n` choices for each of its prompts."""

    prompts: list
    params: ps.SamplingParams
    n: int
    stops: list
    keeps_stop: bool
    skips_special_tokens: bool
    echo: bool
    matcher: llguidance.LLMatcher | None
    #: The engine first calls it with None if it admits the job, or with the error if not. Then it sends each `Piece`.
    send: Callable
    aborted: bool = False

    @property
    def num_choices(self):
        return len(self.prompts) * self.n

    def params_of(self, index):
        """Give each choice a seed of its own, or they would all get the same text."""
        seed = None if self.params.seed is None else ps.derive_seed(self.params.seed, index)
        return dataclasses.replace(self.params, seed=seed)


class Choice:
    """Turns the tokens of one choice into text, and finds its stop strings."""

    def __init__(self, job, index, tokenizer):
        self.job, self.index, self.matcher = job, index, job.matcher and job.matcher.deep_copy()
        self.tokenizer = tokenizer.backend_tokenizer
        self.decoder = DecodeStream(skip_special_tokens=job.skips_special_tokens)
        self.text, self.num_sent, self.num_tokens = "", 0, 0
        self.undecoded = []  # The decoder holds these tokens back, because they end in the middle of a character.

    def read(self, delta):
        """Return the text that may be sent now, and whether a stop string ends it."""
        old_length = len(self.text)
        self.num_tokens += len(delta.tokens)
        self.decode(delta)
        is_stopped = self.num_tokens > self.job.params.min_tokens and self.cut_at_stop(old_length)
        # The end of the text may be the start of a stop string, so it waits for the next token.
        held = 0 if is_stopped or delta.finish else max(map(len, self.job.stops), default=1) - 1
        ready = self.text[self.num_sent : max(len(self.text) - held, 0)]
        self.num_sent += len(ready)
        return ready, is_stopped

    def decode(self, delta):
        hides_stop_token = delta.finish and isinstance(delta.request.stop_reason, int) and not self.job.keeps_stop
        for token in delta.tokens[:-1] if hides_stop_token else delta.tokens:
            text = self.decoder.step(self.tokenizer, token)
            self.text += text or ""
            self.undecoded = [] if text else [*self.undecoded, token]
        if delta.finish:
            self.text += self.tokenizer.decode(self.undecoded, self.job.skips_special_tokens)

    def cut_at_stop(self, old_length):
        """Cut the text at the first stop string that ends in its new part. Return whether there is one."""
        starts = {stop: self.text.find(stop, max(old_length - len(stop) + 1, 0)) for stop in self.job.stops}
        if found := [(start, start + len(stop)) for stop, start in starts.items() if start >= 0]:
            start, end = min(found, key=lambda span: span[1])
            self.text = self.text[: end if self.job.keeps_stop else start]
        return bool(found)


class Engine:
    def __init__(self):
        ops = ps.select()
        self.model = SmolModel(ops.device, SLOTS, MAX_LEN)
        self.tokenizer = self.model.tokenizer
        self.defaults = self.model.model.generation_config.to_dict()  # It names the end-of-text token.
        self.grammar_tokenizer = llguidance.hf.from_tokenizer(self.tokenizer)
        self.sampler = ps.Sampler(ops, self.model.vocab_size, SLOTS, MAX_LEN, max_logprobs=MAX_LOGPROBS, stages=RULES)
        self.sampler.warm_up(torch.float32)
        self.outputs, self.jobs = ps.OutputQueue(self.sampler), queue.SimpleQueue()
        self.running, self.steps = {}, 0

    def run(self):
        waiting = None
        while True:
            if waiting is None and not (self.running and self.jobs.empty()):
                waiting = self.jobs.get()
            if waiting is not None and waiting.num_choices <= self.sampler.num_free_slots:
                self.admit(waiting)
                waiting = None
            else:
                self.step()

    def admit(self, job):
        slots = []
        try:
            for number, prompt_ids in enumerate(job.prompts):
                slots.append(self.sampler.add(prompt_ids, job.params_of(number * job.n)))
        except (TypeError, ValueError) as error:  # A refused `add` changes nothing, so the other jobs go on.
            for slot in slots:
                self.sampler.remove(slot)
            job.send(error)
            return
        job.send(None)
        for number, slot in enumerate(slots):
            self.prefill(job, slot, range(number * job.n, (number + 1) * job.n))

    def prefill(self, job, slot, indices):
        """Run the model over one prompt, and start the choices with these indices from it."""
        prompt = torch.tensor(self.sampler.request(slot).prompt_ids, device=self.model.device)
        positions = torch.arange(len(prompt), device=self.model.device)
        hidden = self.model.hidden(prompt, positions, torch.full_like(prompt, slot))
        if job.echo:
            self.echo(job, slot, hidden, indices)
        self.running[self.sampler.request(slot)] = Choice(job, indices[0], self.tokenizer)
        for index in indices[1:]:
            child = self.sampler.fork(slot, job.params_of(index))
            self.model.copy(slot, child)
            self.running[self.sampler.request(child)] = Choice(job, index, self.tokenizer)

    def echo(self, job, slot, hidden, indices):
        prompt_ids, logprobs = self.sampler.request(slot).prompt_ids, []
        if job.params.logprobs is not None:
            scores = self.sampler.prompt_logprobs(slot, hidden, self.model.model.lm_head, k=job.params.logprobs)
            logprobs = [None] + [
                ps.TokenLogprobs(values[0], rank, dict(zip(ids[1:], values[1:], strict=True)), {})
                for ids, values, rank in zip(*(tensor.tolist() for tensor in scores), strict=True)
            ]
        for index in indices:
            job.send(Piece(index, self.tokenizer.decode(prompt_ids), prompt_ids, logprobs, is_echo=True))

    def step(self):
        """The forward pass needs no token on the host, so the host reads the previous step while the model runs."""
        requests = list(self.running)
        slots = [request.slot for request in requests]
        logits = self.model(*self.sampler.next_inputs(slots))
        while len(self.outputs):
            for delta in self.outputs.get():
                self.deliver(delta)
        for request in [request for request, choice in self.running.items() if choice.job.aborted]:
            self.release(request)
        self.outputs.put(self.sampler.step(logits, slots, **self.masks(requests)), requests)
        self.steps += 1

    def masks(self, requests):
        choices = {row: self.running[request] for row, request in enumerate(requests) if request in self.running}
        if not (matchers := {row: choice.matcher for row, choice in choices.items() if choice.matcher}):
            return {}
        mask = llguidance.numpy.allocate_token_bitmask(len(matchers), self.grammar_tokenizer.vocab_size)
        for index, matcher in enumerate(matchers.values()):
            llguidance.numpy.fill_next_token_bitmask(matcher, mask, index)
        device = self.model.device
        return {"mask": torch.from_numpy(mask).to(device), "mask_rows": torch.tensor(list(matchers), device=device)}

    def deliver(self, delta):
        if (choice := self.running.get(delta.request)) is None:
            return
        if choice.matcher:
            choice.matcher.consume_tokens(list(delta.tokens))
        text, is_stopped = choice.read(delta)
        if is_stopped and not delta.finish:  # The last delta will follow, with `STOP`.
            self.sampler.finish(delta.request.slot, keep=choice.num_tokens)
        finish = ps.Finish.STOP if is_stopped and delta.finish else delta.finish
        choice.job.send(Piece(choice.index, text, delta.tokens, delta.logprobs, finish))
        if finish:
            self.release(delta.request)

    def release(self, request):
        self.sampler.remove(request.slot)
        del self.running[request]
