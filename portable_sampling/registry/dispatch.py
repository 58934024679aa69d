"""Turning the chosen implementations of one op into the function that engines call."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import Op
from ..ops.catalog import Arguments
from ..ops.state import SlotState
from .custom_ops import as_custom_op
from .errors import BackendError

_REMEMBERED_CALLS = 512
_UNKNOWN = object()
_DENSE = torch.strided


@dataclasses.dataclass(frozen=True)
class Implementation:
    backend: str
    function: Callable[..., Any]
    missing_keywords: frozenset[str] = frozenset()
    missing_fields: frozenset[str] = frozenset()
    note: str = ""

    @property
    def lacks(self) -> list[str]:
        return sorted(self.missing_keywords) + sorted(f"state.{field}" for field in self.missing_fields)

    def needs_more(self, op: Op, given: Arguments) -> bool:
        """Whether the call uses something that this implementation lacks."""
        for name in self.missing_keywords:
            if name in given and (isinstance(given[name], Tensor) or given[name] != op.defaults[name]):
                return True
        return any(getattr(given["state"], field) is not None for field in self.missing_fields)

    def supported(self, given: Arguments) -> Arguments:
        """The arguments without the keywords that this implementation lacks."""
        return {name: value for name, value in given.items() if name not in self.missing_keywords}

    def example(self, op: Op, given: Arguments) -> Arguments:
        """The most of an op's example that this implementation takes, still as a valid call."""
        lacking = set(self.missing_keywords)
        lacking |= {name for group in op.together if lacking.intersection(group) for name in group}
        if lacking & {"mask", "mask_rows", "rows"} and "mask" in given:
            lacking |= {"mask_rows", "rows"}
            given = given | {"mask": given["mask"][:1].repeat(len(given["logits"]), 1)}
        if self.missing_fields:
            given = given | {"state": dataclasses.replace(given["state"], **dict.fromkeys(self.missing_fields))}
        return {name: value for name, value in given.items() if name not in lacking}


def _routed(op: Op, chain: Sequence[Implementation]) -> Callable[..., Any]:
    if not chain[0].lacks:
        return chain[0].function

    def route(**given: Any) -> Any:
        for implementation in chain:
            if not implementation.needs_more(op, given):
                return implementation.function(**implementation.supported(given))
        lacks = ", ".join(chain[-1].lacks)
        raise BackendError(f"{op.name}: backend {chain[-1].backend!r} lacks {lacks}, and there is no fallback")

    return route


def _fingerprint(value: Any) -> object:
    """All that the checks can see of a value other than a plain tensor."""
    if value is None:
        return None
    if type(value) is SlotState:
        return value.temperature.shape, value.temperature.device, value.counts is not None and value.counts.shape
    return (type(value), value) if type(value) in (bool, int, float) else _UNKNOWN


def checked(
    op: Op, chain: Sequence[Implementation], device: torch.device, fake_impl: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """The first implementation, behind the op's host-side checks. Calls that it cannot take go down the chain.

    Serving repeats a few kinds of call, so those that passed untouched are remembered and not checked again.
    Given a `fake_impl` to learn shapes from, `torch.compile` calls the chain as a custom op and does not trace it.
    """
    function, names = _routed(op, chain), tuple(op.kinds)
    traced = function if fake_impl is None else as_custom_op(op, function, fake_impl)
    passed: set[object] = set()

    @functools.wraps(op.reference)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            given = op.bind(args, kwargs)
            op.check(given, device)
            return traced(**given)
        prints = [
            (v.dtype, v.shape, v.stride(), v.device, v.requires_grad)
            if type(v) is Tensor and v.layout is _DENSE
            else _fingerprint(v)
            for v in (*args, *kwargs.values())
        ]
        if (key := (*prints, *kwargs)) in passed:
            return function(**dict(zip(names, args, strict=False)), **kwargs)
        given = op.bind(args, kwargs)
        before = list(given.values())
        op.check(given, device)
        if _UNKNOWN not in prints and all(map(operator.is_, before, given.values())):
            if len(passed) >= _REMEMBERED_CALLS:
                passed.clear()
            passed.add(key)
        return function(**given)

    return call
