"""What a step's result and a host event have in common: each changes some requests, and gives the reader deltas."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...ops.step import Finish
from ..config import Config
from ..params import SamplingParams
from ..request import Delta, Request
from ..request_output import Change


class Delivery(NamedTuple):
    """What a message does to one request."""

    #: What the reader is told, if anything.
    delta: Delta | None
    #: Changes the request. Calling it twice is harmless.
    apply: Callable[[], None]


class Message:
    """Its deliveries are worked out first and applied afterwards, so an interrupted `apply` can be called again."""

    is_step = False
    #: False if the reader need not wake up for this message alone.
    wakes_reader = True

    def __init__(self) -> None:
        #: None until the message has been applied.
        self.deltas: list[Delta] | None = None
        self._deliveries: Sequence[Delivery] | None = None

    def apply(self, pending: Sequence["Message"]) -> None:
        """Change the requests, and set `deltas`. `pending` holds the messages that have not been applied."""
        if self.deltas is not None:
            return
        if self._deliveries is None:
            self._deliveries = self._plan(pending)
        for delivery in self._deliveries:
            delivery.apply()
        self.deltas = [delivery.delta for delivery in self._deliveries if delivery.delta is not None]
        self._deliveries = None

    def placeholders(self, request: Request, pending: Sequence["Message"]) -> int:
        """Return the most tokens that this message can bring to a request."""
        return 0

    def _plan(self, pending: Sequence["Message"]) -> Sequence[Delivery]:
        """Work out the deliveries, without changing anything."""
        raise NotImplementedError


def new_output(request: Request, change: Change, keep: int | None = None) -> Delivery:
    """Return the delivery of a change to the end of a request's output.

    While a `finish(keep=)` is on its way, the reader gets neither the tokens that it will cut nor the request's end.
    `keep` is given only for the change that this call itself makes.
    """
    output, least_keep, count = request._output, request._keep, len(change.tokens)
    if output.finish:  # The reader has had the last delta.
        return Delivery(None, partial(output.apply, change))
    if least_keep is not None and keep != least_keep:
        count = max(min(count, least_keep - change.start), 0)
        apply = partial(output.apply, change, delivered=output.delivered + count, shows_end=False)
        return Delivery(delta_of(request, change, count, Finish.NONE), apply)
    dropped = 0 if keep is None else max(output.delivered - change.start, 0)
    return Delivery(delta_of(request, change, count, change.finish, dropped), partial(output.apply, change))


def failure(request: Request) -> Delivery:
    """Return the delivery that ends a request with `ERROR`."""
    return new_output(request, Change(len(request._output.tokens), (), Finish.ERROR))


def delta_of(request: Request, change: Change, count: int, finish: Finish, dropped: int = 0) -> Delta | None:
    """Return the delta for a change's first `count` tokens, or None if it would tell the reader nothing."""
    if not count and not finish:
        return None
    by_token: dict[str, Any] = {name: tuple(entries[:count]) for name, entries in change.by_token.items()}
    return Delta(request, tuple(change.tokens[:count]), finish, dropped=dropped, start=change.start, **by_token)


def room_left(request: Request, num_tokens: int, params: SamplingParams, config: Config) -> int:
    """Return how many more tokens a request may take under these params, if it has `num_tokens`."""
    prompt_length = len(request.prompt_ids)
    return max(config.max_length(prompt_length, params) - prompt_length - num_tokens, 0)


def step_left_out() -> RuntimeError:
    return RuntimeError(
        "a request has output from a step that was not put in this OutputQueue, or was put too late: put every step, "
        "in order, and put a captured step's output after each replay"
    )
