"""`select`: one implementation of each op, chosen once."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..ops import OPS, Op
from ..ops.pipeline import PIPELINE, composed
from ..ops.state import STATE_FIELDS
from .backend import Backend
from .candidates import Candidate, candidates
from .devices import resolve_device
from .dispatch import Implementation, checked
from .errors import BackendError, FallbackWarning
from .selected import Choice, Ops
from .signatures import SignatureError, missing_keywords
from .verification import disagreement, example_for

BACKEND_VARIABLE = "PORTABLE_SAMPLING_BACKEND"
_ABSENT = "does not implement it"


def select(
    device: torch.device | str | None = None,
    *,
    backend: str | Backend | None = None,
    strict: bool = False,
    verify: bool | None = None,
) -> Ops:
    """Choose the best available implementation of each op for a device.

    The device defaults to this machine's accelerator, or else its CPU.
    `backend`, or else `PORTABLE_SAMPLING_BACKEND`, puts one backend first; ops that it lacks fall back to the others.
    `strict` raises instead of falling back; on an accelerator, getting `eager` unasked is a fallback too.
    `verify` runs each op once against the reference and demotes the wrong ones, with a warning; by default that is done
    for backends with no `device` evidence on this kind of chip.
    """
    if not isinstance(backend, str | Backend | None):
        raise TypeError(f"backend must be a name or a Backend instance, not {backend!r}")
    device, origin = resolve_device(device), "backend="
    if backend is None:
        backend, origin = os.environ.get(BACKEND_VARIABLE, "").strip() or None, BACKEND_VARIABLE
    usable, found = candidates(device, backend, origin)
    if not usable:
        raise BackendError(f"no backend can run on {device}. Is portable-sampling installed?\n" + "\n".join(found))
    first = usable[0]
    if strict and backend is None and device.type != "cpu" and first.priority <= 0:
        problem = f"strict=True allows no fallback, and only the fallback {first.name!r} can run on {device}:"
        raise BackendError("\n  ".join((problem, *found)))

    functions: dict[str, Callable[..., Any]] = {}
    choices: dict[str, Choice] = {}
    for op in sorted(OPS.values(), key=lambda op: op.name == "sample"):  # `sample` may be composed of the others.
        choices[op.name] = choice = _choose(op, usable[:1] if strict else usable, choices, functions, device, verify)
        if choice.chain:
            functions[op.name] = checked(op, choice.chain, device, _fake_impl(op, choice, usable))
    refused = [name for name, choice in choices.items() if strict and not choice.chain and OPS[name].optional]
    functions |= {name: _refusal(name, choices.pop(name)) for name in refused}
    if unmet := [f"\n  {name}: {_reasons(choice)}" for name, choice in choices.items() if not choice.chain]:
        raise BackendError(
            ("strict=True allows no fallback" if strict else "no backend is left") + " for:" + "".join(unmet)
        )

    why = "the best available" if backend is None else f"named by {origin}"
    used = {implementation.backend for choice in choices.values() for implementation in choice.chain}
    verified = [
        candidate.name for candidate in usable if candidate.name in used and _verifies(candidate, verify, device)
    ]
    preamble = (
        f"Device: {device}",
        f"Backend: {first.name} ({why})",
        f"Verified at start-up: {'the ops taken from ' + ', '.join(verified) if verified else 'nothing'}",
        *([f"Refused under strict=True, for want of an implementation: {', '.join(refused)}"] if refused else []),
        "Found:",
        *(f"  {line}" for line in found),
    )
    identity = {"device": device, "backend": first.name, "evidence": first.evidence}
    return Ops(**identity, **functions, _choices=choices, _preamble=preamble)


def _verifies(candidate: Candidate, verify: bool | None, device: torch.device) -> bool:
    return device.type != "meta" and (not candidate.proven if verify is None else verify)


def _fake_impl(op: Op, choice: Choice, usable: list[Candidate]) -> Callable[..., Any] | None:
    """A traceable implementation, if the chosen ones are not."""
    plain = {each.name: each.functions[op.name] for each in usable if each.traceable and op.name in each.functions}
    if all(implementation.backend in plain for implementation in choice.chain):
        return None
    return next(reversed(plain.values()), None)  # The last resort is the one that takes every call.


def _refusal(name: str, choice: Choice) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise BackendError(f"strict=True allows no fallback for {name}: {_reasons(choice)}")

    return refuse


def _reasons(choice: Choice) -> str:
    return "; ".join(f"{backend}: {reason}" for backend, reason in choice.losers.items())


def _choose(
    op: Op,
    usable: list[Candidate],
    choices: Mapping[str, Choice],
    functions: Mapping[str, Callable[..., Any]],
    device: torch.device,
    verify: bool | None,
) -> Choice:
    chain: list[Implementation] = []
    losers: dict[str, str] = {}
    for candidate in usable:
        name = candidate.name
        if chain and not chain[-1].lacks:
            losers[name] = "ranks lower" if op.name in candidate.functions else _ABSENT
            continue
        offer = _offer(op, candidate, choices, functions)
        if isinstance(offer, Implementation) and _verifies(candidate, verify, device):
            fault = disagreement(op, offer, device)
            offer = f"failed verification: {fault}" if fault else offer
        if isinstance(offer, Implementation):
            chain.append(offer)
        else:
            losers[name] = offer
            if offer != _ABSENT and (chain or candidate is not usable[-1]):  # Otherwise `select` raises.
                warnings.warn(f"{op.name} of backend {name!r} is not used: {offer}", FallbackWarning, stacklevel=3)
    return Choice(tuple(chain), losers)


def _offer(
    op: Op, candidate: Candidate, choices: Mapping[str, Choice], functions: Mapping[str, Callable[..., Any]]
) -> Implementation | str:
    """A backend's implementation of an op, or why it has none."""
    name = candidate.name
    if op.name in candidate.functions:
        function = candidate.functions[op.name]
        try:
            keywords = missing_keywords(op, function)
        except SignatureError as error:
            return f"refused for its signature: {error}"
        fields = frozenset(STATE_FIELDS if "state" in op.kinds else ()) - candidate.state_fields
        implementation = Implementation(name, function, keywords, fields, candidate.notes.get(op.name, ""))
        if fields:
            try:
                example_for(op, implementation, torch.device("cpu"))
            except (TypeError, ValueError) as error:
                return f"refused for its state_fields: {error}"
        return implementation
    if op.name != "sample" or not all(step in functions for step in PIPELINE):
        return _ABSENT
    # Another backend's fused `sample` would bypass the single ops that this one has won.
    if own := [step for step in PIPELINE if choices[step].chain[0].backend == name]:
        steps = "its single ops" if len(own) == len(PIPELINE) else f"the single ops, with its {', '.join(own)}"
        return Implementation(name, composed(functions), note=f"composed of {steps}")
    return _ABSENT
