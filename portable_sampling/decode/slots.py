"""Which request holds which slot. A change happens as a whole or, if anything interrupts it, not at all."""

import functools
import heapq
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from .config import Config
from .delivery.host_events import Closed, HostEvent, InputsGathered, Preempted, Removed
from .delivery.inbox import Inbox
from .features import Features
from .request import Request
from .step_log import StepLog
from .tables import SlotTables

#: Functions that put things back as they were. They are called in reverse order.
Undo = list[Callable[[], object]]
Result = TypeVar("Result")


class Slots:
    """The host's record of a sampler's slots.

    A method that takes `undo` first adds to that list a way to take back what it is about to do.
    """

    def __init__(self, config: Config, tables: SlotTables, features: Features, log: StepLog) -> None:
        self._config, self._tables, self._features, self._log = config, tables, features, log
        self.requests: dict[int, Request] = {}
        #: For each slot, the number of the host event that last assigned it.
        self.assigned_at: dict[int, int] = {}
        self.free = list(range(config.max_requests))  # A heap, so that every rank gives a request the same slot.
        # For each slot, a length that its history had not passed, and the number of steps at that time.
        self._length_bounds: dict[int, tuple[int, int]] = {}
        self._preempted = weakref.WeakSet[Request]()
        self._lacking_input: set[int] = set()  # The slots whose request `next_inputs` may end with `ERROR`.
        self._inbox: Inbox | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a sampler has no queue and no preempted requests."""
        return vars(self) | {"_inbox": None, "_preempted": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _preempted=weakref.WeakSet())
        for slot, request in self.requests.items():
            request._log, request._on_device = self._log, self._tables.device_output(slot)

    @property
    def inbox(self) -> Inbox | None:
        """The inbox of the open queue, if that delivers on this rank."""
        inbox = self._inbox
        return inbox if inbox is not None and inbox.delivers and not inbox.is_closed else None

    def open_inbox(self, inbox: Inbox) -> int:
        """Bring every request up to date, and let a new queue fill them in. Returns the number of this host event."""
        if self._inbox is not None and not self._inbox.is_closed:
            raise ValueError("the sampler already has an OutputQueue: close that one first")
        requests = [*self.requests.values(), *self._preempted] if inbox.delivers else []
        for request in requests:
            request._current()
        self._inbox, self._log.has_queue = inbox, inbox.delivers
        for request in requests:
            request._deliverer = inbox
        return self._log.count_event()

    def close_inbox(self, inbox: Inbox) -> None:
        """Close a queue's inbox, and bring its requests up to date. The reader gets a delta for any that was behind."""
        with inbox.changed:
            if self.inbox is inbox:
                removed = (event.subject() for event in inbox.pending if isinstance(event, Removed))
                inbox.send(Closed([*self.requests.copy().values(), *self._preempted, *filter(None, removed)]))
            inbox.close(None)
        inbox.apply()
        for request in self.requests.copy().values():
            if request._deliverer is inbox:
                request._current()
        if self._inbox is inbox:
            self._inbox, self._log.has_queue = None, False

    def report_failed_inputs(self) -> None:
        """Let the queue find out which requests `next_inputs` has ended. Usually there is none to look at."""
        if (inbox := self.inbox) is None:
            return
        for slot in sorted(self._lacking_input):
            request = self.requests.get(slot)
            if request is not None and request._may_fail_without_step():
                status = self._tables.device_output(slot).status()
                inbox.send_event(InputsGathered(request), self._log.count_event(), status)
            else:
                self._lacking_input.remove(slot)

    def vacant(self, wanted: int | None = None) -> int:
        """Return the wanted slot, or else the lowest free one. Raise if it is not free."""
        if wanted in self.requests:
            raise ValueError(f"slot {wanted} already holds a request")
        if not self.free:
            raise ValueError(f"there is no free slot: all max_requests = {self._config.max_requests} are in use")
        return self.free[0] if wanted is None else wanted

    def assign(self, request: Request, slot: int, record: Tensor, undo: Undo) -> int:
        """Give a vacant slot to a request, and fill it from a record of `SlotTables`."""
        use = self._features.use_of(request)
        undo.append(functools.partial(self._restore_holder, slot, request, None))
        undo.append(functools.partial(self._tables.free, slot))
        self._tables.write(slot, record)
        self.assigned_at[slot] = self._log.count_event()
        self._length_bounds[slot] = self._tables.history_length(record), self._log.steps
        if slot == self.free[0]:
            heapq.heappop(self.free)
        else:
            self.free = sorted(set(self.free) - {slot})
        deliverer = self.inbox or request._deliverer
        set_attributes(request, undo, _on_device=self._tables.device_output(slot), _deliverer=deliverer)
        request.slot, self.requests[slot] = slot, request
        if request._may_fail_without_step():
            self._lacking_input.add(slot)
        self._features.add(request, use)
        return slot

    def release(self, request: Request, is_preempted: bool, undo: Undo) -> None:
        """Free a request's slot. The request keeps a copy of the output that the host may not have yet."""
        slot, on_device, snapshot = request.slot, request._on_device, None
        assert slot is not None and on_device is not None
        if request._may_be_stale():
            known = len(request.prompt_ids) + len(request._output.tokens)
            snapshot = on_device.snapshot(known, self.length_bound(request))
        if is_preempted:
            self._preempted.add(request)
        set_attributes(request, undo, _on_device=snapshot)
        undo.append(functools.partial(self._restore_holder, slot, request, slot))
        undo.append(functools.partial(on_device.finish.copy_, on_device.finish.clone()))
        self._tables.free(slot)
        heapq.heappush(self.free, slot)
        del self.requests[slot]
        self._features.remove(request)
        request.slot = None
        if self.inbox is not None and (is_preempted or snapshot is not None):
            status = None if snapshot is None else snapshot.status()
            event = (Preempted if is_preempted else Removed)(request, slot, self.assigned_at[slot])
            self.report(event, status, undo)

    def length_bound(self, request: Request, appended: int = 0) -> int:
        """Return a length that the request's history does not pass, even with some more appended tokens.

        The host cannot count the replays of a recorded step, so after one the bound is the request's length limit.
        """
        assert request.slot is not None
        config, (bound, steps) = self._config, self._length_bounds[request.slot]
        limit = config.max_length(len(request.prompt_ids), request.params)
        grown = limit if self._log.has_recorded else bound + (self._log.steps - steps) * (config.max_drafts + 1)
        bound = max(bound, min(grown + appended, limit))
        self._length_bounds[request.slot] = bound, self._log.steps
        return bound

    def save_settings(self, slot: int, undo: Undo) -> Tensor:
        """Return the slot's record without its history, and arrange to write that back if the change is undone."""
        record = self._tables.read(slot, 0)
        undo.append(functools.partial(self._tables.write, slot, record))
        return record

    def change_params(self, request: Request, wanted: Request, undo: Undo) -> None:
        """Give a request that holds a slot the params and the seed of `wanted`."""
        use = self._features.use_of(wanted)
        self.length_bound(request)  # The steps so far ran under the old length limit.
        undo.append(lambda: self._features.recount(self.requests.values()))
        side_outputs = request._side_outputs | wanted._side_outputs
        set_attributes(request, undo, params=wanted.params, seed=wanted.seed, _side_outputs=side_outputs)
        self._features.remove(request)
        self._features.add(request, use)

    def report(self, event: HostEvent, status: Tensor | None, undo: Undo) -> None:
        """Send a host event to the open queue, if there is one. This must be the last part of a change."""
        if (inbox := self.inbox) is None:
            return

        def withdraw() -> None:
            if not inbox.withdraw(event):
                undo.clear()  # The reader has seen the change, so it must stand.

        undo.append(withdraw)
        inbox.send_event(event, self._log.count_event(), status)

    def _restore_holder(self, slot: int, request: Request, holds: int | None) -> None:
        request.slot = holds
        if holds is None:
            self.requests.pop(slot, None)
        else:
            self.requests[slot] = request
        self.free = [number for number in range(self._config.max_requests) if number not in self.requests]
        self._features.recount(self.requests.values())


def set_attributes(target: object, undo: Undo, **attributes: Any) -> None:
    undo.append(functools.partial(vars(target).update, {name: getattr(target, name) for name in attributes}))
    vars(target).update(attributes)


def all_or_nothing(change: Callable[[Undo], Result]) -> Result:
    """Run a change, and undo what it has done if it raises."""
    undo: Undo = []
    try:
        return change(undo)
    except BaseException:
        while undo:
            undo.pop()()
        raise
