"""A checksum of a sampler's requests, with which the ranks check that they hold the same ones."""

import weakref
from collections.abc import Callable, Iterable

from ...registry.selection import Selection
from ..config import Config
from ..features import Features, RequestUse
from ..request import Request
from ..tables import SlotTables
from .link import checksum


class ShardedFeatures(Features):
    """Also keeps the checksum up to date as requests come, change and go, so that a step only has to read it."""

    def __init__(self, selection: Selection, config: Config, tables: SlotTables) -> None:
        self._updates = weakref.WeakKeyDictionary[Request, int | None]()
        super().__init__(selection, config, tables)

    def recount(self, requests: Iterable[Request]) -> None:
        #: Covers each request's slot, prompt, settings, seed and updates. Removing a request takes its part out again.
        self.checksum = 0
        self._parts: dict[Request, int] = {}
        super().recount(requests)

    def add(self, request: Request, use: RequestUse) -> None:
        super().add(request, use)
        # Unlike that of a string, the hash of a tuple of ints is the same in every process.
        described = request.slot, hash(request.prompt_ids), request.seed, self._tables.entries(request)
        self._parts[request] = checksum(repr(described))
        self._toggle(request)

    def remove(self, request: Request) -> None:
        super().remove(request)
        self._toggle(request)
        del self._parts[request]

    def note_update(self, request: Request, undo: list[Callable[[], object]], *update: object) -> None:
        earlier_updates, earlier_checksum = self._updates.get(request), self.checksum

        def restore() -> None:
            self._updates[request], self.checksum = earlier_updates, earlier_checksum

        undo.append(restore)
        self._toggle(request)
        self._updates[request] = checksum(repr((earlier_updates, update)))
        self._toggle(request)

    def _toggle(self, request: Request) -> None:
        """Put a request that holds a slot into the checksum, or take it out if it is in."""
        if request in self._parts:
            self.checksum ^= checksum(f"{self._parts[request]} {self._updates.get(request)}")
