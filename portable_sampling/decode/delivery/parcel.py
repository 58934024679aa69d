"""What is on its way to the requests, and the order in which it reaches them."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..request import Delta, Request
from .change import Change
from .reader_thread import beside_captures


class Parcel:
    """One step's results, or a note from the host.

    It is addressed to requests and not to slots, so it cannot reach a request that took over a slot.
    """

    is_step = False
    #: Whether it comes from `update`, `fork`, `append` or `finish`.
    is_edit = True
    #: A request that it only reads.
    source: Request | None = None

    def __init__(self, requests: Iterable[Request | None], width: int = 0) -> None:
        #: `width` is the most tokens that it brings to each.
        self.members, self.width = frozenset(requests), width
        #: None until it is opened.
        self.deltas: list[Delta] | None = None
        #: Whether a reader has it, so that it can no longer be taken back.
        self.is_taken = False
        self._changes: list[Change] | None = None

    def open(self) -> None:
        """If this is interrupted, it can be called again."""
        if self._changes is None:
            self._changes = self._plan()
        for change in self._changes:
            change.apply()
        self.deltas = self._deltas(self._changes)

    def _plan(self) -> list[Change]:
        """It changes nothing."""
        raise NotImplementedError

    def _deltas(self, changes: Sequence[Change]) -> list[Delta]:
        return [change.delta for change in changes if change.delta is not None]


class InFlight:
    """The parcels that have not been opened, in order. Any thread may wait for them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.parcels: deque[Parcel] = deque()
        #: Notes that must follow a step which has run, but has not been put yet.
        self.held: list[Parcel] = []
        #: The outputs that were put, in any queue, and that no replay fills again.
        self.once_only = weakref.WeakSet[object]()
        self._lock = threading.RLock()
        self._failure: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Nothing is on its way to a copy."""
        return InFlight, (self._device,)

    def placeholders(self, request: Request) -> int:
        return sum(parcel.width for parcel in self._unopened() if request in parcel.members)

    def has_edits_of(self, request: Request) -> bool:
        edits = (parcel for parcel in self._unopened() if parcel.is_edit)
        return any(request in parcel.members or request is parcel.source for parcel in edits)

    def _unopened(self) -> list[Parcel]:
        return [parcel for parcel in (*self.held.copy(), *self.parcels.copy()) if parcel.deltas is None]

    def settle(self, last: Parcel | None = None) -> None:
        """Open parcels up to `last`, or all. After a failure none is opened, since its requests would have a gap."""
        try:
            with self._lock, beside_captures(self._device):
                while self.parcels and (self.parcels[0].deltas is not None or last is None or last.deltas is None):
                    self._open_first()
        except BaseException:
            release_if_held(self._lock)
            raise

    def _open_first(self) -> None:
        if self._failure is not None:
            raise RuntimeError("a step's results were lost") from self._failure
        if self.parcels[0].deltas is None:
            try:
                self.parcels[0].open()
            except Exception as error:
                self._failure = error
                raise
        self.parcels.popleft()


def release_if_held(lock: Any) -> None:
    """An interrupt can come between the end of a `with` block and its release of this reentrant lock."""
    with contextlib.suppress(RuntimeError):
        lock.release()
