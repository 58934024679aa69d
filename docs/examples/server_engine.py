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


class Piece(NamedTuple):
    """What is new in one choice. The first token of an echoed prompt has None for its log-probabilities."""

    index: int
    text: str
    tokens: tuple = ()
    logprobs: tuple = ()
    finish: ps.Finish = ps.Finish.NONE
    is_echo: bool = False


@dataclasses.dataclass
class Job:
    """One HTTP request."""

    prompt_ids: list
    params: ps.SamplingParams
    n: int
    stops: list
    matcher: llguidance.LLMatcher | None
    echo: bool
    #: Gets None once the job is admitted, or the error that refuses it; and then each `Piece`.
    send: Callable
    aborted: bool = False


class Choice:
    """Turns one request's tokens into text, and finds its stop strings."""

    def __init__(self, job, index):
        self.job, self.index, self.matcher = job, index, job.matcher and job.matcher.deep_copy()
        self.decoder, self.unsent, self.num_tokens = DecodeStream(skip_special_tokens=True), "", 0

    def read(self, text, is_last):
        """The text that may be sent now, and whether a stop string ends it."""
        self.unsent += text
        found = [at for stop in self.job.stops if (at := self.unsent.find(stop)) >= 0]
        held = 0 if is_last else max(map(len, self.job.stops), default=1) - 1  # It may begin a stop string.
        end = min(found, default=max(len(self.unsent) - held, 0))
        ready, self.unsent = self.unsent[:end], "" if found else self.unsent[end:]
        return ready, bool(found)


class Engine:
    def __init__(self):
        ops = ps.select()
        self.model = SmolModel(ops.device, SLOTS, MAX_LEN)
        self.tokenizer = self.model.tokenizer
        self.grammar_tokenizer = llguidance.hf.from_tokenizer(self.tokenizer)
        self.sampler = ps.Sampler(ops, self.model.vocab_size, SLOTS, MAX_LEN, max_logprobs=MAX_LOGPROBS)
        self.sampler.warm_up(torch.float32)
        self.outputs, self.jobs = ps.OutputQueue(self.sampler), queue.SimpleQueue()
        self.running, self.steps = {}, 0

    def run(self):
        waiting = None
        while True:
            if waiting is None and not (self.running and self.jobs.empty()):
                waiting = self.jobs.get()
            if waiting is not None and waiting.n <= self.sampler.num_free_slots:
                self.admit(waiting)
                waiting = None
            else:
                self.step()

    def admit(self, job):
        try:
            slot = self.sampler.add(job.prompt_ids, job.params)
        except (TypeError, ValueError) as error:  # Nothing has changed, so the others go on.
            job.send(error)
            return
        job.send(None)
        prompt = torch.tensor(job.prompt_ids, device=self.model.device)
        positions = torch.arange(len(prompt), device=self.model.device)
        hidden = self.model.hidden(prompt, positions, torch.full_like(prompt, slot))
        if job.echo:
            self.echo(job, slot, hidden)
        self.running[self.sampler.request(slot)] = Choice(job, 0)
        for index in range(1, job.n):
            seed = None if job.params.seed is None else (job.params.seed + index) % 2**64
            child = self.sampler.fork(slot, dataclasses.replace(job.params, seed=seed))
            self.model.copy(slot, child)
            self.running[self.sampler.request(child)] = Choice(job, index)

    def echo(self, job, slot, hidden):
        logprobs = []
        if job.params.logprobs is not None:
            scores = self.sampler.prompt_logprobs(slot, hidden, self.model.model.lm_head, k=job.params.logprobs)
            logprobs = [None] + [
                ps.TokenLogprobs(values[0], rank, dict(zip(ids[1:], values[1:], strict=True)), {})
                for ids, values, rank in zip(*(tensor.tolist() for tensor in scores), strict=True)
            ]
        for index in range(job.n):
            job.send(Piece(index, self.tokenizer.decode(job.prompt_ids), job.prompt_ids, logprobs, is_echo=True))

    def step(self):
        """The forward pass needs no token on the host, so the last step is read while it runs."""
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
        choice.num_tokens += len(delta.tokens)
        new = [choice.decoder.step(self.tokenizer.backend_tokenizer, token) or "" for token in delta.tokens]
        text, is_stopped = choice.read("".join(new), is_last=bool(delta.finish))
        if is_stopped and not delta.finish:  # The last delta will follow, with `STOP`.
            self.sampler.finish(delta.request.slot, keep=choice.num_tokens)
        finish = ps.Finish.STOP if is_stopped and delta.finish else delta.finish
        choice.job.send(Piece(choice.index, text, delta.tokens, delta.logprobs, finish))
        if finish:
            self.release(delta.request)

    def release(self, request):
        self.sampler.remove(request.slot)
        del self.running[request]
