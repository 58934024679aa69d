"""Which backends can run on a device, in order, and what each offers."""

import contextvars
import dataclasses
import difflib
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..ops import FUSED_OPS, OPS
from ..stages.table import STAGES_BY_NAME
from .backend import Backend, Evidence
from .discovery import discover
from .errors import BackendError, InstallHint, describe
from .reference import Reference
from .tuning import named_table, why_unused

#: The backends whose methods this thread is in. If one calls `select`, it must not be asked again.
starting: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("starting", default=())


@dataclasses.dataclass(frozen=True)
class Candidate:
    name: str
    priority: int
    state_fields: frozenset[str]
    fuses: tuple[str, ...]
    functions: Mapping[str, Callable[..., Any]]
    notes: Mapping[str, str]
    evidence: Evidence
    proven: bool
    traceable: bool
    #: Why the user's table of launch shapes, if there is one, does nothing for this backend.
    unused_table: str | None


def candidates(
    device: torch.device, wanted: str | Backend | None, origin: str, below: Backend | None = None
) -> tuple[list[Candidate], list[str]]:
    """The usable backends, best first, and a line about each one that was found."""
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
        # The chip that a stand-in speaks for could fall back only to plain torch, and its report must say so.
        for name, outcome in outcomes.items():
            if name != wanted and isinstance(outcome, Candidate) and not outcome.traceable:
                outcomes[name] = f"it is native code for this device, and {wanted!r} stands in for another"
    usable = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Candidate)}
    # `cpu` loses a tie, so that whatever outranks `eager` outranks it too.
    order = sorted(usable, key=lambda name: (name != wanted, -usable[name].priority, name == "cpu", name))
    lines = [f"{name}: {_standing(usable[name], usable)}" for name in order]
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            lines.append(type(outcome)(f"{name}: not used: {outcome}"))
    return [usable[name] for name in order], lines


def _ranks_below(backend: Backend, other: Backend) -> bool:
    if backend.name in (other.name, "eager", Reference.name):  # Everyone may fall back to the last two.
        return backend.name != other.name
    return (backend.priority, backend.name != "cpu") < (other.priority, True)


def _examine(name: str, backend: Backend | str, device: torch.device, by_name: bool) -> Candidate | str:
    if isinstance(backend, str):
        return backend
    if isinstance(backend, Reference) and not by_name:
        return "it is the slow definition, used only when asked for by name"
    if name in starting.get():
        return "it called select itself"
    token = starting.set((*starting.get(), name))
    try:
        if reason := backend.unavailable(device):
            return _text(reason)
        if (evidence := backend.evidence(device)) != "device" and not by_name:
            return f"here it would be {evidence}, so it is used only when asked for by name"
        functions = dict(backend.implementations(device))
        notes = {op: _text(note) for op, note in backend.notes(device).items()}
        fields, priority = frozenset(backend.state_fields), operator.index(backend.priority)
        fuses = (backend.fuses,) if isinstance(backend.fuses, str) else tuple(backend.fuses)
        proven = backend.proven(device)
        unused = why_unused(table, name, backend.tuning(device)) if (table := named_table()) else None
        return Candidate(name, priority, fields, fuses, functions, notes, evidence, proven, backend.traceable, unused)
    except (Exception, SystemExit) as error:  # A broken plugin must not stop an engine from starting.
        return f"it failed to start: {describe(error)}"
    finally:
        starting.reset(token)


def _text(remark: object) -> str:
    return remark if isinstance(remark, InstallHint) else str(remark)


def _standing(candidate: Candidate, usable: Mapping[str, Candidate]) -> str:
    priority = candidate.priority
    text = f"available, priority {priority}, evidence {candidate.evidence}"
    tied = [name for name, other in usable.items() if other is not candidate and other.priority == priority]
    if tied and "cpu" not in (candidate.name, *tied):
        text += f"; ties with {', '.join(tied)}, so names decide"
    if unknown := sorted(map(str, candidate.functions.keys() - OPS.keys() - FUSED_OPS.keys())):
        text += f"; offers unknown ops, which are ignored: {', '.join(unknown)}"
    if unknown := sorted(map(str, set(candidate.fuses) - STAGES_BY_NAME.keys())):
        text += f"; fuses unknown stages, which are ignored: {', '.join(unknown)}"
    return text
