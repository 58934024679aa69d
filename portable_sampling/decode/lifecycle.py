"""The methods of `Sampler` that admit requests, change them and let them go."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import values
from ..registry.api import Ops
from ..seeds import default_seed, fork_seed
from . import export
from .config import Config
from .delivery import host_events
from .features import Features
from .params import SamplingParams
from .request import Request, StopChange
from .request_updates import RequestUpdates
from .slots import Slots, Undo, all_or_nothing, set_attributes
from .step_log import StepLog
from .suffix_drafter import SuffixDrafter
from .tables import SlotTables

_DEFAULT_PARAMS = SamplingParams()


class Lifecycle:
    """The base class of `Sampler`.

    Each call takes effect after the steps launched so far. One that is refused or interrupted changes nothing. Only
    `export_request` waits for the device.
    """

    def __init__(
        self,
        ops: Ops,
        config: Config,
        tables: SlotTables,
        features: Features,
        drafter: SuffixDrafter | None,
        seed: int,
        log: StepLog,
        group: "torch.distributed.ProcessGroup | None",
    ) -> None:
        self.ops, self._config, self._tables, self._drafter = ops, config, tables, drafter
        #: The source of seeds for requests that have none.
        self.seed = seed
        self._seeds_given = 0
        self._log, self._features = log, features
        self._group = group  # The ranks of a sharded sampler.
        self._slots = Slots(config, tables, features, log)
        self._requests = self._slots.requests
        self._updates = RequestUpdates(ops, config, tables)

    @property
    def num_free_slots(self) -> int:
        """How many more requests the sampler can take."""
        return len(self._slots.free)

    def request(self, slot: int) -> Request:
        """Return the request that holds a slot.

        Args:
            slot: a slot that `add`, `fork`, `resume` or `import_request` returned.
        """
        if (request := self._requests.get(values.slot_number(slot))) is None:
            raise ValueError(f"slot {slot} holds no request")
        return request

    def add(self, prompt_ids: Sequence[int], params: SamplingParams = _DEFAULT_PARAMS) -> int:
        """Give a new request the lowest free slot, and return that slot.

        Args:
            prompt_ids: the prompt's token ids. An id outside the vocabulary is a placeholder, such as an image's.
            params: the request's settings.

        Raises:
            ValueError: no slot is free, or the request is beyond the sampler's limits.
        """
        prompt = values.prompt_ids("prompt_ids", prompt_ids, self._config.max_len)
        self._config.check_request(prompt, params)

        def change(undo: Undo) -> int:
            request = self._new_request(prompt, params, self._seed_for(params, undo))
            return self._slots.assign(request, self._slots.vacant(), self._tables.record(request), undo)

        return all_or_nothing(change)

    def remove(self, slot: int) -> None:
        """Free a slot, whether or not its request has finished. The `Request` keeps its output.

        Args:
            slot: the request's slot. Until it is assigned again, a step treats it as padding.
        """
        request = self.request(slot)
        if self._drafter is not None:
            output = self._tables.named(("history", "prompt_lengths", "lengths"))
            self._drafter.remember(self._tables.slot_tensor(slot), **output)
        all_or_nothing(lambda undo: self._slots.release(request, False, undo))

    def update(self, slot: int, params: SamplingParams) -> None:
        """Replace a request's params, from the next step on.

        If its output already reaches the new `max_tokens`, it keeps those tokens and ends with `LENGTH`. A finished
        request stays finished.

        Args:
            slot: the request's slot.
            params: the new settings. If they name no seed, the request keeps the one in use.
        """
        request = self._request_for_params(slot, params)
        wanted = self._new_request(request.prompt_ids, params, request.seed if params.seed is None else params.seed)

        def change(undo: Undo) -> None:
            status = self._before_change(request, undo)
            set_attributes(request, undo, _stop_changes=_stop_changes(request, status, params))
            record = self._updates.with_settings(self._slots.save_settings(slot, undo), request.params, wanted)
            self._tables.write(slot, record, recount=False)
            self._slots.change_params(request, wanted, undo)
            if status is not None:
                self._slots.report(host_events.Updated(request, params, self._config), status, undo)

        all_or_nothing(change)

    def fork(self, slot: int, params: SamplingParams | None = None) -> int:
        """Copy a request to the lowest free slot, and return that slot.

        The child's first delta holds the output that it inherits. The child gets a seed of its own, unless `params`
        names one. Without `params`, that seed depends only on the parent's seed and on how often it has been forked.

        Args:
            slot: the parent's slot.
            params: the child's settings, which apply as in `update`. The default is the parent's settings.
        """
        parent = self.request(slot) if params is None else self._request_for_params(slot, params)

        def change(undo: Undo) -> int:
            vacant, status = self._slots.vacant(), _status(parent)
            child = self._child_of(parent, params, undo)
            child._stop_changes = _stop_changes(parent, status, child.params)
            record = self._tables.read(slot, self._slots.length_bound(parent))
            record = self._updates.with_settings(record, parent.params, child, applies_limit=params is not None)
            if self._slots.inbox is None:  # Otherwise the queue brings the child its output.
                child._output = parent._output.copy()
            self._slots.assign(child, vacant, record, undo)
            self._slots.report(host_events.Forked(parent, child, self._config, params is not None), status, undo)
            return vacant

        return all_or_nothing(change)

    def append(self, slot: int, token_ids: Sequence[int]) -> None:
        """Add tokens to a request's output as if it had drawn them, except that they cannot match a stop.

        Args:
            slot: the request's slot. A finished request takes no tokens.
            token_ids: the tokens. Those beyond the request's length limit are dropped.
        """
        request, tokens = self.request(slot), values.token_ids("token_ids", token_ids)
        values.check_vocabulary("token_ids", tokens, self._config.vocab_size)
        if request.params.pooling:
            raise ValueError(f"slot {slot} holds a pooling request, which has no output to append to")
        if not (tokens := tokens[: self._config.max_len]):
            return

        def change(undo: Undo) -> None:
            status = self._before_change(request, undo)
            self._slots.length_bound(request, appended=len(tokens))
            self._slots.save_settings(slot, undo)
            self._updates.append(slot, request.params, tokens)
            self._features.note_update(request, undo, "append", tokens)
            if status is not None:
                self._slots.report(host_events.Appended(request, tokens, self._config), status, undo)

        all_or_nothing(change)

    def finish(self, slot: int, keep: int | None = None) -> None:
        """End a request with `STOP`. It holds its slot until it is removed.

        If the request has already finished, its reason changes only if you pass `keep` and the output has at least that
        many tokens.

        Args:
            slot: the request's slot.
            keep: how many tokens of the output to keep. The default is all of them.
        """
        request, kept_length = self.request(slot), None
        if keep is not None:
            keep = min(values.count("keep", keep), self._config.max_len + 1)
            keep = keep if request._keep is None else min(keep, request._keep)
            kept_length = len(request.prompt_ids) + keep

        def change(undo: Undo) -> None:
            status = self._before_change(request, undo)
            self._slots.save_settings(slot, undo)
            self._updates.finish(slot, kept_length)
            self._features.note_update(request, undo, "finish", keep)
            set_attributes(request, undo, _stop_changes=_stop_changes(request, status, None), _finished_by_host=True)
            if keep is not None:
                set_attributes(request, undo, _keep=keep)
            if status is not None:
                self._slots.report(host_events.Finished(request, keep), status, undo)
            elif keep is not None:  # The host has the whole output, so it need not wait for any step.
                output = request._output.copy()
                output.apply(output.finished_by_host(keep))
                set_attributes(request, undo, _output=output)

        all_or_nothing(change)

    def preempt(self, slot: int) -> Request:
        """Free a slot but keep its request, and return that for `resume`. Steps in flight still reach the request.

        Args:
            slot: the request's slot.
        """
        request = self.request(slot)

        def change(undo: Undo) -> Request:
            set_attributes(request, undo, _saved_record=self._tables.read(slot, self._slots.length_bound(request)))
            self._slots.release(request, True, undo)
            return request

        return all_or_nothing(change)

    def resume(self, request: Request) -> int:
        """Give a preempted request the lowest free slot, and return that slot.

        The request produces the same tokens as it would have without the preemption.

        Args:
            request: what `preempt` returned.
        """
        record = self._saved_record(request)

        def change(undo: Undo) -> int:
            set_attributes(request, undo, _saved_record=None)
            return self._slots.assign(request, self._slots.vacant(), record, undo)

        return all_or_nothing(change)

    def export_request(self, request: int | Request) -> dict[str, Any]:
        """Return a request as versioned plain data for `import_request`. The request stays where it is.

        This waits for the device, and for the steps that were put in the `OutputQueue`.

        Args:
            request: a slot, a request that holds one, or a preempted request.
        """
        if not isinstance(request, Request):
            request = self.request(request)
        holds_slot = request.slot is not None and self._requests.get(request.slot) is request
        record = self._tables.read(request.slot or 0, 0) if holds_slot else self._saved_record(request)
        if (inbox := self._slots.inbox) is not None:
            inbox.apply()
        output = request._current().copy()
        if request._may_be_stale():  # The last step may not have been put yet.
            output.apply(request._read_device())
        return export.encode(request, output, self._tables.stage_state(record), self._config)

    def import_request(self, data: Mapping[str, Any], slot: int | None = None) -> int:
        """Take over an exported request, and return its slot. Its deltas will hold only the tokens that follow.

        Args:
            data: what `export_request` returned, in this release or an earlier one.
            slot: the free slot to use. The default is the lowest.

        Raises:
            ValueError: the data is damaged, or the request does not fit this sampler.
        """
        if slot is not None:
            slot = values.integer("slot", values.slot_number(slot), 0, self._config.max_requests - 1)
        request, stage_state = export.decode(data, self._config, self._log)
        self._features.note_update(request, [], "import", request.tokens, request.finish, stage_state)
        vacant, record = self._slots.vacant(slot), self._tables.record(request, stage_state)
        return all_or_nothing(lambda undo: self._slots.assign(request, vacant, record, undo))

    def _new_request(self, prompt: tuple[int, ...], params: SamplingParams, seed: int) -> Request:
        return Request(prompt, params, seed, self._config, self._log)

    def _seed_for(self, params: SamplingParams, undo: Undo) -> int:
        if params.seed is not None:
            return params.seed
        set_attributes(self, undo, _seeds_given=self._seeds_given + 1)
        return default_seed(self.seed, self._seeds_given - 1)

    def _child_of(self, parent: Request, params: SamplingParams | None, undo: Undo) -> Request:
        if params is None:
            set_attributes(parent, undo, _num_forks=parent._num_forks + 1)
            seed = fork_seed(parent.seed, parent._num_forks)
            params = parent.params if parent.params.seed is None else dataclasses.replace(parent.params, seed=seed)
        else:
            seed = self._seed_for(params, undo)
        child = self._new_request(parent.prompt_ids, params, seed)
        child._side_outputs |= parent._side_outputs
        child._steps_when_read, child._changed_since_read = parent._steps_when_read, True
        child._finished_by_host = parent._finished_by_host
        return child

    def _before_change(self, request: Request, undo: Undo) -> Tensor | None:
        """Note that the host's copy of the output may go out of date, and return the request's `_status`."""
        set_attributes(request, undo, _changed_since_read=True)
        return _status(request)

    def _request_for_params(self, slot: int, params: SamplingParams) -> Request:
        """Return the slot's request, after checking that it can take these params."""
        request = self.request(slot)
        self._config.check_request(request.prompt_ids, params)
        if params.pooling != request.params.pooling:
            raise ValueError(f"pooling is {params.pooling}, but it cannot change: slot {slot} holds the other kind")
        return request

    def _saved_record(self, request: Request) -> Tensor:
        if not isinstance(request, Request):
            raise TypeError(f"request must be what preempt returned, not {type(request).__name__}")
        if request._log is not self._log:
            raise ValueError(f"{request} belongs to another Sampler: move it with export_request and import_request")
        if request._saved_record is None:
            raise ValueError(f"{request} is not preempted")
        return request._saved_record


def _status(request: Request) -> Tensor | None:
    """Return a copy of the request's length and finish reason, or None if the host knows that it has finished."""
    return None if request._output.finish or request._on_device is None else request._on_device.status()


def _stop_changes(request: Request, status: Tensor | None, params: SamplingParams | None) -> tuple[StopChange, ...]:
    """Return the request's `_stop_changes` after it takes these params, or after `finish` if they are None."""
    old = request.params
    is_same = params and (params.stop_token_ids, params.stop_sequences) == (old.stop_token_ids, old.stop_sequences)
    if status is None or is_same or request._finished_by_host:
        return request._stop_changes
    undecided = (change for change in request._stop_changes if change.events >= request._running_after_event)
    return *undecided, StopChange(status, old, request._log.events)
