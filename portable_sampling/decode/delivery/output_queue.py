"""Delivering steps to the engine in order, while later steps run."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from types import NoneType, TracebackType
from typing import Literal

import torch

from ... import values
from ..request import Delta, Request
from ..sampler import Sampler
from ..step import StepOutput
from .arrival import Parcel
from .transfer import Downloader


class OutputQueue:
    """A bounded queue of one sampler's steps, for one producer and one reader, in the same thread or in two.

    It holds at most `capacity` steps. Under `torch.distributed`, `ranks="first"` delivers on rank 0 of `group` only:
    on the others `put` does nothing and the queue stays empty. As a context manager it closes on exit, and passes on
    any exception to the other side.
    """

    def __init__(
        self,
        sampler: Sampler,
        *,
        capacity: int = 4,
        ranks: Literal["first", "all"] = "first",
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be a Sampler, not {type(sampler).__name__}")
        self._capacity = values.integer("capacity", capacity, 1)
        values.one_of("ranks", ranks, ("first", "all"))
        if sampler._on_preempt is not None:
            raise ValueError("the sampler already has an OutputQueue: close that one first")
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        #: Whether this rank gets results.
        self.delivers = ranks == "all" or not distributed or torch.distributed.get_rank(group) == 0
        self._sampler, self._downloader = sampler, Downloader(sampler.ops.device)
        self._parcels: deque[Parcel] = deque()
        self._unread: deque[Delta] = deque()  # The rest of the step that is being iterated over.
        self._steps = 0
        self._changed = threading.Condition()
        self._closed = False
        self._error: BaseException | None = None
        sampler._on_preempt = self._report_preemption

    def __len__(self) -> int:
        """How many steps wait to be read."""
        return self._steps

    def put(self, out: StepOutput, requests: Sequence[Request | None], timeout: float | None = None) -> None:
        """Start copying a step's results to the host. Call it before the next step.

        `requests` has the step's B requests in order, with None for padding and unfinished prefill chunks. It never
        waits for the device, but waits for the reader while the queue is full. Retry after a `TimeoutError`.
        """
        requests = _checked(out, requests, self._sampler)
        with self._changed:
            if not self._changed.wait_for(lambda: self._closed or self._steps < self._capacity, timeout):
                raise TimeoutError(f"the queue still holds {self._steps} unread steps after {timeout} s")
            if self._closed:
                raise RuntimeError("the OutputQueue is closed") from self._error
            if self.delivers:
                download = self._downloader.start({name: t for name, t in vars(out).items() if t is not None})
                self._append(Parcel(requests, download, out.tokens.shape[1]))

    def get(self, timeout: float | None = None) -> list[Delta] | None:
        """Wait for the oldest step, fill in its requests and return their deltas, after any earlier preemptions.

        Once the queue is closed and empty it returns None, or raises if it was closed by an error. `timeout` bounds
        the wait for a step to be put, not the wait for the device.
        """
        if self._unread:
            rest, self._unread = list(self._unread), deque()
            return rest
        with self._changed:
            if not self._changed.wait_for(lambda: self._closed or self._parcels, timeout):
                raise TimeoutError(f"no step was put within {timeout} s")
            if not self._parcels and self._error is not None:
                raise RuntimeError("the OutputQueue was closed by an error") from self._error
            taken = []
            for parcel in self._parcels:
                taken.append(parcel)
                if parcel.is_step:
                    break
        if not taken:
            return None
        try:
            self._sampler._in_flight.settle(taken[-1])
        except Exception as error:
            self.close(error)
            raise
        with self._changed:
            for _ in taken:
                self._steps -= self._parcels.popleft().is_step
            self._changed.notify_all()
        return [delta for parcel in taken for delta in parcel.deltas or ()]

    def __iter__(self) -> Iterator[Delta]:
        """Every delta, until the queue is closed and empty. A loop that is left early leaves the rest for the next."""
        while (deltas := self.get()) is not None:
            self._unread.extend(deltas)
            while self._unread:
                yield self._unread.popleft()

    def close(self, error: BaseException | None = None) -> None:
        """Refuse further steps. Those already put can still be read, and after them the reader gets `error`.

        Without an error it waits for the steps in flight, so every request is then filled in.
        """
        if not isinstance(error, BaseException | NoneType):
            raise TypeError(f"error must be an exception or None, not {type(error).__name__}")
        with self._changed:
            if not self._closed:
                self._sampler._on_preempt = None
            self._closed, self._error = True, self._error or error
            self._changed.notify_all()
        if self._error is None:
            self._sampler._in_flight.settle()

    def __enter__(self) -> "OutputQueue":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    def _report_preemption(self, request: Request) -> None:
        if self.delivers:
            with self._changed:
                self._append(Parcel([request]))

    def _append(self, parcel: Parcel) -> None:
        self._sampler._in_flight.append(parcel)
        self._parcels.append(parcel)
        self._steps += parcel.is_step
        self._changed.notify_all()


def _checked(out: StepOutput, requests: Sequence[Request | None], sampler: Sampler) -> tuple[Request | None, ...]:
    if not isinstance(out, StepOutput):
        raise TypeError(f"out must be what Sampler.step returned, not {type(out).__name__}")
    requests = values.in_order("requests", requests, "requests")
    if strangers := set(map(type, requests)) - {Request, NoneType}:
        raise TypeError(f"requests must hold what Sampler.request returns, or None, not {strangers.pop().__name__}")
    if set(map(attrgetter("_in_flight"), filter(None, requests))) - {sampler._in_flight}:
        raise ValueError("requests holds a request of another Sampler: after import_request, use the new one's")
    if len(requests) != len(out.tokens):
        raise ValueError(f"requests has {len(requests)} entries, but the step had {len(out.tokens)} requests")
    return requests
