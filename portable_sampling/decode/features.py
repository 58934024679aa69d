"""Which stages the requests use. A step's plan serves only those, unless the step is captured.

A stage is called *unfused* here if some backend that may serve `sample` does not fuse it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from .. import values
from ..ops.rows import is_greedy
from ..registry.selection import Selection
from ..stages.base import BaseStage, Stages
from .config import Config
from .request import Request
from .tables import SlotTables


class StageUse(NamedTuple):
    """What some requests need of one stage."""

    stage: BaseStage[Any]
    #: The names of the tables that they need.
    tables: tuple[str, ...]
    #: The values that they need for the op's int arguments.
    sizes: tuple[tuple[str, int], ...] = ()
    #: For an unfused stage: an upper bound on the number of these requests.
    requests: int | None = None


class Usage(NamedTuple):
    """Everything about a step's requests that its plan depends on. It is part of the plan's key."""

    #: In the order in which they run.
    stages: tuple[StageUse, ...] = ()
    #: An upper bound on the number of requests that use any unfused stage.
    unfused_requests: int = 0
    #: For each table that a backend's `accepts(bounds=...)` names, such as `top_k`: the requests' range of values.
    ranges: tuple[tuple[str, range], ...] = ()
    #: Whether any request wants log-probabilities from before the cuts.
    tempered: bool = False


class RequestUse(NamedTuple):
    """What one request uses."""

    stages: tuple[StageUse, ...]
    #: Its entries in the tables on which some kernel has bounds.
    bounded: tuple[tuple[str, int], ...]
    tempered: bool


class Features:
    """Keeps the stages' tables and the counts of their requests up to date, so that no step loops over requests."""

    def __init__(self, selection: Selection, config: Config, tables: SlotTables) -> None:
        self._selection, self._config, self._tables = selection, config, tables
        self._stages = [stage for stage in config.stages if stage.can_run(config)]
        chain = selection.choices["sample"].chain
        self._unfused = {stage for each in chain for stage in each.unfused(config.stages) if stage.is_in_sample}
        self._bounded_tables = tuple(selection.bounds)
        self._is_captured = False
        self._captured_stages: Stages = ()
        self._captured_usage = Usage(tempered=True)
        self.recount(())

    def recount(self, requests: Iterable[Request]) -> None:
        """Start again from these requests, whatever an interrupt left of the counts and the tables."""
        self._requests: dict[Request, tuple[int, RequestUse]] = {}
        #: The slots that hold a request.
        self.slots: set[int] = set()
        self._uses = Counter[RequestUse]()
        # The requests that use an unfused stage, by slot.
        self._with_unfused: dict[int, RequestUse] = {}
        self._changed()
        for request in requests:
            self.add(request, self.use_of(request))

    def use_of(self, request: Request) -> RequestUse:
        """Work out what a request uses, or refuse it. This changes nothing."""
        params, config, prompt_length = request.params, self._config, len(request.prompt_ids)
        stages, never_draws = [], is_greedy(values.as_float32(params.temperature))
        for stage in self._stages:
            is_idle = never_draws and stage.phase in ("cut", "temperature", "noise")
            if is_idle or not stage.is_needed(params, request.prompt_ids):
                continue
            if self._is_captured and stage not in self._captured_stages:
                needs = f"stages=[{stage.name!r}], because a step that lacks this rule has been captured or compiled"
                raise stage.refusal(params, needs)
            if stage.op is not None:
                self._selection.require(stage.op.name)
            sizes = stage.sizes(params, config.max_length(prompt_length, params))
            rounded = tuple((name, _round_up(size)) for name, size in sizes.items())
            stages.append(StageUse(stage, stage.tables_used(params), rounded))
        entries = self._tables.entries(request) if self._bounded_tables else {}
        bounded = tuple((name, entries[name]) for name in self._bounded_tables if name in entries)
        return RequestUse(tuple(stages), bounded, (params.logprobs_mode or config.logprobs_mode) == "tempered")

    def add(self, request: Request, use: RequestUse) -> None:
        """Count a request that has just been given a slot or new params, and write its settings to the tables."""
        assert request.slot is not None
        stages = {each.stage for each in use.stages}
        self._requests[request] = request.slot, use
        if self._tables.add_stages(stages):
            for other, (slot, its_use) in self._requests.items():
                self._tables.write_settings(slot, other, {each.stage for each in its_use.stages})
        self._tables.write_settings(request.slot, request, stages)
        self.slots.add(request.slot)
        self._uses[use] += 1
        if not self._unfused.isdisjoint(stages):
            self._with_unfused[request.slot] = use
        self._changed()

    def remove(self, request: Request) -> None:
        slot, use = self._requests.pop(request)
        self.slots.discard(slot)
        self._uses -= Counter((use,))
        self._with_unfused.pop(slot, None)
        self._changed()

    def note_update(self, request: Request, undo: list[Callable[[], object]], *update: object) -> None:
        """Hear of a change to a request's output that no step made. Only the ranks of a sharded sampler need this."""

    def _changed(self) -> None:
        self._usage: Usage | None = None
        if not self._is_captured:  # A compiled step must find this ready, or it would be compiled again.
            in_use = {each.stage for use in self._uses for each in use.stages}
            stages = tuple(stage for stage in self._stages if stage in in_use or stage in self._config.declared)
            if stages != self._captured_stages:
                self._captured_usage, self._captured_stages = _any_requests(stages), stages

    def extremes(self) -> tuple[Usage, ...]:
        """For warm-up: the usages with no stage, with every stage that may be fused, and with every stage."""
        fused = tuple(stage for stage in self._captured_stages if stage not in self._unfused)
        return Usage(), _any_requests(fused), self._captured_usage

    def for_capture(self) -> Usage:
        """The usage for a step that may be replayed, and so must serve requests that are added later.

        It has the stages that the sampler was built with, and the rules that were in use at the first capture.
        """
        return self._captured_usage

    def keep_captured_stages(self) -> None:
        """From now on, refuse a request whose rule the captured step lacks."""
        self._is_captured = True

    def for_step(self, slots: Collection[int] | None) -> Usage:
        """The usage for a step that runs once. `slots` are the step's slots, if the host knows them."""
        if slots is not None and self._with_unfused:
            here = self._with_unfused.keys() & slots
            if len(here) < len(self._with_unfused):  # Leave out the unfused stages that only absent requests use.
                return self._summarize(Counter(map(self._with_unfused.__getitem__, here)))
        if self._usage is None:
            self._usage = self._summarize(Counter(self._with_unfused.values()))
        return self._usage

    def _summarize(self, with_unfused: Counter[RequestUse]) -> Usage:
        """Combine the fused stages of all the sampler's requests with the unfused stages of these requests."""
        by_stage: dict[BaseStage[Any], list[tuple[StageUse, int]]] = {}
        for use in self._uses:
            for each in use.stages:
                if each.stage not in self._unfused or with_unfused[use]:
                    by_stage.setdefault(each.stage, []).append((each, with_unfused[use]))
        entries = sorted(entry for use in self._uses for entry in use.bounded)
        least, most = dict(reversed(entries)), dict(entries)
        return Usage(
            stages=tuple(self._combine(by_stage[stage]) for stage in self._stages if stage in by_stage),
            unfused_requests=_round_up(with_unfused.total()),
            ranges=tuple((name, range(least[name], most[name] + 1)) for name in most),
            tempered=any(use.tempered for use in self._uses),
        )

    def _combine(self, uses: list[tuple[StageUse, int]]) -> StageUse:
        """What several groups of requests need of a stage together. Each use comes with the size of its group."""
        stage, needed = uses[0][0].stage, {name for use, _ in uses for name in use.tables}
        largest = dict(sorted(size for use, _ in uses for size in use.sizes))
        count = _round_up(sum(size for _, size in uses)) if stage in self._unfused else None
        return StageUse(stage, tuple(name for name in stage.own if name in needed), tuple(largest.items()), count)


def _any_requests(stages: Stages) -> Usage:
    """The usage if any number of requests may use each of these stages, with any settings."""
    return Usage(tuple(StageUse(stage, tuple(stage.own)) for stage in stages), tempered=True)


def _round_up(size: int) -> int:
    """To a power of two, so that requests which come and go lead to only a few plans."""
    return 1 << max(size - 1, 0).bit_length()
