"""The calls that change a request between two steps, on their way to the reader among the steps' results.

Each event carries the request's length and finish reason on the device just before the call. If the host's copy of the
output is behind those, a step came before the call and has not arrived yet, so the event waits for that step. Once it
has arrived, the event can work out on the host what the call did on the device.
"""

import weakref
from collections.abc import Sequence

from ...ops.step import Finish
from ..config import Config
from ..params import SamplingParams
from ..request import Delta, Request
from ..request_output import Change, RequestOutput, wants_logprobs
from .message import Delivery, Message, failure, new_output, room_left, step_left_out
from .transfer import Download


class HostEvent(Message):
    def __init__(self, request: Request) -> None:
        super().__init__()
        #: The request. The reference is weak, so that an idle queue does not keep a removed request.
        self.subject = weakref.ref(request)
        #: The event's place among the sampler's host events. `Inbox.send_event` sets this and `status`.
        self.number = 0
        #: The request's `DeviceOutput.status` before the call. It is None if the host knew that the request had ended.
        self.status: Download | None = None
        self._output, self._prompt_length = request._output, len(request.prompt_ids)

    def awaits_step(self) -> bool:
        """Whether a step that came before the call has yet to reach the request. This waits for the device."""
        return self._unseen() != (0, Finish.NONE)

    def unreported_error(self) -> Message | None:
        """Return a message for an `ERROR` that came before the call. It may come from `next_inputs`, and not a step."""
        request = self.subject()
        return _Failed(request) if request is not None and self._unseen() == (0, Finish.ERROR) else None

    def _unseen(self) -> tuple[int, int]:
        """Return the number of tokens, and the end, that the device had before the call and the host lacks."""
        if self.status is None or self._output.ended:
            return 0, Finish.NONE
        length, finish = self.status.wait()["status"].tolist()
        return max(length - self._prompt_length - len(self._output.tokens), 0), finish

    def _plan(self, pending: Sequence[Message]) -> Sequence[Delivery]:
        if self.awaits_step():
            raise step_left_out()
        return self._plan_in_order()

    def _plan_in_order(self) -> Sequence[Delivery]:
        raise NotImplementedError


class _Failed(Message):
    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request

    def _plan(self, pending: Sequence[Message]) -> Sequence[Delivery]:
        return [failure(self._request)]


class InputsGathered(HostEvent):
    """`next_inputs` may have ended the request. The event changes nothing, but `unreported_error` finds that end."""

    def _plan(self, pending: Sequence[Message]) -> Sequence[Delivery]:
        return []


class Closed(Message):
    """The queue's last message. It brings whatever the device has and no step has delivered."""

    def __init__(self, requests: Sequence[Request]) -> None:
        super().__init__()
        self._requests = list(dict.fromkeys(requests))  # One that was preempted and resumed may be named twice.

    def _plan(self, pending: Sequence[Message]) -> Sequence[Delivery]:
        stale = (request for request in self._requests if request._may_be_stale())
        return [new_output(request, request._read_device(), request._keep) for request in stale]


class Updated(HostEvent):
    def __init__(self, request: Request, params: SamplingParams, config: Config) -> None:
        super().__init__(request)
        self._request, self._params, self._config = request, params, config

    def apply(self, pending: Sequence[Message]) -> None:
        super().apply(pending)
        if not self._output.ended:
            self._request._running_after_event = self.number

    def _plan_in_order(self) -> Sequence[Delivery]:
        output, params = self._request._output, self._params
        finish = _finish_under(self._request, output, params, self._config)
        by_token = {"logprobs": ()} if wants_logprobs(params) else {}
        change = Change(len(output.tokens), (), finish, output.stop_reason, by_token, params=params)
        return [new_output(self._request, change)]


class Forked(HostEvent):
    def __init__(self, parent: Request, child: Request, config: Config, has_own_params: bool) -> None:
        super().__init__(parent)
        self._parent, self._child, self._config, self._has_own_params = parent, child, config, has_own_params

    def placeholders(self, request: Request, pending: Sequence[Message]) -> int:
        if request is not self._child:
            return 0
        return sum(message.placeholders(self._parent, pending) for message in pending) + len(self._output.tokens)

    def _plan_in_order(self) -> Sequence[Delivery]:
        parent, params = self._output, self._child._output.params
        by_token = _blanks(len(parent.tokens), params, self._config)
        by_token |= {name: entries.copy() for name, entries in parent.by_token.items() if entries}
        finish = _finish_under(self._parent, parent, params, self._config) if self._has_own_params else parent.ended
        change = Change(0, parent.tokens.copy(), finish, parent.stop_reason, by_token, parent.routing, parent.pooled)
        change.first_missing = parent.first_missing
        return [new_output(self._child, change)]


class Appended(HostEvent):
    def __init__(self, request: Request, tokens: Sequence[int], config: Config) -> None:
        super().__init__(request)
        self._request, self._tokens, self._config = request, tokens, config

    def placeholders(self, request: Request, pending: Sequence[Message]) -> int:
        return len(self._tokens) if request is self._request else 0

    def _plan_in_order(self) -> Sequence[Delivery]:
        output = self._request._output
        if output.ended:
            return []
        room = room_left(self._request, len(output.tokens), output.params, self._config)
        tokens, finish = self._tokens[:room], Finish.LENGTH if len(self._tokens) >= room else Finish.NONE
        by_token = _blanks(len(tokens), output.params, self._config)
        return [new_output(self._request, Change(len(output.tokens), tokens, finish, by_token=by_token))]


class Finished(HostEvent):
    def __init__(self, request: Request, keep: int | None) -> None:
        super().__init__(request)
        self._request, self._keep = request, keep

    def _plan_in_order(self) -> Sequence[Delivery]:
        return [new_output(self._request, self._request._output.finished_by_host(self._keep), self._keep)]


class LeftSlot(HostEvent):
    """Until this event is applied, it tells the steps before it who held the slot."""

    def __init__(self, request: Request, slot: int, assigned_at: int) -> None:
        super().__init__(request)
        self.slot, self.assigned_at = slot, assigned_at


class Removed(LeftSlot):
    wakes_reader = False

    def _plan(self, pending: Sequence[Message]) -> Sequence[Delivery]:
        if (request := self.subject()) is not None and not self.awaits_step():
            request._on_device = None  # Every step has arrived, so the copy of its history can be freed.
        return []


class Preempted(LeftSlot):
    def __init__(self, request: Request, slot: int, assigned_at: int) -> None:
        super().__init__(request, slot, assigned_at)
        self._request = request

    def _plan(self, pending: Sequence[Message]) -> Sequence[Delivery]:
        delta = Delta(self._request, preempted=True, start=self._output.delivered)
        return [] if self._output.ended else [Delivery(delta, apply=lambda: None)]


def _finish_under(request: Request, output: RequestOutput, params: SamplingParams, config: Config) -> Finish:
    is_full = not params.pooling and not room_left(request, len(output.tokens), params, config)
    return output.ended or (Finish.LENGTH if is_full else Finish.NONE)


def _blanks(count: int, params: SamplingParams, config: Config) -> dict[str, list[None]]:
    return {name: [None] * count for name in ("logprobs",) * wants_logprobs(params) + config.token_lists}
