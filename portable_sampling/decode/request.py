"""A request as the host sees it."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from ..ops.step import Finish
from .params import SamplingParams

#: A stop token, a stop sequence, or neither.
StopReason = int | tuple[int, ...] | None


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
    """What is new for one request. Each side output has an entry per token, or is empty if it is off.

    The entries of a token that `Sampler.append` added are None.
    """

    request: "Request"
    tokens: tuple[int, ...] = ()
    #: Not `NONE` in a request's last delta, and only there.
    finish: Finish = Finish.NONE
    #: True in one delta, without tokens, for each preemption.
    preempted: bool = False
    logprobs: tuple[TokenLogprobs | None, ...] = ()
    entropy: tuple[float | None, ...] = ()
    #: Each is int32 [W], with a bit for each token that the draw could have given.
    sampling_mask: tuple[Tensor | None, ...] = ()
    #: In the last delta: how many tokens of the earlier ones `Sampler.finish` took back from the end.
    dropped: int = 0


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
        #: The stop token, or the stop sequence as a tuple, that the output ends on. None for any other end.
        self.stop_reason: StopReason = None
        #: Side outputs by token, or empty if off. None stands for a token without one, as from `append`.
        self.logprobs: list[TokenLogprobs | None] = []
        self.entropy: list[float | None] = []
        self.sampling_mask: list[Tensor | None] = []
        #: [len(tokens), ...]: the routing of each row that gave a token. Set when the request finishes.
        self.routing: Tensor | None = None
        #: A pooling request's tensor. Set when it finishes.
        self.pooled: Tensor | None = None
        self._routing: dict[int, Tensor] = {}  # Runs of rows, by their first token.
        self._arriving_params = params  # Those that the next step to arrive ran with.
        self._ended = Finish.NONE  # As `finish`, but set even while a `keep` is on its way.
        self._keep: int | None = None  # The least that `Sampler.finish` was given.
        self._delivered = 0  # How many of its tokens the reader has.
        self._in_flight = in_flight
        self._parked: Tensor | None = None  # Its record, while it is preempted.

    @property
    def num_placeholders(self) -> int:
        """How many more tokens are at most on their way: for each step in flight, one more than its drafts."""
        return 0 if self.finish else self._in_flight.placeholders(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is for reading, so it takes nothing from the device."""
        return vars(self) | {"_parked": None, "_routing": {}}

    def __repr__(self) -> str:
        return f"<Request slot={self.slot} tokens={len(self.tokens)} finish={self.finish.name}>"


def wants_logprobs(params: SamplingParams) -> bool:
    return params.logprobs is not None or bool(params.logprob_token_ids)
