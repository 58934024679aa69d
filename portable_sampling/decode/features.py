"""What the seated requests use. A step that is not being recorded skips the rest."""

import collections
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ..ops.state import HISTORY_FIELDS, SlotState
from ..registry.kinds import REMEMBERED
from .config import Config
from .request import Request
from .tables import entries_of


class _Size(NamedTuple):
    """A stage's int argument, at a value that some request needs."""

    stage: str
    name: str
    value: int


class _Use(NamedTuple):
    """What one request uses."""

    #: Of `SlotState`, and the two settings that `is_used` is asked about.
    fields: list[str]
    stages: list[str]
    sizes: list[_Size]
    #: Its entries of the tables on which a kernel has bounds.
    entries: list[tuple[str, int]]


class Features:
    """Counts the users of each feature as requests come and go, so that a step need not look at its requests."""

    def __init__(self, whole: SlotState, config: Config, bounded_tables: Collection[str]) -> None:
        self._whole, self._config, self._bounded_tables = whole, config, bounded_tables
        self._states: dict[tuple[frozenset[Any], ...], tuple[SlotState, SlotState]] = {}
        self.recount(())

    def recount(self, requests: Iterable[Request]) -> None:
        """Start again from these requests, whatever an interrupt left of the counts."""
        self._uses: dict[Request, _Use] = {}
        self._fields = collections.Counter(("temperature", "seeds"))
        self._stages = collections.Counter[str]()
        self._sizes = collections.Counter[_Size]()
        self._entries = collections.Counter[tuple[str, int]]()
        self._refresh()
        for request in requests:
            self.add(request, self.use_of(request))

    def use_of(self, request: Request) -> _Use:
        """It changes nothing, and may raise if a user's stage does."""
        params, config, prompt_length = request.params, self._config, len(request.prompt_ids)
        use = _Use([], [], [], [])
        if not params.stops_while_thinking:
            use.fields.append("stops_while_thinking")
        if (params.logprobs_mode or config.logprobs_mode) == "tempered":
            use.fields.append("tempered")
        for stage in config.stages:
            if not stage.is_used(params) or (stage.phase in ("cut", "temperature") and params.temperature == 0):
                continue
            if not stage.is_opt_in:
                use.fields.extend(stage.fields_used(params))
                continue
            use.stages.append(stage.name)
            use.fields.extend(HISTORY_FIELDS)
            for name, size in stage.sizes(params, config.max_length(prompt_length, params)).items():
                use.sizes.append(_Size(stage.name, name, 1 << max(size - 1, 0).bit_length()))  # Few kinds of call.
        if self._bounded_tables:
            entries = entries_of(config, prompt_length, params)
            use.entries.extend((name, entries[name]) for name in self._bounded_tables if name in entries)
        return use

    def add(self, request: Request, use: _Use) -> None:
        self._uses[request] = use
        for counter, keys in self._counted(use):
            if keys:
                counter.update(keys)
        self._refresh()

    def remove(self, request: Request) -> None:
        for counter, keys in self._counted(self._uses.pop(request)):
            if keys:
                counter -= collections.Counter(keys)
        self._refresh()

    def is_used(self, name: str) -> bool:
        return name in self._fields

    def bounds(self) -> dict[str, range]:
        """The range of the seated requests' entries, in each table on which a kernel has bounds."""
        seen: dict[str, list[int]] = {}
        for name, entry in self._entries:
            seen.setdefault(name, []).append(entry)
        return {name: range(min(entries), max(entries) + 1) for name, entries in seen.items()}

    def _counted(self, use: _Use) -> Iterator[tuple[collections.Counter[Any], list[Any]]]:
        yield self._fields, use.fields
        yield self._stages, use.stages
        yield self._sizes, use.sizes
        yield self._entries, use.entries

    def _refresh(self) -> None:
        largest = {(size.stage, size.name): size for size in sorted(self._sizes)}
        key = frozenset(self._fields), frozenset(self._stages), frozenset(largest.values())
        if key not in self._states:
            if len(self._states) >= REMEMBERED:
                self._states.clear()
            self._states[key] = self._states_with(largest.values())
        #: Both share the whole state's tensors, and lack the opt-in stages that no seated request uses. The first
        #: also lacks the unused fields.
        self.state, self.with_every_field = self._states[key]

    def _states_with(self, sizes: Collection[_Size]) -> tuple[SlotState, SlotState]:
        whole, tensors = self._whole, self._whole.tensors()
        stages = {name: dict(tables) for name, tables in (whole.stages or {}).items() if name in self._stages}
        for size in sizes:
            stages[size.stage][size.name] = size.value
        lean = SlotState(**{name: table for name, table in tensors.items() if name in self._fields}, stages=stages)
        return lean, whole if whole.stages is None else SlotState(**tensors, stages=stages)
