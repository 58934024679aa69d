"""`select`: one implementation of each op, chosen once."""

import functools
import os
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, NoReturn

import torch

from ..ops import OPS
from ..stages.table import STAGES_BY_NAME
from .backend import Backend, Evidence
from .candidates import candidates, starting
from .choices import Choice, Chooser
from .devices import resolve_device
from .errors import BackendError, FallbackWarning, InstallHint
from .limits import promise
from .typed import TypedOps
from .warming import LONG_K, warm_up


class Ops(TypedOps):
    """One implementation of every op for one device, as attributes: `ops.sample(...)`. Immutable; made by `select`."""

    #: The device that every tensor must be on.
    device: torch.device
    #: The name of the backend that was asked for, or of the best available one.
    backend: str
    #: What a run of that backend shows: "device", "simulated", "compiled" or "interpreted".
    evidence: Evidence

    _chooser: Chooser
    _preamble: tuple[str, ...]

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    @property
    def providers(self) -> Mapping[str, str]:
        """The name of the backend that won each op."""
        return MappingProxyType({name: choice.chain[0].backend for name, choice in self._choices.items()})

    @property
    def _choices(self) -> Mapping[str, Choice]:
        self._chooser.settle()
        return {name: choice for name, choice in self._chooser.choices.items() if name in OPS and choice.chain}

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("Ops is immutable: call select() again for another choice")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __deepcopy__(self, memo: object) -> "Ops":
        return self

    def __repr__(self) -> str:
        return f"<Ops {self.backend} on {self.device}>"

    def explain(self) -> str:
        """For people: which backends were found, and for each op who won, who lost and why."""
        choices = self._choices
        lines, width = [*self._preamble, "Ops:"], max(map(len, OPS))
        for name, choice in choices.items():
            winner = choice.chain[0]
            remarks = [winner.note] if winner.note else []
            if name == "sample" and (unfused := [stage for stage in STAGES_BY_NAME if stage not in winner.fuses]):
                remarks.append(f"single ops run before it for {', '.join(unfused)}")
            for implementation, fallback in zip(choice.chain, (*choice.chain[1:], None), strict=True):
                if implementation.lacks:
                    fate = f"go to {fallback.backend}" if fallback else "are refused"
                    remarks.append(f"calls with {', '.join(implementation.lacks)} {fate}")
            remarks += [f"{backend}: {reason}" for backend, reason in choice.losers.items()]
            lines.append(f"  {name:<{width}}  {winner.backend}" + (f"  ({'; '.join(remarks)})" if remarks else ""))
        for name in OPS:
            if name not in choices:
                lines.append(f"  {name:<{width}}  nobody, so a call raises  ({self._chooser.choices[name].reasons})")
        return "\n".join(lines)

    def within(self, **bounds: range | int) -> AbstractContextManager[None]:
        """Inside `with ops.within(top_k=range(1, 65))`, you promise that of every slot that this thread's calls name.

        A kernel that `accepts` only such values can then serve them. A captured call keeps relying on the promise.
        """
        return promise(bounds)

    def warm_up(self, vocab_size: int, dtype: torch.dtype) -> None:
        """Run every op in every variant, so that no later call with this vocabulary and dtype compiles anything.

        The backends that `select` verifies are verified in this dtype too.
        """
        every = self._chooser.choices
        warm_up(self._chooser, vocab_size, dtype, every, every, most_logprobs=LONG_K, rare=True)


BACKEND_VARIABLE = "PORTABLE_SAMPLING_BACKEND"


def select(
    device: torch.device | str | None = None,
    *,
    backend: str | Backend | None = None,
    strict: bool = False,
    verify: bool | None = None,
    below: Backend | None = None,
) -> Ops:
    """Choose the best available implementation of each op for a device.

    The device defaults to this machine's accelerator, or else its CPU.
    `backend`, or else `PORTABLE_SAMPLING_BACKEND`, puts one backend first; ops that it lacks fall back to the others.
    `strict` raises instead of falling back; on an accelerator, getting `eager` unasked is a fallback too.
    `verify` runs each op once against the reference and demotes the wrong ones, with a warning; by default that is done
    for backends with no `device` evidence on this kind of chip. `warm_up` does it again in the dtype that will serve.
    `below` is for a backend that hands work to the next one: it chooses among those that rank below that backend.
    """
    if not isinstance(backend, str | Backend | None):
        raise TypeError(f"backend must be a name or a Backend instance, not {backend!r}")
    if not isinstance(below, Backend | None):
        raise TypeError(f"below must be a Backend instance, not {below!r}")
    device, origin = resolve_device(device), "backend="
    if backend is None and below is None and not starting.get():  # The variable may name the backend that is calling.
        backend, origin = os.environ.get(BACKEND_VARIABLE, "").strip() or None, BACKEND_VARIABLE
    usable, found = candidates(device, backend, origin, below)
    if not usable:
        raise BackendError(f"no backend can run on {device}. Is portable-sampling installed?\n" + "\n".join(found))
    first = usable[0]
    if strict and backend is None and device.type != "cpu" and first.priority <= 0:
        problem = f"strict=True allows no fallback, and only the fallback {first.name!r} can run on {device}:"
        raise BackendError("\n  ".join((problem, *found)))
    if below is None and not starting.get():
        fell = found if backend is None and first.priority <= 0 else []
        for remark in (*fell, *first.notes.values()):
            if isinstance(remark, InstallHint):
                _warn_once(f"{device.type} devices will sample in plain torch, which is slow. {remark}")
        if all(each.unused_table for each in usable):
            warnings.warn(str(first.unused_table), RuntimeWarning, stacklevel=2)

    chooser = Chooser(usable, device, strict, verify)
    functions = {name: dispatcher.call for name, dispatcher in chooser.dispatchers.items() if name in OPS}
    choices = chooser.choices
    refused = [name for name in OPS if not chooser.serves(name)]
    if unmet := {name: choices[name] for name in refused if not OPS[name].optional}:
        raise BackendError(chooser.nothing_left(unmet))

    why = "the best available" if backend is None else f"named by {origin}"
    used = {implementation.backend for choice in choices.values() for implementation in choice.chain}
    verified = [name for name in chooser.doubted if name in used]
    preamble = (
        f"Device: {device}",
        f"Backend: {first.name} ({why})",
        f"Verified at start-up: {'the ops taken from ' + ', '.join(verified) if verified else 'nothing'}",
        *([f"Refused when called, for want of an implementation: {', '.join(refused)}"] if refused else []),
        "Found:",
        *(f"  {line}" for line in found),
    )
    identity = {"device": device, "backend": first.name, "evidence": first.evidence}
    return Ops(**identity, **functions, _chooser=chooser, _preamble=preamble)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=3)
