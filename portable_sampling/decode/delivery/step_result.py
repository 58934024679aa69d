"""One step's results on their way to the host, and how the reader turns them into changes to the requests.

The results come with each row's slot and position. The reader finds the request that held the slot during the step, and
checks that the tokens continue that request's output. So a step that is put wrongly cannot give a request wrong tokens.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.rows import BANNED
from ...ops.step import Finish
from ..config import Config
from ..kept_ids import from_masks
from ..output import StepOutput
from ..params import SamplingParams
from ..request import Request
from ..request_output import Change, RequestOutput, TokenLogprobs, matched_stop, wants_logprobs
from .host_events import LeftSlot
from .message import Delivery, Message, failure, new_output, room_left, step_left_out
from .transfer import Download, Downloader

LAUNCHED_TOO_EARLY = "this step ran before the OutputQueue was opened: open the queue first"

_KEPT_AS_TENSORS = ("sampling_mask", "routing", "pooled")
_FINISH_BY_VALUE = {finish.value: finish for finish in Finish}  # This is quicker than calling `Finish`.


class Holders(NamedTuple):
    """Who holds each slot at one moment."""

    requests: Mapping[int, Request]
    #: For each slot, the number of the host event that last assigned it.
    assigned_at: Mapping[int, int]

    def since(self, events: int, slot: int) -> Request | None:
        """Return the slot's request, if it already held the slot after this many host events."""
        return self.requests.get(slot) if self.assigned_at.get(slot, 0) <= events else None


class StepResult(Message):
    """Making one starts the copy of a step's output to the host.

    Args:
        index: how many steps have been put in the queue, counting this one.
        holders: who held each slot when the step was put.
        members: the requests that may be in the step.
        opened_at: the number of the host event that opened the queue.
    """

    is_step = True

    def __init__(
        self,
        out: StepOutput,
        index: int,
        holders: Holders,
        members: Collection[Request | None],
        opened_at: int,
        downloader: Downloader,
        config: Config,
    ) -> None:
        super().__init__()
        self.index, self._holders, self._members, self._config = index, holders, frozenset(members), config
        origin, self._width, self._opened_at = out._origin, out.tokens.shape[1], opened_at
        self._events, self._slots_on_host = origin.events, origin.slots_on_host
        fields = vars(out) | vars(origin) | origin.arguments
        tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
        self._download: Download | None = downloader.start(tensors)

    def events_before(self) -> int:
        """Return how many host events came before the step. For a recorded step, this waits for the device."""
        if isinstance(self._events, Tensor):
            assert self._download is not None
            self._events = int(self._download.wait()["events"])
        return self._events

    def placeholders(self, request: Request, pending: Sequence[Message]) -> int:
        return self._width if request in self._members else 0

    def apply(self, pending: Sequence[Message]) -> None:
        super().apply(pending)
        self._download, self._holders, self._members = None, Holders({}, {}), frozenset()

    def _plan(self, pending: Sequence[Message]) -> Sequence[Delivery]:
        assert self._download is not None
        tensors = self._download.wait()
        got: dict[str, Any] = {name: t if name in _KEPT_AS_TENSORS else t.tolist() for name, t in tensors.items()}
        got["finish"] = [_FINISH_BY_VALUE[value] for value in got["finish"]]
        if "sampling_mask" in got and "sampling_ids" in self._config.token_lists:
            got["sampling_ids"] = from_masks(got.pop("sampling_mask"))
        if (events := self.events_before()) < self._opened_at:
            raise RuntimeError(LAUNCHED_TOO_EARLY)
        slots = got["slots"] if self._slots_on_host is None else self._slots_on_host
        left = (event for event in pending if isinstance(event, LeftSlot))
        former = {event.slot: event.subject() for event in left if event.assigned_at <= events < event.number}
        deliveries = []
        for index, (count, finish) in enumerate(zip(got["num_tokens"], got["finish"], strict=True)):
            if not count and not finish:
                continue
            row = max(got["row_starts"][index], 0) if "row_starts" in got else index
            slot = slots[row]
            if (request := former.get(slot) or self._holders.since(events, slot)) is None:
                continue
            has_position = "live" in got and got["live"][row] >= 0
            start = got["positions"][row] - len(request.prompt_ids) if has_position else None
            if (delivery := self._deliver(request, start, got, index, row)) is not None:
                deliveries.append(delivery)
        return deliveries

    def _deliver(
        self, request: Request, start: int | None, got: Mapping[str, Any], index: int, row: int
    ) -> Delivery | None:
        """`start` is where the step's tokens begin in the output, or None if the request had no row to draw."""
        output, finish = request._output, got["finish"][index]
        known = len(output.tokens)
        if output.ended or (start is not None and start < known):  # The output of one replay may be put twice.
            return None
        if start is None and not self._can_end_without_a_row(request, finish):
            raise step_left_out()
        if start is not None and start > known:
            raise step_left_out()
        change = _change(output, got, index, row)
        if change.routing and output.routing and _row_format(change.routing) != _row_format(output.routing):
            return failure(request)  # This happens to a request that was imported from another model.
        return new_output(request, change)

    def _can_end_without_a_row(self, request: Request, finish: Finish) -> bool:
        """If it cannot, the step only repeats an end that an earlier step made."""
        output = request._output
        if output.params.pooling:
            return True
        if finish == Finish.ERROR:
            return request._prompt_lacks_input and not output.tokens
        return finish == Finish.LENGTH and not room_left(request, len(output.tokens), output.params, self._config)


def _change(output: RequestOutput, got: Mapping[str, Any], index: int, row: int) -> Change:
    """Return the new output of the step's request number `index`, whose rows begin at `row`."""
    start, count = len(output.tokens), got["num_tokens"][index]
    params, tokens, finish = output.params, got["tokens"][index][:count], got["finish"][index]
    rows = got["tree_rows"][index][:count] if "tree_rows" in got else range(row, row + count)
    by_token: dict[str, list[Any]] = {}
    if wants_logprobs(params) and "logprobs" in got:
        by_token["logprobs"] = [_logprobs(params, got, row) for row in rows]
    for name in ("entropy", "sampling_ids"):
        if name in got:
            by_token[name] = [got[name][row] for row in rows]
    if "sampling_mask" in got:
        by_token["sampling_mask"] = [got["sampling_mask"][row].clone() for row in rows]
    return Change(
        start,
        tokens,
        finish,
        stop_reason=matched_stop(params, output.tokens, tokens) if finish == Finish.STOP and count else None,
        by_token=by_token,
        routing={start: torch.stack([got["routing"][row] for row in rows])} if count and "routing" in got else None,
        pooled=got["pooled"][index].clone() if params.pooling and "pooled" in got else None,
    )


def _row_format(routing: Mapping[int, Tensor]) -> tuple[object, ...]:
    rows = next(iter(routing.values()))
    return rows.dtype, *rows.shape[1:]


def _logprobs(params: SamplingParams, got: Mapping[str, Any], row: int) -> TokenLogprobs:
    best, named_ids = slice(1, 1 + (params.logprobs or 0)), params.logprob_token_ids
    ranked = zip(got["logprob_ids"][row][best], got["logprobs"][row][best], strict=True)
    top = {token: logprob for token, logprob in ranked if logprob > BANNED}
    named = dict(zip(named_ids, got["named_logprobs"][row], strict=False)) if named_ids else {}
    return TokenLogprobs(got["logprobs"][row][0], got["ranks"][row], top, named)
