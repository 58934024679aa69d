"""Delivering steps to the engine in order, while later steps run."""

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from types import NoneType, TracebackType
from typing import Literal

import torch

from ... import values
from ..journal import Journal
from ..output import StepOutput
from ..request import Delta, Request
from ..sampler import Sampler
from .arrival import StepResults
from .parcel import Parcel, release_if_held
from .transfer import Downloader

_IS_STEP = attrgetter("is_step")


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
        if sampler._seats.listener is not None:
            raise ValueError("the sampler already has an OutputQueue: close that one first")
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        #: Whether this rank gets results.
        self.delivers = ranks == "all" or not distributed or torch.distributed.get_rank(group) == 0
        self._sampler, self._downloader = sampler, Downloader(sampler.ops.device)
        self._parcels: deque[Parcel] = deque()
        self._unread: deque[Delta] = deque()  # The rest of the step that is being iterated over.
        self._is_owed = False  # An interrupted `get` left its deltas, even if none, in `_unread`.
        self._in_flight = sampler._in_flight
        self._once_only = sampler._in_flight.once_only
        self._put_but_interrupted: StepOutput | None = None
        self._held_for: Journal | None = None  # The step that the held notes must follow.
        self._earlier_step = sampler._step.journal  # It may be a warm-up, so no note waits for it.
        self._holding_thread: int | None = None
        self._changed = threading.Condition()
        self._closed = False
        self._error: BaseException | None = None
        sampler._seats.listener = self

    def __len__(self) -> int:
        """How many steps wait to be read. Without any it is 1 if `get` has news from `finish` or its like."""
        parcels = self._parcels.copy()
        return sum(map(_IS_STEP, parcels)) or int(any(map(attrgetter("is_edit"), parcels)))

    def put(self, out: StepOutput, requests: Sequence[Request | None], timeout: float | None = None) -> None:
        """Start copying a step's results to the host. Call it before the next step.

        `requests` has the step's B requests in order, with None for padding and unfinished prefill chunks. It never
        waits for the device, but waits for the reader while the queue is full. Retry after a `TimeoutError`.
        """
        requests, seconds = _checked(out, requests, self._sampler), _seconds(timeout)
        if out is self._put_but_interrupted:
            self._put_but_interrupted = None
            return
        if out in self._once_only:
            raise ValueError("this step was already put: only a captured step's output is put again, after a replay")
        step, parcel = self._sampler._step, None
        journal, held = step.journal, self._in_flight.held.copy()
        try:
            with self._changed:
                self._wait_for_room(seconds)
                if self.delivers:
                    download = self._downloader.start({name: t for name, t in vars(out).items() if t is not None})
                    parcel = StepResults(requests, download, out.tokens.shape[1])
                    if self._held_for is None or self._held_for.tokens is not out.tokens:
                        self._release_held()
                    self._append(parcel)
                    self._release_held()
                if journal is not None and journal.tokens is out.tokens:
                    self._once_only.add(out)
                step.journal = None
        except BaseException:
            with self._changed:
                if parcel is None or self._withdraw(parcel):
                    self._hold_again(held if parcel else ())
                    self._once_only.discard(out)
                    step.journal = journal
                else:
                    self._release_held()
                    self._put_but_interrupted = out
            release_if_held(self._changed)
            raise

    def get(self, timeout: float | None = None) -> list[Delta] | None:
        """Wait for the oldest step, fill in its requests and return their deltas, after any earlier preemptions.

        Once the queue is closed and empty it returns None, or raises if it was closed by an error. `timeout` bounds
        the wait for a step to be put, not the wait for the device.
        """
        seconds, deltas, taken = _seconds(timeout), None, []
        try:
            if self._unread or self._is_owed:
                deltas = list(self._unread)
                self._unread, self._is_owed = deque(), False
                return deltas
            if not (taken := self._take(seconds)):
                return None
            self._open(taken[-1])
            deltas = [delta for parcel in taken for delta in parcel.deltas or ()]
            self._drop(taken)
            return deltas
        except BaseException:
            release_if_held(self._changed)
            if deltas is not None:
                self._drop(taken)
                self._unread, self._is_owed = deque(deltas), True
            raise

    def __iter__(self) -> Iterator[Delta]:
        """Every delta, until the queue is closed and empty. A loop that is left early leaves the rest for the next."""
        while self._unread or self._refill():
            while self._unread:
                yield self._unread.popleft()

    def _refill(self) -> bool:
        self._unread = deque((deltas := self.get()) or ())
        return deltas is not None

    def close(self, error: BaseException | None = None) -> None:
        """Refuse further steps. Those already put can still be read, and after them the reader gets `error`.

        Without an error it waits for the steps in flight, so every request is then filled in.
        """
        if not isinstance(error, BaseException | NoneType):
            raise TypeError(f"error must be an exception or None, not {type(error).__name__}")
        with self._changed:
            if not self._closed:
                self._release_held()
                self._sampler._seats.listener = None
            self._closed, self._error = True, self._error or error
            self._changed.notify_all()
        if self._error is None:
            self._in_flight.settle()

    def __enter__(self) -> "OutputQueue":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    def _wait_for_room(self, seconds: float | None) -> None:
        def has_room() -> bool:
            return self._closed or sum(map(_IS_STEP, self._parcels)) < self._capacity

        if not self._changed.wait_for(has_room, seconds):
            raise TimeoutError(f"the queue still holds {len(self)} unread steps after {seconds:g} s")
        if self._closed:
            raise RuntimeError("the OutputQueue is closed") from self._error

    def _take(self, seconds: float | None) -> list[Parcel]:
        """The parcels up to the first step. They stay in the queue."""
        with self._changed:
            if not self._parcels and self._in_flight.held and self._holding_thread == threading.get_ident():
                self._stop_holding(seconds)
            if not self._changed.wait_for(lambda: self._closed or self._parcels, seconds):
                raise TimeoutError(f"no step was put within {seconds:g} s")
            if not self._parcels and self._error is not None:
                raise RuntimeError("the OutputQueue was closed by an error") from self._error
            taken = []
            for parcel in self._parcels:
                parcel.is_taken = True
                taken.append(parcel)
                if parcel.is_step:
                    break
        return taken

    def _stop_holding(self, seconds: float | None) -> None:
        """The reader is the producer, so no `put` comes while it waits. The notes may pass only a step without news."""
        journal = self._held_for
        if journal is None or journal is not self._sampler._step.journal or not journal.has_news():
            self._release_held()
        elif seconds is None:
            raise RuntimeError("get would wait for ever: put the last step, which the changes since then must follow")

    def _open(self, last: Parcel) -> None:
        try:
            self._in_flight.settle(last)
        except Exception as error:
            self.close(error)
            raise

    def _drop(self, taken: Sequence[Parcel]) -> None:
        with self._changed:
            for parcel in taken:
                if self._parcels and self._parcels[0] is parcel:
                    self._parcels.popleft()
            self._changed.notify_all()

    def _report(self, note: Parcel) -> None:
        """An edit that comes between a step and its `put` is held back, to follow that step."""
        journal, held = self._sampler._step.journal, self._in_flight.held
        with self._changed:
            if journal is not self._held_for:
                self._release_held()
            if journal is not None and journal is not self._earlier_step and (note.is_edit or held):
                if note.source is not None and journal.tokens is not None:  # A child inherits that step's tokens too.
                    note.width += journal.tokens.shape[1]
                self._held_for, self._holding_thread = journal, threading.get_ident()
                held.append(note)
            else:
                self._append(note)

    def _append(self, parcel: Parcel) -> None:
        self._in_flight.parcels.append(parcel)
        self._parcels.append(parcel)
        self._changed.notify_all()

    def _release_held(self) -> None:
        while held := self._in_flight.held:
            if self._withdraw(held[0], also_held=False):  # An interrupt may have left it half released.
                self._append(held[0])
            del held[0]

    def _hold_again(self, notes: Sequence[Parcel]) -> None:
        self._in_flight.held += [note for note in notes if self._withdraw(note)]

    def _take_back(self, note: Parcel) -> bool:
        """For a `_report` that was interrupted."""
        is_withdrawn = self._withdraw(note)
        release_if_held(self._changed)
        return is_withdrawn

    def _withdraw(self, parcel: Parcel, also_held: bool = True) -> bool:
        """Take a parcel back from wherever it is, unless it is too late for that."""
        with self._changed:
            if is_possible := not parcel.is_taken and parcel.deltas is None:
                for waiting in (self._parcels, self._in_flight.parcels, *[self._in_flight.held] * also_held):
                    with contextlib.suppress(ValueError):
                        waiting.remove(parcel)
        return is_possible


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
    if len(set(named := list(filter(None, requests)))) < len(named):
        raise ValueError(f"requests holds {Counter(named).most_common(1)[0][0]} more than once")
    return requests


def _seconds(timeout: float | None) -> float | None:
    """None for a time-out beyond what a lock can wait."""
    if timeout is None:
        return None
    if not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds or None, not {type(timeout).__name__}")
    if timeout != timeout:
        raise ValueError("timeout must be a number of seconds or None, not nan")
    return None if timeout >= threading.TIMEOUT_MAX else float(max(timeout, 0))
