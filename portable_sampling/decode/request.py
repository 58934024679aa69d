"""A request as the user sees it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..ops.step import Finish
from .config import Config
from .kept_ids import KeptIds
from .params import SamplingParams
from .request_output import (
    BY_TOKEN,
    Change,
    DeviceOutput,
    RequestOutput,
    StopReason,
    TokenLogprobs,
    matched_stop,
    wants_logprobs,
)
from .step_log import StepLog


class Deliverer(Protocol):
    """What a request needs from the queue that fills it in."""

    is_closed: bool

    def placeholders(self, request: "Request") -> int: ...

    def apply_remaining(self) -> None: ...


class StopChange(NamedTuple):
    """A call that changed how a request can stop. The device does not record which stop ended a request."""

    #: `DeviceOutput.status` just before the call.
    status: Tensor
    #: The params up to the call.
    params: SamplingParams
    #: How many host events came before the call.
    events: int


class Request:
    """One request, as `Sampler.request` returns it. It outlives its slot. Treat it as read-only.

    While an `OutputQueue` delivers the sampler's steps, a request holds the output that has arrived, and reading it
    never waits. At any other time, reading `tokens`, `finish` or `stop_reason` waits for the device and gives the
    result of every step launched so far.

    Side outputs reach the host only through a queue. Reading one raises a `RuntimeError` if some token came from a step
    that was never put in a queue.
    """

    def __init__(
        self, prompt_ids: tuple[int, ...], params: SamplingParams, seed: int, config: Config, log: StepLog
    ) -> None:
        #: The prompt's token ids.
        self.prompt_ids = prompt_ids
        #: The request's current settings.
        self.params = params
        #: The seed in use: the params' own, or the one that the sampler gave it.
        self.seed = seed
        #: None once the request is removed, and while it is preempted.
        self.slot: int | None = None

        self._log = log
        self._output = RequestOutput(params)
        is_on = {"logprobs": wants_logprobs(params), "routing": config.routing}
        self._side_outputs = {*config.token_lists, *(name for name, on in is_on.items() if on)}
        self._num_forks = 0
        self._saved_record: Tensor | None = None  # A copy of its slot, while it is preempted.

        self._deliverer: Deliverer | None = None
        self._keep: int | None = None  # The least `keep` that `Sampler.finish` has been given.

        # These serve to read the output from the device.
        self._on_device: DeviceOutput | None = None  # None if the host has all that there is to read.
        self._steps_when_read = log.steps
        self._changed_since_read = False
        self._prompt_lacks_input = not prompt_ids or not 0 <= prompt_ids[-1] < config.vocab_size
        self._stop_changes: tuple[StopChange, ...] = ()
        self._running_after_event = 0  # The queue has seen the request still running after this host event.
        self._finished_by_host = False

    @property
    def tokens(self) -> list[int]:
        """The output, without the prompt."""
        return self._current().tokens

    @property
    def finish(self) -> Finish:
        """Why the request ended, or `Finish.NONE` if it has not."""
        return self._current().finish

    @property
    def stop_reason(self) -> StopReason:
        """The stop token, or the stop sequence as a tuple, that the output ends on. It is None for any other end."""
        return self._current().stop_reason

    @property
    def logprobs(self) -> list[TokenLogprobs | None]:
        """An entry for each token, or an empty list if the request asks for none. An appended token has None."""
        return self._by_token("logprobs")

    @property
    def entropy(self) -> list[float | None]:
        """An entry for each token, or an empty list without `Sampler(entropy=True)`. An appended token has None."""
        return self._by_token("entropy")

    @property
    def sampling_mask(self) -> list[Tensor | None]:
        """An int32 [W] bitmask for each token, or an empty list without `Sampler(sampling_mask=True)`."""
        return self._by_token("sampling_mask")

    @property
    def sampling_ids(self) -> list[KeptIds | None]:
        """The ids that each token's draw could have given, or an empty list without `Sampler(sampling_mask="ids")`."""
        return self._by_token("sampling_ids")

    @property
    def routing(self) -> Tensor | None:
        """[len(tokens), ...]: the routing of the row that gave each token.

        It is None until the request has finished, or has been removed and has no more tokens on their way.
        """
        is_removed = self.slot is None and self._saved_record is None and not self.num_placeholders
        output = self._with_side_output("routing")
        routing = output.joined_routing() if output.finish or is_removed else None
        if routing is not None and output.finish:
            output.routing = {0: routing}
        return routing

    @property
    def pooled(self) -> Tensor | None:
        """A pooling request's tensor. It is None until the request finishes."""
        output = self._current()
        if self.params.pooling and output.first_missing is not None:
            raise _never_delivered("pooled")
        return output.pooled

    @property
    def num_placeholders(self) -> int:
        """The most tokens that the steps in flight can still add, which is S+1 for each step with S drafts."""
        deliverer = self._deliverer
        return 0 if deliverer is None or deliverer.is_closed or self._output.finish else deliverer.placeholders(self)

    def __repr__(self) -> str:
        return f"<Request slot={self.slot} tokens={len(self.tokens)} finish={self.finish.name}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds the output so far, and has no tie to the sampler or the device."""
        return self._detached_state(self._current())

    def _detached_state(self, output: RequestOutput) -> dict[str, Any]:
        ties = dict.fromkeys(("_log", "_saved_record", "_deliverer", "_on_device"))
        return vars(self) | ties | {"_stop_changes": (), "_output": output}

    def _by_token(self, name: str) -> list[Any]:
        output = self._with_side_output(name)
        entries = output.by_token[name]
        if output.finish and name in self._side_outputs:  # New params may have asked for it after the end.
            entries += [None] * (len(output.tokens) - len(entries))
        return entries

    def _with_side_output(self, name: str) -> RequestOutput:
        output = self._current()
        if output.tokens and output.first_missing is not None and name in self._side_outputs:
            raise _never_delivered(name)
        return output

    def _current(self) -> RequestOutput:
        """Return the output, after bringing it up to date unless a queue is doing so."""
        if (deliverer := self._deliverer) is not None:
            if not deliverer.is_closed:
                return self._output
            deliverer.apply_remaining()
            self._deliverer = None
        if self._may_be_stale():
            self._output.apply(self._read_device())
            self._steps_when_read, self._changed_since_read = self._log.steps, False
            if self.slot is None:
                self._on_device = None
            if not self._output.finish:
                self._stop_changes = ()
        return self._output

    def _may_have_stepped(self) -> bool:
        return self._log.has_recorded or self._log.steps != self._steps_when_read

    def _may_be_stale(self) -> bool:
        if self._on_device is None or self._output.finish:
            return False
        return self._changed_since_read or self._may_fail_without_step() or self._may_have_stepped()

    def _may_fail_without_step(self) -> bool:
        """Whether `next_inputs` can end the request with `ERROR`, because it has no token to give the model."""
        return self._prompt_lacks_input and not self._output.tokens and not self._output.ended

    def _read_device(self) -> Change:
        """Wait for the device, and return the change that brings the host's copy of the output up to date."""
        output, source = self._output, self._on_device
        prompt_length, known = len(self.prompt_ids), len(output.tokens)
        if source is None:
            return Change(known, (), output.ended, output.stop_reason)
        length, finish, tokens = source.read(prompt_length + known)
        if source is not self._on_device:  # Another thread has freed the slot meanwhile.
            return self._read_device()
        start = min(known, length - prompt_length)
        stop_params = self._params_of_stop(length) if finish == Finish.STOP else None
        stop_reason = None if stop_params is None else matched_stop(stop_params, output.tokens, tokens)
        blanks = {name: [None] * len(tokens) for name in BY_TOKEN if name in self._side_outputs}
        has_pooled = self.params.pooling and finish == Finish.STOP and output.pooled is None
        is_from_step = (tokens or has_pooled) and self._may_have_stepped()  # Otherwise a host event made the change.
        first_missing = start if is_from_step else None
        return Change(start, tokens, finish, stop_reason, blanks, params=self.params, first_missing=first_missing)

    def _params_of_stop(self, length: int) -> SamplingParams | None:
        """Return the params under which a step stopped the request at this length, or None if the host stopped it."""
        for status, params, _ in self._stop_changes:
            length_before, finish_before = status.tolist()
            if finish_before:
                return params if (length_before, finish_before) == (length, Finish.STOP) else None
        return None if self._finished_by_host else self.params


def _never_delivered(name: str) -> RuntimeError:
    return RuntimeError(
        f"this request's {name} did not reach the host: put every step of the request in an OutputQueue that delivers "
        "on this rank, or read the value from each step's StepOutput"
    )


@dataclass(frozen=True, eq=False)
class Delta:
    """One request's new tokens and status. Each side output has an entry per token, or is empty if it is turned off.

    The entries of a token that `Sampler.append` added are None.

    A delta can be pickled, and its size does not grow with the output. The copy's `request` therefore has no `tokens`
    and no lists of side outputs, and it has `prompt_ids` only in the delta that begins the output.
    """

    #: The request that changed.
    request: Request
    #: The new tokens.
    tokens: tuple[int, ...] = ()
    #: Why the request ended. It is `NONE` in every delta but the request's last.
    finish: Finish = Finish.NONE
    #: True in one delta, without tokens, for each preemption.
    preempted: bool = False
    #: The log-probabilities of each new token.
    logprobs: tuple[TokenLogprobs | None, ...] = ()
    #: The entropy of each new token's distribution, in nats.
    entropy: tuple[float | None, ...] = ()
    #: For each new token, an int32 [W] mask with a bit for each token that the draw could have given.
    sampling_mask: tuple[Tensor | None, ...] = ()
    #: In the last delta: how many already delivered tokens to discard, after `Sampler.finish(keep=...)`.
    dropped: int = 0
    #: How many tokens of the request's output come before `tokens`.
    start: int = 0
    #: For each new token, the ids that the draw could have given. `Sampler(sampling_mask="ids")` turns this on.
    sampling_ids: tuple[KeptIds | None, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self.request, _RequestSummary):
            return vars(self)
        return vars(self) | {"request": _RequestSummary(self)}

    def __copy__(self) -> "Delta":
        return Delta(**vars(self))


class _RequestSummary(Request):
    """The request of a pickled delta. It leaves out whatever grows with the request's length."""

    _LEFT_OUT = ("prompt_ids", "tokens", "routing", *BY_TOKEN)

    def __init__(self, delta: Delta) -> None:
        request, whole = delta.request, delta.request._output
        output = RequestOutput(request.params, finish=delta.finish)
        if delta.finish:
            output.stop_reason, output.pooled = whole.stop_reason, whole.pooled
        vars(self).update(request._detached_state(output))
        if delta.start:
            del self.prompt_ids

    def __getattribute__(self, name: str) -> Any:
        if name in _RequestSummary._LEFT_OUT and name not in vars(self):
            raise AttributeError(
                f"the request of a pickled Delta has no {name}: collect it from the deltas, or pickle the Request"
            )
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"<Request slot={self.slot} finish={self.finish.name}, from a pickled Delta>"
