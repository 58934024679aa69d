"""A tiny model, and the plain loop that decodes one request with it. The `Sampler` must match this loop exactly."""

import math
from dataclasses import dataclass, field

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


@dataclass
class Plain:
    tokens: list = field(default_factory=list)
    finish: ps.Finish = ps.Finish.NONE
    forced: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    kept: list = field(default_factory=list)
    routing: list = field(default_factory=list)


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
    return logits, stops


def decode(model, prompt, params, seed, markers, mode):
    """Everything that one request should get."""
    got, (start, end) = Plain(), markers
    if params.pooling:
        return Plain(finish=ps.Finish.STOP)
    block = None  # The tokens inside the open thinking block.
    for at, token in enumerate(prompt):
        if block is not None and ends_with(block := [*block, token], end):
            block = None
        elif ends_with(prompt[: at + 1], start):
            block = []

    while not got.finish:
        history = [*prompt, *got.tokens]
        raw, routing = (x[0] for x in model(torch.tensor(history[-1:]), torch.tensor([len(history) - 1])))
        logits, stops = edited(raw, prompt, got.tokens, params)
        spent = block is not None and params.thinking_budget is not None and len(block) >= params.thinking_budget
        if spent:
            begun = max(size for size in range(len(end)) if ends_with(block, end[:size]))
            logits = torch.where(torch.arange(VOCAB) == end[begun], 0.0, -math.inf)
        if logits.max() == -math.inf:
            got.finish = ps.Finish.ERROR
            break

        scores = (logits.double() - logits.max()) / (params.temperature or 1)
        if params.temperature:
            scores[~surviving(logits, params.temperature, params.top_k, params.top_p, params.min_p)] = -math.inf
            token, possible = draw(scores, seed, len(history), DRAW_STREAM), scores.isfinite().nonzero()[:, 0].tolist()
        else:
            possible = [token := int(scores.argmax())]
        got.tokens.append(token)
        got.forced.append(spent)
        got.logprobs.append((raw.double() if (params.logprobs_mode or mode) == "raw" else scores).log_softmax(0))
        got.kept.append(possible)
        got.routing.append(routing.tolist())

        if block is None:
            block = [] if ends_with([*history, token], start) else None
        elif ends_with(block := [*block, token], end):
            block = None
        late_enough = len(got.tokens) > params.min_tokens
        if token in stops or (late_enough and any(ends_with(got.tokens, stop) for stop in params.stop_sequences)):
            got.finish = ps.Finish.STOP
        elif len(got.tokens) == params.max_tokens or len(history) + 1 == MAX_LEN:
            got.finish = ps.Finish.LENGTH
    return got
