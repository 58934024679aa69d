"""What the host did to a request between two steps, on its way to the reader among those steps.

A note needs nothing from the device. When its turn comes, the steps before it have arrived, so the request stands on
the host as it stood on the device when the call reached it.
"""

from collections.abc import Sequence
from typing import Any

from ...ops.step import Finish
from ..config import Config
from ..params import SamplingParams
from ..request import Delta, Request, wants_logprobs
from .change import Change
from .parcel import Parcel


class Preempted(Parcel):
    is_edit = False

    def _deltas(self, changes: Sequence[Change]) -> list[Delta]:
        return [Delta(request, preempted=True) for request in self.members if request and not request._ended]

    def _plan(self) -> list[Change]:
        return []


class Updated(Parcel):
    def __init__(self, request: Request, params: SamplingParams, config: Config) -> None:
        super().__init__([request])
        self._request, self._params, self._config = request, params, config

    def _plan(self) -> list[Change]:
        request, params = self._request, self._params
        finish = _finish_under(request, params, self._config)
        logprobs = () if wants_logprobs(params) else None
        return [Change(request, len(request.tokens), (), finish, request.stop_reason, logprobs, params=params)]


class Forked(Parcel):
    def __init__(self, parent: Request, child: Request, config: Config, has_own_params: bool) -> None:
        super().__init__([child], parent.num_placeholders + len(parent.tokens))  # In this order, as a reader may run.
        self.source, self._child, self._config, self._has_own_params = parent, child, config, has_own_params

    def _plan(self) -> list[Change]:
        parent, child, params = self.source, self._child, self._child._arriving_params
        assert parent is not None
        side = _blank_side_outputs(len(parent.tokens), params, self._config)
        side |= {name: list(entries) for name in side if (entries := getattr(parent, name))}
        finish = _finish_under(parent, params, self._config) if self._has_own_params else parent._ended
        inherited: dict[str, Any] = side | {"routing": dict(parent._routing), "pooled": parent.pooled}
        return [Change(child, 0, list(parent.tokens), finish, parent.stop_reason, **inherited)]


class Appended(Parcel):
    def __init__(self, request: Request, tokens: Sequence[int], config: Config) -> None:
        super().__init__([request], len(tokens))
        self._request, self._tokens, self._config = request, tokens, config

    def _plan(self) -> list[Change]:
        request, params = self._request, self._request._arriving_params
        if request._ended:
            return []
        room = _room(request, params, self._config)
        tokens, finish = self._tokens[:room], Finish.LENGTH if len(self._tokens) >= room else Finish.NONE
        side = _blank_side_outputs(len(tokens), params, self._config)
        return [Change(request, len(request.tokens), tokens, finish, **side)]


class Finished(Parcel):
    def __init__(self, request: Request, keep: int | None) -> None:
        super().__init__([request])
        self._request, self._keep = request, keep

    def _plan(self) -> list[Change]:
        request, keep, count = self._request, self._keep, len(self._request.tokens)
        if keep is not None and keep < count:
            return [Change(request, keep, (), Finish.STOP, keep=keep)]
        finish = Finish.STOP if keep == count else request._ended or Finish.STOP
        return [Change(request, count, (), finish, request.stop_reason, keep=keep)]


def _room(request: Request, params: SamplingParams, config: Config) -> int:
    prompt_length = len(request.prompt_ids)
    return max(config.max_length(prompt_length, params) - prompt_length - len(request.tokens), 0)


def _finish_under(request: Request, params: SamplingParams, config: Config) -> Finish:
    is_full = not params.pooling and not _room(request, params, config)
    return request._ended or (Finish.LENGTH if is_full else Finish.NONE)


def _blank_side_outputs(count: int, params: SamplingParams, config: Config) -> dict[str, Any]:
    on = {"logprobs": wants_logprobs(params), "entropy": config.entropy, "sampling_mask": config.sampling_mask}
    return {name: (None,) * count if is_on else None for name, is_on in on.items()}
