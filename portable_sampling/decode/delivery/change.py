"""Filling in a `Request`. A change is worked out first and then applied, so an interrupted one can be applied again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...ops.step import Finish
from ...ops.thinking import ends_with
from ..params import SamplingParams
from ..request import Delta, Request, StopReason, TokenLogprobs

_ALL_BITS = 0xFF


@dataclass(eq=False, slots=True)
class Change:
    """The request's output from token `start` on, and how it stands then. A side output that is off is None."""

    request: Request
    start: int
    tokens: Sequence[int]
    finish: Finish
    stop_reason: StopReason = None
    logprobs: Sequence[TokenLogprobs | None] | None = None
    entropy: Sequence[float | None] | None = None
    sampling_mask: Sequence[Tensor | None] | None = None
    #: Runs of rows, by their first token.
    routing: Mapping[int, Tensor] | None = None
    pooled: Tensor | None = None
    #: The params that later steps ran with.
    params: SamplingParams | None = None
    #: If it comes from `Sampler.finish`: its `keep`.
    keep: int | None = None
    #: What the reader is told, if anything.
    delta: Delta | None = field(init=False)
    _reported: Finish = field(init=False)
    _delivered: int = field(init=False)

    def __post_init__(self) -> None:
        """While a `finish(keep=)` is on its way, the reader gets neither the tokens that it will cut nor an end."""
        request, count, dropped = self.request, len(self.tokens), 0
        self._reported, self._delivered = self.finish, self.start + count
        if (keep := request._keep) is not None and not request.finish:
            if keep == self.keep:
                dropped = max(request._delivered - self.start, 0)
            else:
                count = max(min(count, keep - self.start), 0)
                self._reported, self._delivered = Finish.NONE, request._delivered + count
        self.delta = None
        if (count or self._reported) and not request.finish:
            self.delta = Delta(
                request,
                tuple(self.tokens[:count]),
                self._reported,
                logprobs=tuple(self.logprobs[:count]) if self.logprobs else (),
                entropy=tuple(self.entropy[:count]) if self.entropy else (),
                sampling_mask=tuple(self.sampling_mask[:count]) if self.sampling_mask else (),
                dropped=dropped,
            )

    def apply(self) -> None:
        """`finish` is set last, so a thread that sees it sees everything."""
        request = self.request
        if self.logprobs is not None or request.logprobs:
            self._fill(request.logprobs, self.logprobs)
        if self.entropy is not None or request.entropy:
            self._fill(request.entropy, self.entropy)
        if self.sampling_mask is not None or request.sampling_mask:
            self._fill(request.sampling_mask, self.sampling_mask)
        if self.routing:
            request._routing.update(self.routing)
        if self.pooled is not None:
            request.pooled = self.pooled
        if self.params is not None:
            request._arriving_params = self.params
        request.tokens[self.start :] = self.tokens
        request._delivered, request._ended, request.stop_reason = self._delivered, self.finish, self.stop_reason
        if self._reported and (routing := joined_routing(request)) is not None:
            request.routing, request._routing = routing, {0: routing}
        request.finish = self._reported

    def _fill(self, by_token: list[Any], entries: Sequence[Any] | None) -> None:
        by_token += [None] * (self.start - len(by_token))
        by_token[self.start :] = entries or [None] * len(self.tokens)


def joined_routing(request: Request) -> Tensor | None:
    """A row for each token that has arrived. An appended token's has every bit set."""
    if not request._routing:
        return None
    first, count = next(iter(request._routing.values())), len(request.tokens)
    if 0 in request._routing and len(request._routing[0]) == count:
        return request._routing[0]
    pieces, end = [], 0
    for start, rows in [*request._routing.items(), (count, first[:0])]:
        if (gap := min(start, count) - end) > 0:
            pieces.append(_unknown_rows(gap, first))
        pieces.append(rows[: max(count - start, 0)])
        end = start + len(rows)
    return torch.cat(pieces)


def _unknown_rows(count: int, like: Tensor) -> Tensor:
    rows = like.new_ones((count, *like.shape[1:]))
    if rows.dtype != torch.bool:
        rows.view(-1).view(torch.uint8).fill_(_ALL_BITS)
    return rows


def matched_stop(params: SamplingParams, output: Sequence[int]) -> StopReason:
    """The stop that an output ends with. A stop token comes before the sequences, and those count in their order."""
    if output and output[-1] in params.stop_token_ids:
        return output[-1]
    return next((tuple(stop) for stop in params.stop_sequences if ends_with(output, stop)), None)
