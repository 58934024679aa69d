"""Delivering steps to the engine in order, while later steps run."""

import threading
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from types import NoneType, TracebackType
from typing import Literal

import torch

from ... import values
from ..output import StepOutput
from ..request import Delta, Request
from ..sampler import Sampler
from .inbox import Inbox, release_if_held
from .message import Message
from .step_result import LAUNCHED_TOO_EARLY, Holders, StepResult

#: How long a call without a timeout waits for another thread that may never come.
_PATIENCE_SECONDS = 1.0


class OutputQueue:
    """Brings one sampler's steps to the host in order, while later steps run.

    One thread calls `put` after every step. That thread or one other calls `get`, which fills in the requests and
    returns their deltas. A sampler has one open queue at a time. Opening it waits for any earlier steps, so that each
    request starts with its whole output. Those steps cannot be put.

    As a context manager the queue closes on exit, and passes on any exception to the other thread. A queue that is
    garbage-collected closes too.

    Args:
        sampler: the sampler whose steps will be put.
        capacity: how many unread steps the queue holds before `put` waits for the reader.
        ranks: under `torch.distributed`, "all" delivers on every rank, and "first" only on rank 0 of `group`. On the
            other ranks `put` does nothing. The default is "first" if the sampler is sharded or `group` is given, and
            otherwise "all".
        group: the process group that "first" refers to. The default is a sharded sampler's own, or else all ranks.
    """

    def __init__(
        self,
        sampler: Sampler,
        *,
        capacity: int = 4,
        ranks: Literal["first", "all"] | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be a Sampler, not {type(sampler).__name__}")
        self._capacity = values.integer("capacity", capacity, 1)
        group = sampler._group if group is None else group
        if ranks is None:
            ranks = "all" if group is None else "first"
        values.one_of("ranks", ranks, ("first", "all"))
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        #: Whether this rank gets results.
        self.delivers = ranks == "all" or not distributed or torch.distributed.get_rank(group) == 0
        self._sampler, self._inbox = sampler, Inbox(sampler.ops.device, self.delivers)
        self._steps_put = self._steps_read = 0
        self._reader: threading.Thread | None = None  # The last thread that called `get`.
        self._putters: set[threading.Thread] = set()  # The first two threads that called `put`.
        self._reader_is_away = False  # `put` has waited for it in vain since the last `get`.
        self._most_unread = self._capacity  # This grows whenever `put` goes on without the reader.
        self._unread: deque[Delta] = deque()  # The rest of the step that is being iterated over.
        self._get_was_interrupted = False  # If so, `_unread` holds its result, which may be empty.
        self._put_but_interrupted: StepOutput | None = None
        self._opened_at = sampler._slots.open_inbox(self._inbox)

    def __del__(self) -> None:
        if hasattr(self, "_inbox"):  # The constructor may have raised.
            self._inbox.close(None)

    def __len__(self) -> int:
        """The number of unread steps. If there is none but `get` has other deltas, as after `finish`, it is 1."""
        return max(self._steps_put - self._steps_read, 0) or int(self._inbox.has_events_to_read())

    def put(
        self, out: StepOutput, requests: Sequence[Request | None] | None = None, timeout: float | None = None
    ) -> None:
        """Start copying a step's results to the host.

        Put every step, in order. Put a captured step's output before the next replay.

        While the queue is full, `put` waits for the reader. Without a `timeout`, if no other thread makes room within a
        second, it waits for the device instead, and keeps the oldest step's deltas for a later `get`.

        Args:
            out: what `Sampler.step` returned.
            requests: the step's B requests in order, with None for padding and unfinished prefill chunks. It never
                decides who gets a result. If the step was captured or compiled, or its `slots` were a tensor on an
                accelerator, it tells `Request.num_placeholders` which requests are in the step. Without the list, such
                a step is assumed to hold every request.
            timeout: the most seconds to wait for the reader. After a `TimeoutError`, call `put` again.

        Raises:
            ValueError: the step is another sampler's, was already put, or ran before the queue was opened.
        """
        self._check_step(out)
        seconds, slots = _seconds(timeout), self._sampler._slots
        holders = Holders(slots.requests.copy(), slots.assigned_at.copy())
        members = _members(out, requests, holders)
        if len(self._putters) < 2:
            self._putters.add(threading.current_thread())
        if out is self._put_but_interrupted:
            out._origin.is_put, self._put_but_interrupted = True, None
            return
        is_recorded, result = not isinstance(out._origin.events, int), None
        try:
            self._make_room(seconds)
            if self.delivers:
                if self._sampler._log.has_recorded:
                    slots.report_failed_inputs()
                downloader, config = self._inbox.downloader, self._sampler._config
                result = StepResult(out, self._steps_put + 1, holders, members, self._opened_at, downloader, config)
                with self._inbox.changed:
                    self._inbox.send(result)
                    self._steps_put = result.index
            out._origin.is_put = not is_recorded
        except BaseException:
            release_if_held(self._inbox.changed)
            out._origin.is_put = False
            if result is not None and self._inbox.withdraw(result):
                self._steps_put = result.index - 1
            elif result is not None:
                self._steps_put, self._put_but_interrupted = result.index, None if is_recorded else out
            raise

    def get(self, timeout: float | None = None) -> list[Delta] | None:
        """Wait for the oldest unread step, fill in its requests, and return their deltas.

        The deltas of earlier calls such as `preempt` and `finish` come first. If no step is unread, `get` returns those
        deltas alone. The list may be empty. Once the queue is closed and empty, the result is None.

        Args:
            timeout: the most seconds to wait for a step to be put. It does not limit the wait for the device.

        Raises:
            TimeoutError: no step was put in time. Call `get` again.
            RuntimeError: a step was left out or put out of order, or the queue was closed by an error. Without a
                `timeout`, `get` also raises this if the queue is empty and no other thread has been putting steps.
        """
        seconds, deltas, messages = _seconds(timeout), None, []
        self._reader, self._reader_is_away = threading.current_thread(), False
        try:
            if self._unread or self._get_was_interrupted:
                deltas = list(self._unread)
                self._unread, self._get_was_interrupted = deque(), False
                return deltas
            if (taken := self._next_messages(seconds)) is None:
                return None
            messages = taken
            deltas = [delta for message in messages for delta in message.deltas or ()]
            self._mark_as_read(messages)
            return deltas
        except BaseException:
            release_if_held(self._inbox.changed)
            if deltas is not None:
                self._mark_as_read(messages)
                self._unread, self._get_was_interrupted = deque(deltas), True
            raise

    def __iter__(self) -> Iterator[Delta]:
        """Yield every delta until the queue is closed and empty. If you leave the loop early, no delta is lost."""
        while self._unread or self._refill():
            while self._unread:
                yield self._unread.popleft()

    def close(self, error: BaseException | None = None) -> None:
        """Refuse further steps. Those that were already put can still be read.

        Args:
            error: an exception for the other thread. `put` then raises at once, and `get` raises after the unread
                steps. Without an error, `close` waits for the device, so that every request is filled in. If you
                launched a step after the last `put`, `get` still returns its tokens, with None for their side outputs.
        """
        if not isinstance(error, BaseException | NoneType):
            raise TypeError(f"error must be an exception or None, not {type(error).__name__}")
        if error is None and self._inbox.error is None:
            self._sampler._slots.close_inbox(self._inbox)
        else:
            self._inbox.close(error)

    def __enter__(self) -> "OutputQueue":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    def _check_step(self, out: StepOutput) -> None:
        if not isinstance(out, StepOutput) or not hasattr(out, "_origin"):
            raise TypeError(f"out must be what Sampler.step returned, not another {type(out).__name__}")
        if out._origin.log is not self._sampler._log:
            raise ValueError("out is a step of another Sampler")
        if out._origin.is_put:
            raise ValueError("this step was already put: only a captured step's output is put again, after a replay")
        if isinstance(out._origin.events, int) and out._origin.events < self._opened_at:
            raise ValueError(LAUNCHED_TOO_EARLY)

    def _make_room(self, seconds: float | None) -> None:
        inbox = self._inbox

        def holds_less_than(steps: int) -> bool:
            return inbox.is_closed or self._steps_put - self._steps_read < steps

        with inbox.changed:
            if seconds is not None:
                if not inbox.changed.wait_for(lambda: holds_less_than(self._capacity), seconds):
                    raise TimeoutError(f"the queue still holds {len(self)} unread steps after {seconds:g} s")
            elif not holds_less_than(self._most_unread):
                if not self._reader_is_away and self._reader is not threading.current_thread():
                    has_room = inbox.changed.wait_for(lambda: holds_less_than(self._most_unread), _patience())
                    self._reader_is_away = not has_room
                self._most_unread = max(self._most_unread, self._steps_put - self._steps_read + 1)
        if not holds_less_than(self._capacity):  # This frees the oldest step's buffers, and keeps the host in step.
            inbox.apply(self._steps_put - self._capacity + 1)
        if inbox.is_closed:
            raise RuntimeError("the OutputQueue is closed") from inbox.error

    def _next_messages(self, seconds: float | None) -> list[Message] | None:
        """Return the applied messages up to the first unread step, or None at the end. They stay in the inbox."""
        inbox = self._inbox

        def has_news() -> bool:
            return inbox.is_closed or len(self) > 0

        with inbox.changed:
            while not has_news() and not inbox.changed.wait_for(has_news, _patience() if seconds is None else seconds):
                if seconds is not None:
                    raise TimeoutError(f"no step was put within {seconds:g} s")
                self._check_step_can_come()
            was_closed = inbox.is_closed
        inbox.apply(self._steps_read + 1)
        messages = []
        with inbox.changed:
            for message in inbox.applied:
                messages.append(message)
                if message.is_step:
                    return messages
        if not was_closed or any(message.deltas for message in messages):
            return messages
        self._mark_as_read(messages)
        self._steps_read = self._steps_put  # A failure drops the steps after it.
        if inbox.error is not None:
            raise RuntimeError("the OutputQueue was closed by an error") from inbox.error
        return None

    def _check_step_can_come(self) -> None:
        if self._inbox.is_blocked and self._inbox.sending_thread is threading.current_thread():
            raise RuntimeError("get would wait for ever: put the last step, which the calls since then must follow")
        if self._putters == {threading.current_thread()} or threading.active_count() == 1:
            raise RuntimeError(
                "get would wait for ever: the queue is empty, and no other thread has been putting steps. Close the "
                "queue first, or pass a timeout if another thread will take over"
            )

    def _mark_as_read(self, messages: Sequence[Message]) -> None:
        with self._inbox.changed:
            for message in messages:
                if self._inbox.applied and self._inbox.applied[0] is message:
                    self._inbox.applied.popleft()
                if isinstance(message, StepResult):
                    self._steps_read = message.index
            self._inbox.changed.notify_all()

    def _refill(self) -> bool:
        self._unread = deque((deltas := self.get()) or ())
        return deltas is not None


def _patience() -> float:
    return _PATIENCE_SECONDS if threading.active_count() > 1 else 0


def _members(out: StepOutput, given: Sequence[Request | None] | None, holders: Holders) -> Collection[Request | None]:
    """Return the requests that may be in a step, for `Request.num_placeholders`."""
    slots = out._origin.slots_on_host
    if given is None:
        return holders.requests.values() if slots is None else [*map(holders.requests.get, slots)]
    _check_list(out, listed := values.in_order("requests", given, "requests"))
    return [*listed, *map(holders.requests.get, slots or ())]


def _check_list(out: StepOutput, requests: Sequence[Request | None]) -> None:
    if others := set(map(type, requests)) - {Request, NoneType}:
        raise TypeError(f"requests must hold what Sampler.request returns, or None, not {others.pop().__name__}")
    named = list(filter(None, requests))
    if set(map(attrgetter("_log"), named)) - {out._origin.log}:
        raise ValueError("requests holds a request of another Sampler: after import_request, use the new one's")
    if len(requests) != len(out.tokens):
        raise ValueError(f"requests has {len(requests)} entries, but the step had {len(out.tokens)} requests")
    if len(set(named)) < len(named):
        raise ValueError(f"requests holds {Counter(named).most_common(1)[0][0]} more than once")


def _seconds(timeout: float | None) -> float | None:
    """Return the time-out as a number of seconds that a lock can wait for."""
    if timeout is None:
        return None
    if not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds or None, not {type(timeout).__name__}")
    if timeout != timeout:
        raise ValueError("timeout must be a number of seconds or None, not nan")
    return float(
        min(max(timeout, 0), threading.TIMEOUT_MAX / 2)
    )  # A lock adds it to the clock, which must not overflow.
