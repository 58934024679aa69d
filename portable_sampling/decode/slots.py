"""Which request holds which slot. A change happens as a whole or, if anything interrupts it, not at all."""

import functools
import heapq
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from torch import Tensor

from .delivery.parcel import InFlight, Parcel
from .features import Features
from .request import Request
from .tables import SlotTables

#: What puts things back as they were, to be called last one first.
Undo = list[Callable[[], object]]
Result = TypeVar("Result")


class Listener(Protocol):
    """The sampler's open `OutputQueue`."""

    delivers: bool

    def _report(self, note: Parcel) -> None: ...

    def _take_back(self, note: Parcel) -> bool: ...


class Seats:
    """Each method that takes `undo` first adds to it how to take back what it is about to do."""

    def __init__(self, tables: SlotTables, features: Features, in_flight: InFlight, count: int) -> None:
        self._tables, self._features, self._in_flight, self._count = tables, features, in_flight, count
        self.requests: dict[int, Request] = {}
        self.free = list(range(count))  # A heap: every rank gives a request the same slot.
        self.listener: Listener | None = None

    def vacant(self, wanted: int | None = None) -> int:
        if wanted in self.requests:
            raise ValueError(f"slot {wanted} already holds a request")
        if not self.free:
            raise ValueError(f"there is no free slot: all max_requests = {self._count} are in use")
        return self.free[0] if wanted is None else wanted

    def seat(self, request: Request, slot: int, record: Tensor, undo: Undo) -> int:
        use = self._features.use_of(request)
        undo.append(functools.partial(self._set_holder, slot, request, None))
        undo.append(functools.partial(self._tables.free, slot))
        self._tables.write(slot, record)
        if slot == self.free[0]:
            heapq.heappop(self.free)
        else:
            self.free = sorted(set(self.free) - {slot})
        request.slot, self.requests[slot] = slot, request
        self._features.add(request, use)
        return slot

    def unseat(self, request: Request, undo: Undo) -> None:
        slot = request.slot
        assert slot is not None
        finish = self._tables["finish"][slot]
        undo.append(functools.partial(self._set_holder, slot, request, slot))
        undo.append(functools.partial(finish.copy_, finish.clone()))
        self._tables.free(slot)
        heapq.heappush(self.free, slot)
        del self.requests[slot]
        self._features.remove(request)
        request.slot = None

    def saved(self, slot: int, undo: Undo) -> Tensor:
        """The slot's record, before a change."""
        record = self._tables.read(slot)
        undo.append(functools.partial(self._tables.write, slot, record))
        return record

    def resettle(self, request: Request, wanted: Request, undo: Undo) -> None:
        """Give a seated request the params and seed of another."""
        use = self._features.use_of(wanted)
        undo.append(lambda: self._features.recount(self.requests.values()))
        assign(request, undo, params=wanted.params, seed=wanted.seed)
        self._features.remove(request)
        self._features.add(request, use)

    def report(self, note: Parcel, request: Request, undo: Undo) -> None:
        """Send the note after the steps in flight, or open it at once if it need not wait. This comes last."""
        listener, in_flight = self.listener, self._in_flight
        is_over = note.is_edit and request.finish and not in_flight.has_edits_of(request)
        if listener is not None and listener.delivers and not is_over:
            undo.append(functools.partial(_withdraw, listener, note, undo))
            listener._report(note)
        elif in_flight.parcels and not is_over:  # They were left by a queue that an error closed.
            undo.append(lambda: note in in_flight.parcels and in_flight.parcels.pop())
            in_flight.parcels.append(note)
        else:
            filled = {name: value.copy() for name, value in vars(request).items() if isinstance(value, list | dict)}
            undo.append(functools.partial(vars(request).update, vars(request) | filled))
            note.open()

    def _set_holder(self, slot: int, request: Request, holds: int | None) -> None:
        request.slot = holds
        if holds is None:
            self.requests.pop(slot, None)
        else:
            self.requests[slot] = request
        self.free = [number for number in range(self._count) if number not in self.requests]
        self._features.recount(self.requests.values())


def _withdraw(listener: Listener, note: Parcel, undo: Undo) -> None:
    if not listener._take_back(note):
        undo.clear()  # What a reader has seen must stand.


def assign(target: object, undo: Undo, **attributes: Any) -> None:
    undo.append(functools.partial(vars(target).update, {name: getattr(target, name) for name in attributes}))
    vars(target).update(attributes)


def all_or_nothing(change: Callable[[Undo], Result]) -> Result:
    undo: Undo = []
    try:
        return change(undo)
    except BaseException:
        while undo:
            undo.pop()()
        raise
