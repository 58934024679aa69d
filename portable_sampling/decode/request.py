"""A request as the host sees it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..ops.step import Finish
from .params import SamplingParams


@dataclass(frozen=True)
class TokenLogprobs:
    """The log-probabilities reported with one token."""

    logprob: float
    #: How many tokens are at least as likely, so the best has rank 1.
    rank: int
    #: The request's `logprobs` best tokens by id, the best first. Banned ones are left out.
    top: dict[int, float]
    #: Its `logprob_token_ids`.
    named: dict[int, float]


@dataclass(frozen=True, eq=False)
class Delta:
    """What is new for one request. Each side output has an entry per token, or is empty if it is off."""

    request: "Request"
    tokens: tuple[int, ...] = ()
    #: Not `NONE` in a request's last delta, and only there.
    finish: Finish = Finish.NONE
    #: True in one delta, without tokens, for each preemption.
    preempted: bool = False
    logprobs: tuple[TokenLogprobs, ...] = ()
    entropy: tuple[float, ...] = ()
    #: Each is int32 [W], with a bit for each token that the draw could have given.
    sampling_mask: tuple[Tensor, ...] = ()


class Placeholders(Protocol):
    def placeholders(self, request: "Request") -> int: ...


class Request:
    """One request, from `Sampler.request`. It outlives its slot, and an `OutputQueue` fills it in. Only read it."""

    def __init__(self, prompt_ids: tuple[int, ...], params: SamplingParams, seed: int, in_flight: Placeholders) -> None:
        self.prompt_ids = prompt_ids
        self.params = params
        #: The seed in use: the params' own, or the one that the sampler gave it.
        self.seed = seed
        #: None once it is removed, and while it is preempted.
        self.slot: int | None = None
        #: The output that has arrived. It never holds a placeholder.
        self.tokens: list[int] = []
        self.finish = Finish.NONE
        #: Side outputs by token, or empty if off. None stands for an imported token that came without one.
        self.logprobs: list[TokenLogprobs | None] = []
        self.entropy: list[float | None] = []
        self.sampling_mask: list[Tensor | None] = []
        #: [len(tokens), ...]: the routing of each row that gave a token. Set when the request finishes.
        self.routing: Tensor | None = None
        #: A pooling request's tensor. Set when it finishes.
        self.pooled: Tensor | None = None
        self._routing: list[Tensor] = []
        self._in_flight = in_flight
        self._parked: Tensor | None = None  # Its record, while it is preempted.

    @property
    def num_placeholders(self) -> int:
        """How many more tokens the steps in flight may bring: for each, one more than its drafts."""
        return 0 if self.finish else self._in_flight.placeholders(self)

    def __repr__(self) -> str:
        return f"<Request slot={self.slot} tokens={len(self.tokens)} finish={self.finish.name}>"


def fill(delta: Delta, routing: Iterable[Tensor] = ()) -> None:
    """Add a delta to its request. `finish` is set last, so a thread that sees it sees everything."""
    request = delta.request
    request.logprobs += delta.logprobs
    request.entropy += delta.entropy
    request.sampling_mask += delta.sampling_mask
    request._routing += routing
    request.tokens += delta.tokens
    if delta.finish and request._routing:
        request.routing, request._routing = torch.cat(request._routing), []
    request.finish = delta.finish
