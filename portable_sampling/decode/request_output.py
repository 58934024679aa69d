"""A request's output: the host's copy of it, and the place on the device where it can be read."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.step import Finish
from ..ops.thinking import ends_with
from .params import SamplingParams

#: A stop token, a stop sequence, or neither.
StopReason = int | tuple[int, ...] | None
#: The side outputs that are lists with an entry for each token.
BY_TOKEN = ("logprobs", "entropy", "sampling_mask", "sampling_ids")

_ALL_BITS = 0xFF


@dataclass(frozen=True)
class TokenLogprobs:
    """The log-probabilities reported with one token."""

    #: The log-probability of the emitted token.
    logprob: float
    #: How many tokens are at least as likely, so the best has rank 1.
    rank: int
    #: Maps the most likely tokens to their log-probabilities, best first. `SamplingParams.logprobs` sets how many.
    #: Banned ones are left out.
    top: dict[int, float]
    #: Maps each token of the request's `logprob_token_ids` to its log-probability.
    named: dict[int, float]


@dataclass(eq=False, slots=True)
class Change:
    """The new output of a request from token `start` on, and whether the request has ended after it."""

    start: int
    tokens: Sequence[int]
    finish: Finish
    stop_reason: StopReason = None
    #: An entry for each of `tokens`, for those of `BY_TOKEN` that are on.
    by_token: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: Runs of rows, by the index of their first token.
    routing: Mapping[int, Tensor] | None = None
    pooled: Tensor | None = None
    #: New params, which apply to the steps after this change.
    params: SamplingParams | None = None
    #: The index of the first token whose side outputs are unknown, if there is one.
    first_missing: int | None = None


@dataclass(eq=False)
class RequestOutput:
    """What the host knows of a request's output. Applying a change twice is harmless, so an interrupt loses nothing."""

    #: The params that the next step to arrive ran with.
    params: SamplingParams
    tokens: list[int] = field(default_factory=list)
    #: Why the request ended on the device.
    ended: Finish = Finish.NONE
    #: What the user sees. It stays `NONE` while a `finish(keep=)` is on its way, because that may change the reason.
    finish: Finish = Finish.NONE
    stop_reason: StopReason = None
    by_token: dict[str, list[Any]] = field(default_factory=lambda: {name: [] for name in BY_TOKEN})
    routing: dict[int, Tensor] = field(default_factory=dict)
    pooled: Tensor | None = None
    #: How many tokens the queue's reader has been given.
    delivered: int = 0
    #: The index of the first token that was read from the device's history, which holds no side outputs. For a pooling
    #: request it is 0 if the end was read from the device.
    first_missing: int | None = None

    def copy(self) -> "RequestOutput":
        other = copy.copy(self)
        other.tokens, other.routing = self.tokens.copy(), self.routing.copy()
        other.by_token = {name: entries.copy() for name, entries in self.by_token.items()}
        return other

    def apply(self, change: Change, delivered: int | None = None, shows_end: bool = True) -> None:
        """Replace the output from `change.start` on. `finish` is set last, so a thread that sees it sees everything."""
        start, count = change.start, len(change.tokens)
        for name, entries in self.by_token.items():
            if entries or name in change.by_token:
                entries += [None] * (start - len(entries))
                entries[start:] = change.by_token.get(name) or [None] * count
        if self.first_missing is None or start <= self.first_missing < len(self.tokens):  # The change may cut it off.
            self.first_missing = change.first_missing
        if change.routing:
            self.routing.update(change.routing)
        if change.pooled is not None:
            self.pooled = change.pooled
        self.params = change.params or self.params
        self.tokens[start:] = change.tokens
        self.delivered = start + count if delivered is None else delivered
        self.ended, self.stop_reason = change.finish, change.stop_reason
        self.finish = change.finish if shows_end else Finish.NONE

    def joined_routing(self) -> Tensor | None:
        """Return a row of routing for each token. The row of an appended token has every bit set."""
        if not self.routing:
            return None
        any_run, count = next(iter(self.routing.values())), len(self.tokens)
        if 0 in self.routing and len(self.routing[0]) == count:
            return self.routing[0]
        pieces, end = [], 0
        for start, rows in [*sorted(self.routing.items()), (count, any_run[:0])]:
            if (gap := min(start, count) - end) > 0:
                pieces.append(_unknown_rows(gap, any_run))
            pieces.append(rows[: max(count - start, 0)])
            end = start + len(rows)
        return torch.cat(pieces)

    def finished_by_host(self, keep: int | None) -> Change:
        """Return what `Sampler.finish` does to this output."""
        count = len(self.tokens)
        if keep is not None and keep < count:
            return Change(keep, (), Finish.STOP)
        return Change(count, (), Finish.STOP if keep == count else self.ended or Finish.STOP, self.stop_reason)


class DeviceOutput(NamedTuple):
    """A request's output on the device: views of its slot, or a copy that was made when it left that slot."""

    #: Each is int32 [1]. The length counts the prompt.
    length: Tensor
    finish: Tensor
    #: The history from position `offset` on.
    history: Tensor
    offset: int = 0

    def status(self) -> Tensor:
        """Return a copy of the length and the finish reason, as they will be after the steps launched so far."""
        return torch.cat((self.length, self.finish))

    def snapshot(self, start: int, stop: int) -> "DeviceOutput":
        """Copy the status, and the positions `start:stop` of a slot's history. This does not wait for the device."""
        words = torch.cat((self.length, self.finish, self.history[start:stop]))
        return DeviceOutput(words[:1], words[1:2], words[2:], start)

    def read(self, start: int) -> tuple[int, Finish, list[int]]:
        """Wait for the device. Return the length, the finish reason, and the history from position `start` on."""
        length, finish = self.status().tolist()
        tokens = self.history[start - self.offset : length - self.offset].tolist() if length > start else []
        return length, Finish(max(finish, 0)), tokens


def wants_logprobs(params: SamplingParams) -> bool:
    return params.logprobs is not None or bool(params.logprob_token_ids)


def matched_stop(params: SamplingParams, tokens: Sequence[int], more_tokens: Sequence[int] = ()) -> StopReason:
    """Return the stop that an output ends with. A stop token comes first, and then the sequences in their order."""
    longest = max(map(len, params.stop_sequences), default=1)
    tail = [*tokens[-longest:], *more_tokens]
    if tail and tail[-1] in params.stop_token_ids:
        return tail[-1]
    return next((tuple(stop) for stop in params.stop_sequences if ends_with(tail, stop)), None)


def _unknown_rows(count: int, like: Tensor) -> Tensor:
    rows = like.new_ones((count, *like.shape[1:]))
    if rows.dtype != torch.bool:
        rows.view(-1).view(torch.uint8).fill_(_ALL_BITS)
    return rows
