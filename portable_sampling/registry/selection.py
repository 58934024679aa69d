"""`select`: one implementation of each op, chosen once."""

import functools
import os
import warnings

import torch

from ..ops import OPS
from .backend import Backend
from .candidates import candidates, starting
from .choices import Chooser
from .devices import resolve_device
from .errors import BackendError, Curable, FallbackWarning
from .selected import Ops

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
            if isinstance(remark, Curable):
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
