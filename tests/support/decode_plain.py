"""A tiny model, and the plain loop that decodes one request with it. The `Sampler` must match this loop exactly."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

import portable_sampling as ps
from portable_sampling.ops.cuts import surviving
from portable_sampling.ops.draw import draw
from portable_sampling.ops.stream import DRAW_STREAM

VOCAB, MAX_LEN = 9, 24


class TinyModel:
    """Logits depend on the last token and its position, so wrong inputs show as wrong tokens."""

    def __init__(self, seed, device="cpu"):
        generator = torch.Generator().manual_seed(seed)
        self.by_token = (2 * torch.randn(VOCAB, VOCAB, generator=generator)).to(device)
        self.by_position = torch.randn(MAX_LEN, VOCAB, generator=generator).to(device)

    def __call__(self, input_ids, positions):
        """Logits, and routing choices of shape [N, 2 layers, 1 expert]."""
        routing = torch.stack((input_ids, positions), dim=1)[..., None].to(torch.int16)
        return self.by_token[input_ids] + self.by_position[positions], routing

    @staticmethod
    def pooled(prompt):
        return torch.tensor([len(prompt), sum(prompt), 0.5], dtype=torch.bfloat16)


class Echo(ps.Stage):
    """Favours a token that depends on every token since the stage started, and on its position."""

    params = {"echo": 0.0}  # noqa: RUF012
    state = {"total": 0}  # noqa: RUF012

    def start(self, values, prompt_ids):
        return {"total": len(prompt_ids)}

    def apply(self, logits, rows):
        favoured = rows.state["total"].long() % logits.shape[1]
        logits.scatter_add_(1, favoured[:, None], rows.values["echo"][:, None])

    def advance(self, tokens, logits, rows):
        return {"total": rows.state["total"] + tokens + rows.positions}


class Made(NamedTuple):
    """One token. An appended one has nothing else."""

    token: int
    params: ps.SamplingParams | None = None
    forced: bool = False
    logprobs: torch.Tensor | None = None
    kept: list | None = None
    routing: tuple = ([-1], [-1])


@dataclass(frozen=True)
class Plain:
    """A request, with all that it will make if nobody changes it."""

    prompt: list
    params: ps.SamplingParams
    seed: int
    made: tuple = ()
    finish: ps.Finish = ps.Finish.NONE
    stop_reason: object = None
    #: How many tokens it had when `Echo` started.
    echo_from: int = 0

    @property
    def tokens(self):
        return [entry.token for entry in self.made]

    @property
    def forced(self):
        return [entry.forced for entry in self.made]

    @property
    def room(self):
        most = MAX_LEN if self.params.max_tokens is None else self.params.max_tokens
        return max(min(most, MAX_LEN - len(self.prompt)) - len(self.made), 0)


def ends_with(tokens, pattern):
    return not pattern or tuple(tokens[-len(pattern) :]) == tuple(pattern)


def edited(raw, prompt, output, params):
    logits = raw.clone()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if params.allowed_token_ids:
        logits[[token for token in range(VOCAB) if token not in params.allowed_token_ids]] = -math.inf
    stops = [*params.stop_token_ids, *(sequence[0] for sequence in params.stop_sequences if len(sequence) == 1)]
    others = [logits[token] for token in range(VOCAB) if token not in stops]
    if len(output) < params.min_tokens and max(others) > -math.inf:
        logits[stops] = -math.inf
    for token in {*prompt, *output}:
        logits[token] *= 1 / params.repetition_penalty if logits[token] > 0 else params.repetition_penalty
        logits[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty * (token in output)
    for *lead, last in params.bad_words:
        if ends_with(output, lead):
            logits[last] = -math.inf
    return logits


def open_block(plain, markers):
    """The tokens inside the open thinking block, or None."""
    (start, end, close), block, history = markers, None, [*plain.prompt, *plain.tokens]
    for at, token in enumerate(history):
        if block is not None:
            block.append(token)
        if block is not None and any(ends_with(block, marker) for marker in (end, *close)):
            block = None
        elif ends_with(history[: at + 1], start) and (block is None or at < len(plain.prompt)):
            block = []
    return block


def next_token(model, plain, markers, mode):
    """None if no token is left."""
    params, history, end = plain.params, [*plain.prompt, *plain.tokens], markers[1]
    raw, routing = (x[0] for x in model(torch.tensor(history[-1:]), torch.tensor([len(history) - 1])))
    logits, block = edited(raw, plain.prompt, plain.tokens, params), open_block(plain, markers)
    if params.extra:
        positions = range(len(plain.prompt) + plain.echo_from, len(history))
        logits[(len(plain.prompt) + sum(at + history[at] for at in positions)) % VOCAB] += params.extra["echo"]
    spent = block is not None and params.thinking_budget is not None and len(block) >= params.thinking_budget
    if spent:
        begun = max(size for size in range(len(end)) if ends_with(block, end[:size]))
        logits = torch.where(torch.arange(VOCAB) == end[begun], 0.0, -math.inf)
    if logits.max() == -math.inf:
        return None

    scores = tempered = (logits.double() - logits.max()) / (params.temperature or 1)
    if params.temperature:
        keep = surviving(logits, params.temperature, params.top_k, params.top_p, params.min_p)
        scores = tempered.masked_fill(~keep, -math.inf)
        token, possible = draw(scores, plain.seed, len(history), DRAW_STREAM), keep.nonzero()[:, 0].tolist()
    else:
        possible = [token := int(scores.argmax())]
    reported = {"raw": raw.double(), "tempered": tempered, "processed": scores}[params.logprobs_mode or mode]
    return Made(token, params, spent, reported.log_softmax(0), possible, tuple(routing.tolist()))


def stop_made(plain, markers):
    params, tokens = plain.params, plain.tokens
    if not params.stops_while_thinking and open_block(plain, markers):
        return None
    if tokens[-1] in params.stop_token_ids:
        return tokens[-1]
    late_enough = len(tokens) > params.min_tokens
    ended_on = [stop for stop in params.stop_sequences if ends_with(tokens, stop)]
    return ended_on[0] if any(late_enough or len(stop) == 1 for stop in ended_on) else None


def decode(model, plain, markers, mode):
    """The request, run to its end."""
    if plain.params.pooling and not plain.finish:
        return replace(plain, finish=ps.Finish.STOP)
    while not plain.finish:
        if not plain.room:
            return replace(plain, finish=ps.Finish.LENGTH)
        if (made := next_token(model, plain, markers, mode)) is None:
            return replace(plain, finish=ps.Finish.ERROR)
        plain = replace(plain, made=(*plain.made, made))
        if (reason := stop_made(plain, markers)) is not None:
            return replace(plain, finish=ps.Finish.STOP, stop_reason=reason)
    return plain
