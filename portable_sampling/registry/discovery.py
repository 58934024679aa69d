"""Finding the backends that can run on a device, and ranking them. Ours are found exactly as anyone else's."""

import contextvars
import dataclasses
import difflib
import operator
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoint, distributions
from typing import Any

import torch

from ..ops import FUSED_OPS, OPS
from ..stages.table import STAGES_BY_NAME
from .backend import Backend, Evidence
from .errors import BackendError, InstallHint, describe
from .reference import Reference
from .tuning import named_table, why_unused

GROUP = "portable_sampling.backends"

#: The backends whose methods this thread is running. If one of them calls `select`, that call must leave them out.
starting: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("starting", default=())


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A backend that can run on the device, with its answers for that device."""

    name: str
    priority: int
    fuses: tuple[str, ...]
    functions: Mapping[str, Callable[..., Any]]
    notes: Mapping[str, str]
    evidence: Evidence
    proven: bool
    traceable: bool
    #: If the user named a table of launch shapes that has nothing for this backend: the warning to give.
    unused_table: str | None


def discover() -> dict[str, Backend | str]:
    """Load every installed backend. One that cannot be loaded is represented by the reason."""
    entries, unreadable = _entry_points()
    found: dict[str, Backend | str] = dict(unreadable)
    sources = {Reference.name: "portable_sampling"}
    for entry in sorted(entries, key=lambda entry: (entry.name, entry.value)):
        if sources.setdefault(entry.name, entry.value) == entry.value:
            found[entry.name] = _load(entry)
        else:
            found[f"{entry.name} ({entry.value})"] = f"its name is taken by {sources[entry.name]}"
    return found | {Reference.name: Reference()}


def _entry_points() -> tuple[list[EntryPoint], dict[str, str]]:
    """Read one distribution at a time, because `importlib.metadata.entry_points` raises if any file is malformed."""
    by_distribution: dict[str, list[EntryPoint]] = {}
    unreadable = {}
    for distribution in distributions():
        name = "a distribution"
        try:
            if GROUP in (distribution.read_text("entry_points.txt") or ""):
                name = distribution.name
                # Of two installed copies, the first on the path is the one that gets imported.
                by_distribution.setdefault(name, list(distribution.entry_points.select(group=GROUP)))
        except Exception as error:
            unreadable[f"({name})"] = f"its entry points cannot be read: {describe(error)}"
    return [entry for entries in by_distribution.values() for entry in entries], unreadable


def _load(entry: EntryPoint) -> Backend | str:
    try:
        loaded = entry.load()
        backend = loaded() if isinstance(loaded, type) else loaded
    except (Exception, SystemExit) as error:  # A broken plugin must not stop an engine from starting.
        return f"failed to import {entry.value}: {describe(error)}"
    if not isinstance(backend, Backend):
        return f"{entry.value} is not a portable_sampling.Backend"
    if backend.name != entry.name:
        return f"{entry.value} calls itself {backend.name!r}, but its entry point is named {entry.name!r}"
    if not isinstance(backend.priority, int):
        return f"{entry.value} has priority {backend.priority!r}, which is not an int"
    return backend


def candidates(
    device: torch.device, wanted: str | Backend | None, origin: str, below: Backend | None = None
) -> tuple[list[Candidate], list[str]]:
    """Return the usable backends with the best first, and a line for `explain` about every backend that was found.

    `wanted` goes first, and `origin` says where the user named it. `below` is as in `select`.
    """
    found = discover()
    for name, backend in found.items():
        if below is not None and isinstance(backend, Backend) and not _ranks_below(backend, below):
            found[name] = f"it does not rank below {below.name or type(below).__name__!r}"
    if isinstance(wanted, Backend):
        found[wanted.name or type(wanted).__name__] = wanted
        wanted = wanted.name or type(wanted).__name__
    if wanted is not None and wanted not in found:
        guess = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(wanted.lower(), found, n=1))
        raise BackendError(f"{origin} names {wanted!r}, but the backends are: {', '.join(sorted(found))}.{guess}")

    outcomes = {name: _examine(name, backend, device, name == wanted) for name, backend in found.items()}
    if wanted is not None and isinstance(outcomes[wanted], str):
        raise BackendError(f"backend {wanted!r} cannot run on {device}: {outcomes[wanted]}")
    if wanted is not None and getattr(outcomes[wanted], "evidence", None) != "device":
        # The real chip could fall back only to plain torch, so a simulated run must not fall back to anything else.
        for name, outcome in outcomes.items():
            if name != wanted and isinstance(outcome, Candidate) and not outcome.traceable:
                outcomes[name] = f"it is native code for this device, and {wanted!r} stands in for another"
    usable = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Candidate)}
    order = sorted(usable, key=lambda name: (name != wanted, -usable[name].priority, name))
    lines = [f"{name}: {_describe(usable[name], usable)}" for name in order]
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            lines.append(type(outcome)(f"{name}: not used: {outcome}"))  # An `InstallHint` stays one.
    return [usable[name] for name in order], lines


def _ranks_below(backend: Backend, other: Backend) -> bool:
    if backend.name in (other.name, "eager", Reference.name):  # Every backend may fall back to the last two.
        return backend.name != other.name
    return backend.priority < other.priority


def _examine(name: str, backend: Backend | str, device: torch.device, is_named: bool) -> Candidate | str:
    """Ask a backend about the device. Returns the reason if the backend cannot be used."""
    if isinstance(backend, str):
        return backend
    if isinstance(backend, Reference) and not is_named:
        return "it is the slow definition, used only when asked for by name"
    if name in starting.get():
        return "it called select itself"
    if hasattr(backend, "state_fields"):  # Its `sample` would be given tables that it ignores.
        return "it sets state_fields, which nothing reads: name the stages that its sample applies in fuses"
    token = starting.set((*starting.get(), name))
    try:
        if reason := backend.unavailable(device):
            return _text(reason)
        if (evidence := backend.evidence(device)) != "device" and not is_named:
            return f"here it would be {evidence}, so it is used only when asked for by name"
        return Candidate(
            name=name,
            priority=operator.index(backend.priority),
            fuses=(backend.fuses,) if isinstance(backend.fuses, str) else tuple(backend.fuses),
            functions=dict(backend.implementations(device)),
            notes={op: _text(note) for op, note in backend.notes(device).items()},
            evidence=evidence,
            proven=backend.proven(device),
            traceable=backend.traceable,
            unused_table=why_unused(table, name, backend.tuning(device)) if (table := named_table()) else None,
        )
    except (Exception, SystemExit) as error:  # A broken plugin must not stop an engine from starting.
        return f"it failed to start: {describe(error)}"
    finally:
        starting.reset(token)


def _text(remark: object) -> str:
    return remark if isinstance(remark, InstallHint) else str(remark)


def _describe(candidate: Candidate, usable: Mapping[str, Candidate]) -> str:
    priority = candidate.priority
    text = f"available, priority {priority}, evidence {candidate.evidence}"
    if tied := [name for name, other in usable.items() if other is not candidate and other.priority == priority]:
        text += f"; ties with {', '.join(tied)}, so names decide"
    if unknown := sorted(map(str, candidate.functions.keys() - OPS.keys() - FUSED_OPS.keys())):
        text += f"; offers unknown ops, which are ignored: {', '.join(unknown)}"
    if unknown := sorted(map(str, set(candidate.fuses) - STAGES_BY_NAME.keys())):
        text += f"; fuses unknown stages, which are ignored: {', '.join(unknown)}"
    return text
