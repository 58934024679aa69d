"""The list of ops, and how a function joins it."""

import inspect
import operator
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from . import checks
from .state import SlotState
from .tensors import Layout

Arguments = dict[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Op:
    """An op's definition. `reference` takes CPU tensors and checks nothing."""

    name: str
    reference: Callable[..., Any]
    signature: inspect.Signature
    writes: tuple[str, ...]
    together: tuple[tuple[str, ...], ...]
    rule: Callable[[Arguments], None] | None
    example: Callable[[int], Arguments] | None
    optional: bool
    kinds: dict[str, Layout | type]
    defaults: Arguments

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """The given arguments by name. Cheaper than `Signature.bind`, and `torch.compile` can trace it."""
        if len(args) > len(self.kinds):
            raise TypeError(f"{self.name} takes at most {len(self.kinds)} arguments, not {len(args)}")
        given = dict(zip(list(self.kinds)[: len(args)], args, strict=False))  # torch 2.6 traces only equal lengths.
        for name, value in kwargs.items():
            if name not in self.kinds:
                raise TypeError(f"{self.name} has no argument {name!r}; it takes {', '.join(self.kinds)}")
            if name in given:
                raise TypeError(f"{self.name} got {name!r} both by position and by keyword")
            given[name] = value
        if missing := [name for name in self.kinds if name not in given and name not in self.defaults]:
            raise TypeError(f"{self.name} needs {', '.join(map(repr, missing))}")
        return given

    def check(self, given: Arguments, device: torch.device) -> None:
        """Refuse bad arguments, and replace read-only tensors whose last dimension is strided with copies."""
        sizes: checks.Sizes = {}
        for name, value in given.items():
            kind = self.kinds[name]
            if value is None and name in self.defaults and self.defaults[name] is None:
                continue
            if isinstance(kind, Layout):
                checks.check_tensor(name, value, kind, sizes, device)
                if value.requires_grad:
                    value = given[name] = value.detach()
                if name in self.writes:
                    checks.check_writable(name, value)
                elif not checks.has_dense_rows(name, value):
                    given[name] = value.contiguous()
            elif kind is int and not isinstance(value, bool) and hasattr(value, "__index__"):
                given[name] = _plain_int(name, value)
            elif kind is float and type(value) is int:
                given[name] = float(value)
            elif not isinstance(value, kind) or kind is int:
                raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
            elif isinstance(value, SlotState):
                _check_state(name, value, sizes, device)
        checks.check_related_sizes(sizes)
        checks.check_together(given, self.together)
        if self.rule is not None:
            self.rule(given)


def _plain_int(name: str, value: Any) -> int:
    if isinstance(value, torch.Tensor):  # Reading it would wait for the device.
        raise TypeError(f"{name} must be of type int, not Tensor")
    return value if isinstance(value, int) else operator.index(value)


def _check_state(name: str, state: SlotState, sizes: checks.Sizes, device: torch.device) -> None:
    state.check()  # Assigning to a tensor's `.data` may have changed it since the state was built.
    if state.temperature.device != device:
        raise ValueError(f"{name} is on {state.temperature.device}, but must be on {device}")
    checks.bind_size(name, "R", state.temperature.shape[0], sizes)
    if state.counts is not None:
        checks.bind_size(f"{name}.counts", "V", state.counts.shape[1], sizes)


def _without_none(hint: Any) -> Any:
    """`int` for both `int` and `int | None`."""
    return next((option for option in typing.get_args(hint) if option is not type(None)), hint)


OPS: dict[str, Op] = {}
#: Several ops in one call, which the project's own backends may offer to the `Sampler`. They are not public.
FUSED_OPS: dict[str, Op] = {}


def op(
    *,
    writes: tuple[str, ...] = (),
    together: tuple[tuple[str, ...], ...] = (),
    rule: Callable[[Arguments], None] | None = None,
    example: Callable[[int], Arguments] | None = None,
    optional: bool = False,
    catalog: dict[str, Op] = OPS,
) -> Callable[[Function], Function]:
    """Define an op by its reference.

    `writes` names the arguments it changes, `together` the optional ones that only work as a group, and `rule` makes
    any host-side check that the annotations cannot express, from shapes and plain values alone. Given a vocabulary
    size, `example` makes the arguments that `examples.batch` does not have, for `verify` and `warm_up`.

    If an `optional` op is absent or fails verification, `select` still passes, and the op raises when it is called.
    Every op added after a release must be optional, so that it stops no engine from starting.
    """

    def define(reference: Function) -> Function:
        signature = inspect.signature(reference)
        hints = typing.get_type_hints(reference, include_extras=True)
        kinds = {name: checks.layout_of(hints[name]) or _without_none(hints[name]) for name in signature.parameters}
        defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty}
        name = reference.__name__
        catalog[name] = Op(name, reference, signature, writes, together, rule, example, optional, kinds, defaults)
        return reference

    return define
