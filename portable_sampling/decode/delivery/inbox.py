"""The messages in an `OutputQueue`, and the order in which they reach the requests."""

import contextlib
import threading
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ..request import Request
from .host_events import HostEvent
from .message import Message
from .step_result import StepResult
from .transfer import Downloader, beside_captures


class Inbox:
    """Messages move from `pending` to `applied`, and the reader takes them from there. Any thread may apply them.

    They are applied in the order in which they were sent, with one exception. A call between a step and its `put` is
    sent before that step, so it stays in `pending` until the step has been applied.
    """

    def __init__(self, device: torch.device, delivers: bool) -> None:
        self.delivers, self.downloader, self._device = delivers, Downloader(device), device
        self.pending: deque[Message] = deque()
        self.applied: deque[Message] = deque()
        self.is_closed = False
        self.error: BaseException | None = None
        #: Whether the first pending message waits for a step that has not been put.
        self.is_blocked = False
        #: The thread that sent the last host event.
        self.sending_thread: threading.Thread | None = None
        #: Guards the attributes above. No thread holds it while it waits for the device.
        self.changed = threading.Condition()
        self._applying = threading.RLock()
        self._in_progress: Message | None = None
        self._applied_steps = 0

    def send(self, message: Message) -> None:
        with self.changed:
            self.pending.append(message)
            self.changed.notify_all()

    def send_event(self, event: HostEvent, number: int, status: Tensor | None) -> None:
        event.number, event.status = number, None if status is None else self.downloader.start({"status": status})
        self.sending_thread = threading.current_thread()
        self.send(event)

    def withdraw(self, message: Message) -> bool:
        """Take back a message whose sender was interrupted. Returns False if it is too late for that."""
        with self.changed:
            is_possible = message is not self._in_progress and message.deltas is None
            if is_possible and message in self.pending:
                self.pending.remove(message)
            self.changed.notify_all()
        release_if_held(self.changed)
        return is_possible

    def close(self, error: BaseException | None) -> None:
        with self.changed:
            self.is_closed, self.error = True, self.error or error
            self.changed.notify_all()

    def placeholders(self, request: Request) -> int:
        pending = [message for message in self.pending.copy() if message.deltas is None]
        return sum(message.placeholders(request, pending) for message in pending)

    def has_events_to_read(self) -> bool:
        messages = self.applied.copy() if self.is_blocked else self.applied.copy() + self.pending.copy()
        return any(message.wakes_reader for message in messages)

    def apply(self, last_step: int | None = None) -> None:
        """Apply the messages up to the step with this index, or all that can be applied. This waits for the device.

        A failure closes the inbox and drops the other pending messages, because their requests would have a gap.
        """
        try:
            with self._applying, beside_captures(self._device):
                while (message := self._in_progress or self._take_next(last_step)) is not None:
                    self._apply_one(message)
        except BaseException as error:
            release_if_held(self.changed)
            release_if_held(self._applying)
            if isinstance(error, Exception):
                self.close(error)
                self.pending.clear()
                self._in_progress = None
            raise

    def apply_remaining(self) -> None:
        """Apply what a closed inbox still holds. The queue's reader gets any failure."""
        with contextlib.suppress(Exception):
            self.apply()

    def _take_next(self, last_step: int | None) -> Message | None:
        while last_step is None or self._applied_steps < last_step:
            if (message := self._choose_next()) is None:
                break
            with self.changed:
                if message in self.pending:  # Its sender may have withdrawn it meanwhile.
                    self._in_progress = message
                    return message
        return None

    def _choose_next(self) -> Message | None:
        self.is_blocked = False
        while (first := self._first_pending()) is not None:
            if not isinstance(first, HostEvent) or not first.awaits_step():
                return first
            if (error := first.unreported_error()) is not None:
                with self.changed:
                    self.pending.appendleft(error)
                continue
            with self.changed:
                step = next((message for message in self.pending if isinstance(message, StepResult)), None)
                if first not in self.pending:  # Its sender has withdrawn it meanwhile.
                    continue
                if step is None and not self.is_closed:
                    self.is_blocked = True
                    return None
                if step is None:  # That step will never be put, so the request will read its output from the device.
                    self.pending.popleft()
                    continue
            # If the next step came after the event, the step that the event waits for was left out.
            return step if step.events_before() < first.number else first
        return None

    def _first_pending(self) -> Message | None:
        with self.changed:
            return self.pending[0] if self.pending else None

    def _apply_one(self, message: Message) -> None:
        message.apply(self.pending.copy() if message.is_step else ())
        with self.changed:
            if message in self.pending:
                if not self.applied or self.applied[-1] is not message:
                    self.applied.append(message)
                self.pending.remove(message)
            if isinstance(message, StepResult):
                self._applied_steps = message.index
            self._in_progress = None


def release_if_held(lock: Any) -> None:
    """Release a reentrant lock after an interrupt, which can come between the end of a `with` block and its release."""
    with contextlib.suppress(RuntimeError):
        lock.release()
