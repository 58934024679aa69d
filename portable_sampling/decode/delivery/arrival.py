"""Turning a step's results, once on the host, into deltas. This runs in the reader, off the launch path."""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.rows import BANNED
from ...ops.step import Finish
from ..request import Delta, Request, TokenLogprobs, fill
from .reader_thread import beside_captures
from .transfer import Download

_KEPT_AS_TENSORS = ("sampling_mask", "routing", "pooled")


class Parcel:
    """One step's results, or without a download the news of a preemption.

    It is addressed to requests and not to slots, so it cannot reach a request that took over a slot.
    """

    def __init__(self, requests: Sequence[Request | None], download: Download | None = None, width: int = 0) -> None:
        self.requests, self.members, self.width = requests, frozenset(requests), width
        self.is_step = download is not None
        self.deltas: list[Delta] | None = None
        self.half_open = False
        self._download = download

    def open(self) -> None:
        if self._download is None:
            self.deltas = [
                Delta(request, preempted=True) for request in self.requests if request and not request.finish
            ]
        else:
            arrived, self.half_open = self._download.wait(), True
            self.deltas = _unpack(self.requests, arrived)
            self._download = None


class InFlight:
    """The parcels that have not been opened, in order. Any thread may wait for them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parcels: deque[Parcel] = deque()
        self._lock = threading.Lock()
        self._failure: BaseException | None = None

    def append(self, parcel: Parcel) -> None:
        self._parcels.append(parcel)

    def placeholders(self, request: Request) -> int:
        return sum(parcel.width for parcel in self._parcels.copy() if request in parcel.members)

    def settle(self, last: Parcel | None = None) -> None:
        """Open parcels up to `last`, or all. After a failure none is opened, since its requests would have a gap."""
        with self._lock, beside_captures(self._device):
            while self._parcels and (last is None or last.deltas is None):
                if self._failure is not None:
                    raise RuntimeError("a step's results were lost") from self._failure
                try:
                    self._parcels[0].open()
                except BaseException as error:
                    if isinstance(error, Exception) or self._parcels[0].half_open:  # An interrupted wait loses nothing.
                        self._failure = error
                    raise
                self._parcels.popleft()


def _unpack(requests: Sequence[Request | None], tensors: Mapping[str, Tensor]) -> list[Delta]:
    got: dict[str, Any] = {name: t if name in _KEPT_AS_TENSORS else t.tolist() for name, t in tensors.items()}
    deltas = []
    for index, request in enumerate(requests):
        count, finish = got["num_tokens"][index], Finish(got["finish"][index])
        if request is None or request.finish or not (count or finish):
            continue
        first = max(got["row_starts"][index], 0) if "row_starts" in got else index
        rows, params = range(first, first + count), request.params
        routing = [got["routing"][first : rows.stop].clone()] if count and "routing" in got else []
        if routing and request._routing and _row_form(routing[0]) != _row_form(request._routing[0]):
            fill(failed := Delta(request, finish=Finish.ERROR))  # As when it was imported from another model.
            deltas.append(failed)
            continue
        wants_logprobs = params.logprobs is not None or params.logprob_token_ids
        delta = Delta(
            request,
            tuple(got["tokens"][index][:count]),
            finish,
            logprobs=tuple(_logprobs(request, got, row) for row in rows) if wants_logprobs else (),
            entropy=tuple(got["entropy"][row] for row in rows) if "entropy" in got else (),
            sampling_mask=tuple(got["sampling_mask"][row].clone() for row in rows) if "sampling_mask" in got else (),
        )
        if params.pooling and "pooled" in got:
            request.pooled = got["pooled"][index].clone()
        fill(delta, routing)
        deltas.append(delta)
    return deltas


def _row_form(rows: Tensor) -> tuple[object, ...]:
    return rows.dtype, *rows.shape[1:]


def _logprobs(request: Request, got: Mapping[str, Any], row: int) -> TokenLogprobs:
    best, named_ids = slice(1, 1 + (request.params.logprobs or 0)), request.params.logprob_token_ids
    ranked = zip(got["logprob_ids"][row][best], got["logprobs"][row][best], strict=True)
    top = {token: logprob for token, logprob in ranked if logprob > BANNED}
    named = dict(zip(named_ids, got["named_logprobs"][row], strict=False)) if named_ids else {}
    return TokenLogprobs(got["logprobs"][row][0], got["ranks"][row], top, named)
