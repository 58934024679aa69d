"""What a `Sampler`'s step costs when something about it changes: one request uses a stage, or the batch size is new.

These cases go through the public `Sampler` alone. Each is a step of top-k-top-p requests, and is compared with another
of them and not with a peer. `targets/step_costs.py` lists the cases and their targets.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

import portable_sampling as ps

from ..harness.outcomes import Failure
from .clocks import Clock
from .measuring import Effort, measure_alone
from .results import Case, Measurement, Spread, Timing
from .routes import Route
from .targets.step_costs import NEW_SIZE_STEPS, STAGE_USERS, StageUser
from .workload import Workload

_ORDINARY = "top-k-top-p"


class _DoesNothing(ps.Stage):
    phase = "edit"
    params = {"does_nothing": False}  # noqa: RUF012 - this is how a stage declares them.

    def is_on(self, values: Mapping[str, Any]) -> bool:
        return bool(values["does_nothing"])

    def apply(self, logits: Tensor, rows: Any) -> None:
        pass


class StepCosts:
    """Measures the cases of one run."""

    def __init__(
        self, ops: ps.Ops, workload_of: Callable[[Case], Workload], clock: Clock | None, effort: Effort
    ) -> None:
        self._ops, self._workload_of, self._clock, self._effort = ops, workload_of, clock, effort
        self._new_size_times: dict[Case, list[list[float]]] = {}

    def measure(self, case: Case) -> Measurement:
        workload = self._workload_of(replace(case, setting=_ORDINARY))
        if case.setting in NEW_SIZE_STEPS:
            return Measurement(case=case, ours=self._at_new_sizes(workload, NEW_SIZE_STEPS[case.setting]))
        make_route = partial(_checked_route, self._ops, workload, STAGE_USERS.get(case.setting))
        who = self._ops.providers["sample"]
        return Measurement(case=case, ours=measure_alone(who, make_route, workload, self._clock, self._effort))

    def _at_new_sizes(self, workload: Workload, step: int) -> Timing:
        """A size is new only once, so one pass over the sizes serves the cases of the first, second and warm step."""
        untimed = Timing(who=self._ops.providers["sample"], outcome="passed")
        if workload.case not in self._new_size_times:
            try:
                self._new_size_times[workload.case] = _times_at_new_sizes(self._ops, workload, self._clock)
            except Failure as error:
                return replace(untimed, outcome="failed", message=str(error))
        times = [each[step - 1] for each in self._new_size_times[workload.case]]
        return replace(untimed, clock="wall", time=Spread.of(times)) if times else untimed


def _sampler(ops: ps.Ops, workload: Workload, requests: Sequence[int], user: StageUser | None) -> ps.Sampler:
    """A sampler with these requests of the workload. `user` says which stage is used, and by which request."""
    stages: list[str | ps.Stage] = [] if user is None else ["dry"] if user.stage == "dry" else [_DoesNothing()]
    sampler = ps.Sampler(ops, workload.vocab_size, len(requests) + 1, workload.max_length, stages=stages)
    prompts = [workload.history[request, : workload.held[request]].tolist() for request in requests]
    params = [replace(workload.params[request], seed=request) for request in requests]
    if user is not None:
        settings: dict[str, Any] = {"dry_multiplier": 0.8} if user.stage == "dry" else {"extra": {"does_nothing": True}}
        if user.is_in_step:
            params[0] = replace(params[0], **settings)
        else:
            prompts.append(prompts[0])
            params.append(replace(params[0], **settings))
    for prompt, own in zip(prompts, params, strict=True):
        sampler.add(prompt, own)
    return sampler


def _check_first_step(tokens: Tensor, workload: Workload, user: StageUser | None) -> None:
    """The reference backend decodes the first and the last request alone, which must not change their tokens."""
    requests = sorted({0, workload.batch - 1})
    reference = _sampler(ps.select("cpu", backend="reference"), workload, requests, user)
    wanted = reference.step(workload.logits[requests].cpu(), list(range(len(requests)))).tokens.tolist()
    if (got := tokens[requests].tolist()) != wanted:
        raise Failure(f"the step gave requests {requests} the tokens {got}, but the reference gives {wanted}")


def _checked_route(ops: ps.Ops, workload: Workload, user: StageUser | None) -> Route:
    sampler = _sampler(ops, workload, range(workload.batch), user)
    step = partial(sampler.step, workload.logits, workload.slots)
    _check_first_step(step().tokens, workload, user)
    return Route("", step, stateful=True)


def _times_at_new_sizes(ops: ps.Ops, workload: Workload, clock: Clock | None) -> list[list[float]]:
    """The host's microseconds in each of the first steps, for each size above 1 and below the case's batch."""
    # The whole batch is checked on another sampler, and is left out below, because it is no longer a new size.
    _checked_route(ops, workload, None)
    if clock is None:
        return []
    sampler, times = _sampler(ops, workload, range(workload.batch), None), []
    for size in range(1, workload.batch):
        step, own = partial(sampler.step, workload.logits[:size], workload.slots[:size]), []
        for _ in range(max(NEW_SIZE_STEPS.values())):
            workload.advance(0)  # Every step gets the same logits, freshly written as by a model.
            own.append(clock.host_time(step) or clock.timer(step, repeatable=False).run())
        times.append(own)
    return times[1:]  # The steps at size 1 were the sampler's very first.
