"""The half of the `Sampler` that admits requests, changes them and lets them go."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import values
from ..registry.selection import Ops
from . import export
from .config import Config
from .delivery import notes
from .delivery.parcel import InFlight
from .features import Features
from .params import SamplingParams
from .request import Request
from .request_updates import SlotEditor
from .slots import Seats, Undo, all_or_nothing, assign
from .suffix_drafter import SuffixDrafter
from .tables import SlotTables

_DEFAULT_PARAMS = SamplingParams()


class Lifecycle:
    """A call that is refused or interrupted changes nothing. Only `export_request` waits for the device."""

    def __init__(
        self, ops: Ops, config: Config, tables: SlotTables, features: Features, drafter: SuffixDrafter | None, seed: int
    ) -> None:
        self.ops, self._config, self._tables, self._drafter = ops, config, tables, drafter
        #: The seed that unseeded requests' seeds come from.
        self.seed = seed
        self._seeds_given = 0
        self._in_flight = InFlight(ops.device)
        self._seats = Seats(tables, features, self._in_flight, config.max_requests)
        self._requests = self._seats.requests
        self._editor = SlotEditor(ops, config, tables)

    @property
    def num_free_slots(self) -> int:
        return len(self._seats.free)

    def request(self, slot: int) -> Request:
        """The request that holds a slot."""
        if (request := self._requests.get(values.slot_number(slot))) is None:
            raise ValueError(f"slot {slot} holds no request")
        return request

    def add(self, prompt_ids: Sequence[int], params: SamplingParams = _DEFAULT_PARAMS) -> int:
        """Give a request the lowest free slot, and return it."""
        prompt = values.prompt_ids("prompt_ids", prompt_ids, self._config.max_len)
        self._config.check_request(prompt, params)

        def change(undo: Undo) -> int:
            request = Request(prompt, params, self._seed_for(params, undo), self._in_flight)
            return self._seats.seat(request, self._seats.vacant(), self._tables.record(request), undo)

        return all_or_nothing(change)

    def remove(self, slot: int) -> None:
        """Free a slot, whether or not its request has finished. Until it is given out again it counts as padding."""
        request = self.request(slot)
        if self._drafter is not None:
            output = self._tables.named(("history", "prompt_lengths", "lengths"))
            self._drafter.remember(self._tables.slot_tensor(slot), **output)
        all_or_nothing(lambda undo: self._seats.unseat(request, undo))

    def update(self, slot: int, params: SamplingParams) -> None:
        """Replace a request's params, from the next step on. A seed of None keeps the one in use.

        If its output already reaches the new `max_tokens`, it keeps those tokens and ends with `LENGTH`. A finished
        request stays finished.
        """
        request = self._changeable(slot, params)
        wanted = Request(
            request.prompt_ids, params, request.seed if params.seed is None else params.seed, self._in_flight
        )

        def change(undo: Undo) -> None:
            self._tables.write(slot, self._editor.with_settings(self._seats.saved(slot, undo), request.params, wanted))
            self._seats.resettle(request, wanted, undo)
            self._seats.report(notes.Updated(request, params, self._config), request, undo)

        all_or_nothing(change)

    def fork(self, slot: int, params: SamplingParams | None = None) -> int:
        """Copy a request, as it stands after the steps launched so far, to the lowest free slot. Returns that slot.

        Without params the child draws as its parent would. With them it is as if updated, but a seed of None gives it
        a new seed. Its first delta holds the output that it inherits.
        """
        parent = self.request(slot) if params is None else self._changeable(slot, params)

        def change(undo: Undo) -> int:
            vacant, record = self._seats.vacant(), self._tables.read(slot)
            if params is None:
                child = Request(parent.prompt_ids, parent.params, parent.seed, self._in_flight)
            else:
                child = Request(parent.prompt_ids, params, self._seed_for(params, undo), self._in_flight)
                record = self._editor.with_settings(record, parent.params, child)
            self._seats.seat(child, vacant, record, undo)
            self._seats.report(notes.Forked(parent, child, self._config, params is not None), child, undo)
            return vacant

        return all_or_nothing(change)

    def append(self, slot: int, token_ids: Sequence[int]) -> None:
        """Add tokens to a request's output as if it had drawn them, except that no stop matches them.

        They are cut at the length limits, and a finished request takes none.
        """
        request, tokens = self.request(slot), values.token_ids("token_ids", token_ids)
        values.check_vocabulary("token_ids", tokens, self._config.vocab_size)
        if request.params.pooling:
            raise ValueError(f"slot {slot} holds a pooling request, which has no output to append to")
        if not (tokens := tokens[: self._config.max_len]):
            return

        def change(undo: Undo) -> None:
            self._seats.saved(slot, undo)
            self._editor.append(slot, request.params, tokens)
            self._seats.report(notes.Appended(request, tokens, self._config), request, undo)

        all_or_nothing(change)

    def finish(self, slot: int, keep: int | None = None) -> None:
        """End a request with `STOP`, and keep its first `keep` output tokens, or all. It holds its slot until removed.

        A request that has finished by itself keeps its reason, unless its output reaches `keep`.
        """
        request, kept_length = self.request(slot), None
        if keep is not None:
            keep = min(values.count("keep", keep), self._config.max_len + 1)
            keep = keep if request._keep is None else min(keep, request._keep)
            kept_length = len(request.prompt_ids) + keep

        def change(undo: Undo) -> None:
            self._seats.saved(slot, undo)
            self._editor.finish(slot, kept_length)
            if keep is not None:
                assign(request, undo, _keep=keep)
            self._seats.report(notes.Finished(request, keep), request, undo)

        all_or_nothing(change)

    def preempt(self, slot: int) -> Request:
        """Free a slot but keep its request, to `resume` later. Steps in flight still reach it."""
        request = self.request(slot)

        def change(undo: Undo) -> Request:
            assign(request, undo, _parked=self._tables.read(slot))
            self._seats.unseat(request, undo)
            if self._seats.listener is not None and self._seats.listener.delivers:
                self._seats.report(notes.Preempted([request]), request, undo)
            return request

        return all_or_nothing(change)

    def resume(self, request: Request) -> int:
        """Give a preempted request a slot again, and return it. It goes on as if nothing had happened."""
        record = self._parked(request)

        def change(undo: Undo) -> int:
            assign(request, undo, _parked=None)
            return self._seats.seat(request, self._seats.vacant(), record, undo)

        return all_or_nothing(change)

    def export_request(self, request: int | Request) -> dict[str, Any]:
        """A slot's request, or a preempted one, as versioned plain data for `import_request`. It stays where it is.

        This waits for the device, and for the steps that were put in the `OutputQueue`.
        """
        if not isinstance(request, Request):
            request = self.request(request)
        seated = request.slot is not None and self._requests.get(request.slot) is request
        record = self._tables.read(request.slot or 0) if seated else self._parked(request)
        self._in_flight.settle()
        return export.encode(request, self._tables.progress(record), self._config)

    def import_request(self, data: Mapping[str, Any], slot: int | None = None) -> int:
        """Take over an exported request in this free slot, or else in the lowest. Returns its slot."""
        if slot is not None:
            slot = values.integer("slot", values.slot_number(slot), 0, self._config.max_requests - 1)
        request, stage_state = export.decode(data, self._config, self._in_flight)
        vacant, record = self._seats.vacant(slot), self._tables.record(request, stage_state)
        return all_or_nothing(lambda undo: self._seats.seat(request, vacant, record, undo))

    def _seed_for(self, params: SamplingParams, undo: Undo) -> int:
        """Hashed, so that samplers with neighbouring seeds share no request seeds."""
        if params.seed is not None:
            return params.seed
        message = (self.seed % 2**64).to_bytes(8, "little") + self._seeds_given.to_bytes(8, "little")
        assign(self, undo, _seeds_given=self._seeds_given + 1)
        return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")

    def _changeable(self, slot: int, params: SamplingParams) -> Request:
        request = self.request(slot)
        self._config.check_request(request.prompt_ids, params)
        if params.pooling != request.params.pooling:
            raise ValueError(f"pooling is {params.pooling}, but it cannot change: slot {slot} holds the other kind")
        return request

    def _parked(self, request: Request) -> Tensor:
        if not isinstance(request, Request):
            raise TypeError(f"request must be what preempt returned, not {type(request).__name__}")
        if request._in_flight is not self._in_flight:
            raise ValueError(f"{request} belongs to another Sampler: move it with export_request and import_request")
        if request._parked is None:
            raise ValueError(f"{request} is not preempted")
        return request._parked
