"""Plain torch, as a careful engine writes it: whole-batch calls, no waits, and a sort only where top-p needs one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from portable_sampling import SamplingParams
from portable_sampling.ops.rows import BANNED

from ..routes import Route
from ..settings import SIDE_OUTPUTS
from ..workload import LENGTH, Workload
from . import Peer


def _scatter_is_dense(logits: Tensor) -> bool:
    """On a CPU, a scatter into 16-bit floats converts the whole tensor to float32 and back."""
    return logits.is_cpu and logits.dtype != torch.float32


def _scatter(logits: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    if not _scatter_is_dense(logits):
        return logits.scatter_(1, ids, values)
    return logits.view(torch.int16).scatter_(1, ids, values.view(torch.int16)).view(logits.dtype)


def masking(w: Workload) -> Callable[[Tensor], Tensor]:
    mask, bits = w.mask.view(torch.uint8), 1 << torch.arange(8, dtype=torch.uint8, device=w.device)
    return lambda logits: logits.masked_fill_((mask[..., None] & bits).flatten(1)[:, : w.vocab_size] == 0, BANNED)


def penalizing(w: Workload) -> Callable[[Tensor], Tensor]:
    """Only the tokens in the history are read and written. It does not count drafts."""
    ids = w.history[:, :LENGTH].long()
    counts, repetition, frequency, presence = w.counts, w.repetition[:, None], w.frequency[:, None], w.presence[:, None]

    def penalize(logits: Tensor) -> Tensor:
        values, count = logits.gather(1, ids), counts.gather(1, ids)
        values = torch.where(values > 0, values / repetition, values * repetition)
        return _scatter(logits, ids, (values - frequency * count - presence * (count > 0)).to(logits.dtype))

    return penalize


def processing(w: Workload) -> Callable[[], Tensor]:
    """The logits after the mask and the penalties: a float32 copy if there are any."""
    stages = [make(w) for name, make in (("mask", masking), ("repetition", penalizing)) if name in w.uses]

    def process() -> Tensor:
        logits = w.logits.to(torch.float32, copy=True) if stages else w.logits
        for stage in stages:
            stage(logits)
        return logits

    return process


def by_group(w: Workload, draws: list[Callable[[Tensor], Tensor]]) -> Callable[[], Tensor]:
    """One draw for each of the setting's kinds of request, on the rows of that kind."""
    process, kinds = processing(w), len(draws)

    def draw() -> Tensor:
        logits = process()
        if kinds == 1:
            return draws[0](logits)
        tokens = torch.empty(len(logits), dtype=torch.int64, device=w.device)
        for kind, draw_kind in enumerate(draws[: len(logits)]):
            tokens[kind::kinds] = draw_kind(logits[kind::kinds])
        return tokens

    return draw


def accepted_runs(sampled: Tensor, drafts: Tensor) -> tuple[Tensor, Tensor]:
    """Each request's draws, and how many of them stand."""
    runs = sampled.view(len(drafts), -1)
    return runs, (runs[:, :-1] == drafts).cumprod(dim=1).sum(dim=1) + 1


def logprobs_with(top_ids: Callable[[Tensor, int], Tensor], w: Workload) -> tuple[Tensor, Tensor, Tensor]:
    ids = torch.cat([w.tokens[:, None], top_ids(w.logits, w.k)], dim=1)
    logprobs = w.logits.log_softmax(dim=1, dtype=torch.float32).gather(1, ids)
    return ids, logprobs, (w.logits >= w.logits.gather(1, ids[:, :1])).sum(dim=1)


def _pick(weights: Tensor) -> Tensor:
    """By inverting the running sum, which needs one random number a row where `torch.multinomial` needs V."""
    sums = weights.cumsum(dim=1)
    return torch.searchsorted(sums, sums[:, -1:] * (1 - torch.rand_like(sums[:, :1]))).clamp_(max=sums.shape[1] - 1)


def _weights(p: SamplingParams, logits: Tensor) -> tuple[Tensor, Tensor | None]:
    """The probabilities that the cuts leave, and their ids if they are ranked."""
    ids = None
    if p.top_k:
        logits, ids = logits.topk(p.top_k)
    elif p.top_p < 1:
        logits, ids = logits.sort(descending=True)
    weights = (logits if p.temperature == 1 else logits.float() / p.temperature).softmax(dim=1, dtype=torch.float32)
    if p.min_p:
        weights.masked_fill_(weights < p.min_p * weights.amax(dim=1, keepdim=True), 0)
    if p.top_p < 1:
        weights.masked_fill_(weights.cumsum(dim=1) - weights >= p.top_p, 0)
    return weights, ids


def _draw(p: SamplingParams, logits: Tensor) -> Tensor:
    if p.temperature == 0:
        return logits.argmax(dim=1)
    weights, ids = _weights(p, logits)
    return (_pick(weights) if ids is None else ids.gather(1, _pick(weights))).flatten()


def _kept(w: Workload, weights: Tensor, ids: Tensor | None) -> Tensor:
    return weights > 0 if ids is None else torch.zeros_like(w.logits, dtype=torch.bool).scatter_(1, ids, weights > 0)


def _packing(w: Workload) -> Callable[[Tensor], Tensor]:
    def pack(kept: Tensor) -> Tensor:
        bits = torch.nn.functional.pad(kept, (0, -w.vocab_size % 32)).view(w.num_rows, -1, 8)
        return (bits * values).sum(dim=2, dtype=torch.uint8).view(torch.int32)

    values = 1 << torch.arange(8, dtype=torch.uint8, device=w.device)
    return pack


def _drawing_with_outputs(w: Workload) -> Callable[[], Tensor]:
    """A draw that computes the setting's side outputs from what it has at hand, and returns only the tokens."""
    params, mode, pack = w.params[0], w.setting.outputs.get("logprobs_mode"), _packing(w)

    def draw() -> Tensor:
        weights, ids = _weights(params, w.logits)
        places = _pick(weights)
        tokens = places if ids is None else ids.gather(1, places)
        if mode is None:
            pack(_kept(w, weights, ids))
        elif mode == "processed":
            probabilities = weights / weights.sum(dim=1, keepdim=True)
            probabilities.gather(1, places).log()
            torch.special.entr(probabilities).sum(dim=1)
        else:
            logprobs = (w.logits / params.temperature).log_softmax(dim=1, dtype=torch.float32)
            logprobs.gather(1, tokens)
            logprobs.exp().mul_(logprobs).sum(dim=1)
        return tokens.flatten()

    return draw


def _tempered(w: Workload) -> Tensor:
    return w.logits / w.row_temperature[:, None]


def _append(w: Workload, runs: Tensor) -> None:
    ids = runs.int()
    w.history.scatter_(1, w.lengths[:, None] + w.steps[: w.run_length], ids)
    w.counts.scatter_add_(1, runs, torch.ones_like(ids))
    w.lengths.add_(w.run_length)


def stepping(w: Workload, draw: Route) -> Route:
    """A draw, after which the tokens are recorded."""

    def step() -> Any:
        tokens = draw.call()
        _append(w, tokens[:, None])
        return tokens

    return Route(draw.name, step, ("history", "lengths", "counts"))


def _in_place(name: str, call: Callable[[], Any], *writes: str) -> Iterator[Route]:
    def without_result() -> None:
        call()

    yield Route(name, without_result, writes or ("logits",))


class Plain(Peer):
    name = "torch"
    rules = ("top-k-2000", *SIDE_OUTPUTS)

    def sample(self, w: Workload) -> Iterator[Route]:
        name = "sort" if any(p.top_p < 1 and not p.top_k for p in w.params) else "no sort"
        if w.setting.outputs:
            yield Route(name, _drawing_with_outputs(w))
        elif not w.case.drafts:
            yield Route(name, by_group(w, [partial(_draw, params) for params in w.params[: len(w.setting.params)]]))

    gumbel_sample = sample

    def step(self, w: Workload) -> Iterator[Route]:
        return (stepping(w, route) for route in self.sample(w))

    def post_update(self, w: Workload) -> Iterator[Route]:
        return _in_place("scatter", lambda: _append(w, w.runs), "history", "lengths", "counts")

    def bincount(self, w: Workload) -> Iterator[Route]:
        output = w.history[:, w.prompt_length : LENGTH]
        return _in_place(
            "scatter", lambda: w.counts.zero_().scatter_add_(1, output.long(), torch.ones_like(output)), "counts"
        )

    def rejection_sample(self, w: Workload) -> Iterator[Route]:
        def with_draft_logits() -> tuple[Tensor, Tensor]:
            p = w.logits.softmax(dim=1, dtype=torch.float32).view(w.batch, w.run_length, -1)
            q, drafts, requests = (
                w.draft_logits.softmax(dim=2, dtype=torch.float32),
                w.drafts[..., None],
                w.request_slots,
            )
            passed = torch.rand(drafts.shape, device=w.device) * q.gather(2, drafts) < p.gather(2, drafts)
            count = passed[..., 0].cumprod(dim=1).sum(dim=1)
            refused = q[requests, count.clamp(max=w.case.drafts - 1)] * (count < w.case.drafts)[:, None]
            last = _pick((p[requests, count] - refused).clamp_(min=0))
            return torch.cat([w.drafts, last], dim=1).scatter_(1, count[:, None], last), count + 1

        if "draft_logits" in w.uses and w.case.drafts:
            yield Route("softmax", with_draft_logits)
        else:
            yield Route("draw and compare", lambda: accepted_runs(_draw(w.params[0], w.logits), w.drafts))

    def accept_drafts(self, w: Workload) -> Iterator[Route]:
        def accept() -> tuple[Tensor, Tensor]:
            runs, counts = accepted_runs(w.tokens, w.drafts)
            return runs.masked_fill(w.steps[: w.run_length] >= counts[:, None], -1), counts

        yield Route("cumprod", accept)

    def topk_logprobs(self, w: Workload) -> Iterator[Route]:
        yield Route("log_softmax", partial(logprobs_with, lambda logits, k: logits.topk(k).indices, w))

    def token_logprobs(self, w: Workload) -> Iterator[Route]:
        yield Route("log_softmax", lambda: w.logits.log_softmax(dim=1, dtype=torch.float32).gather(1, w.token_ids))

    def entropy(self, w: Workload) -> Iterator[Route]:
        def entropy() -> Tensor:
            logprobs = w.logits.log_softmax(dim=1, dtype=torch.float32)
            return -logprobs.exp().mul_(logprobs).sum(dim=1)

        yield Route("log_softmax", entropy)

    def replay_forward(self, w: Workload) -> Iterator[Route]:
        def forward() -> tuple[Tensor, ...]:
            logprobs, best = _tempered(w).log_softmax(dim=1), w.logits.amax(dim=1).float()
            own = logprobs.gather(1, w.tokens[:, None])[:, 0]
            return own, -logprobs.exp().mul_(logprobs).sum(dim=1), best, -logprobs.amax(dim=1)

        yield Route("log_softmax", forward)

    def replay_backward(self, w: Workload) -> Iterator[Route]:
        def backward() -> None:
            logprobs = _tempered(w).log_softmax(dim=1)
            result = logprobs.exp().mul_(logprobs.mul_(slope).add_(offset))
            w.gradient.copy_(result.scatter_add_(1, w.tokens[:, None], of_logprob))

        of_logprob = (w.logprob_gradient / w.row_temperature)[:, None]
        slope = -(w.entropy_gradient / w.row_temperature)[:, None]
        offset = slope * w.entropies[:, None] - of_logprob
        return _in_place("log_softmax", backward, "gradient")

    def sampling_mask(self, w: Workload) -> Iterator[Route]:
        pack = _packing(w)
        yield Route("pack", lambda: pack(_kept(w, *_weights(w.params[0], w.logits))))

    def bitmask(self, w: Workload) -> Iterator[Route]:
        return _in_place("masked_fill", partial(masking(w), w.logits))

    def apply_penalties(self, w: Workload) -> Iterator[Route]:
        return _in_place("gather", partial(penalizing(w), w.logits))

    def apply_temperature(self, w: Workload) -> Iterator[Route]:
        return _in_place("div", lambda: w.logits.div_(w.temperature[:, None]))

    def apply_top_k_top_p(self, w: Workload) -> Iterator[Route]:
        def cut() -> None:
            w.logits.masked_fill_(~_kept(w, *_weights(w.params[0], w.logits)), BANNED)

        return _in_place("topk" if w.params[0].top_k else "sort", cut)

    def apply_min_p(self, w: Workload) -> Iterator[Route]:
        def cut() -> None:
            threshold = w.logits.amax(dim=1) + w.temperature * w.min_p.log()
            w.logits.masked_fill_(w.logits < threshold[:, None], BANNED)

        return _in_place("amax", cut)

    def apply_logit_bias(self, w: Workload) -> Iterator[Route]:
        ids, values = w.bias_ids.long(), w.bias_values.to(w.logits.dtype)
        if _scatter_is_dense(w.logits):
            return _in_place("gather, scatter", lambda: _scatter(w.logits, ids, w.logits.gather(1, ids) + values))
        return _in_place("scatter", lambda: w.logits.scatter_add_(1, ids, values))

    def apply_min_tokens(self, w: Workload) -> Iterator[Route]:
        def ban() -> None:
            early = (w.positions < w.min_lengths)[:, None]
            _scatter(w.logits, ids, w.logits.gather(1, ids).masked_fill_(early, BANNED))

        ids = w.stop_ids.long()
        return _in_place("scatter", ban)

    def apply_forced_tokens(self, w: Workload) -> Iterator[Route]:
        def force() -> None:
            w.logits.index_fill_(0, rows, BANNED).index_put_((rows, w.forced[rows]), zero)

        rows, zero = (w.forced >= 0).nonzero().flatten(), w.logits.new_zeros(())
        return _in_place("index_fill", force)


PEER = Plain
