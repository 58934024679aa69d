"""The catalog of ops, and the decorator that adds an op to it."""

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
    """An op's definition. Its `reference` takes CPU tensors, and does not check its arguments."""

    name: str
    reference: Callable[..., Any]
    signature: inspect.Signature
    writes: tuple[str, ...]
    together: tuple[tuple[str, ...], ...]
    rule: Callable[[Arguments], None] | None
    example: Callable[[int], Arguments] | None
    outcome: Callable[[Arguments], Arguments] | None
    takes_any_stage: bool
    optional: bool
    kinds: dict[str, Layout | type]
    defaults: Arguments

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """Return the given arguments by name. Unlike `Signature.bind`, this is quick and can be compiled."""
        if len(args) > len(self.kinds):
            raise TypeError(f"{self.name} takes at most {len(self.kinds)} arguments, not {len(args)}")
        given = dict(zip(list(self.kinds)[: len(args)], args, strict=False))  # torch 2.6 needs equal lengths.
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
        """Raise an error for a bad argument, and put the others in the form that backends expect, in place.

        A read-only tensor whose last dimension is not contiguous is replaced by a copy.
        """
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
    """Return the type without its `| None`."""
    return next((option for option in typing.get_args(hint) if option is not type(None)), hint)


OPS: dict[str, Op] = {}
#: Ops that do the work of several others in one call. A backend may provide them to the `Sampler`.
FUSED_OPS: dict[str, Op] = {}


def op(
    *,
    writes: tuple[str, ...] = (),
    together: tuple[tuple[str, ...], ...] = (),
    rule: Callable[[Arguments], None] | None = None,
    example: Callable[[int], Arguments] | None = None,
    outcome: Callable[[Arguments], Arguments] | None = None,
    takes_any_stage: bool = False,
    optional: bool = False,
    catalog: dict[str, Op] = OPS,
) -> Callable[[Function], Function]:
    """Make a decorator that defines an op from its reference function.

    - `writes` names the arguments that the op changes in place.
    - `together` lists the groups of optional arguments that must be given together or not at all.
    - `rule` makes any check that the annotations cannot express. It may read shapes and plain values only.
    - `example` takes a vocabulary size, and returns the arguments that `examples.batch` lacks. Verification and warm-up
      use them, so they have that batch's 8 rows, 5 requests and 4 slots. Each argument must change the result.
    - `outcome` is for an op whose implementations may write different values. It takes a call's arguments after the
      call, on the CPU, and returns what verification compares in their place.
    - `takes_any_stage` says that `Backend.fuses` does not apply to the op, although it has a `SlotState`.
    - `optional` lets `select` succeed even if no backend provides the op or passes its verification. Calling the op
      then raises an error. Every op that is added after a release must be optional, so that it cannot stop an engine
      from starting.
    """

    def define(reference: Function) -> Function:
        signature = inspect.signature(reference)
        hints = typing.get_type_hints(reference, include_extras=True)
        kinds = {name: checks.layout_of(hints[name]) or _without_none(hints[name]) for name in signature.parameters}
        defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty}
        name = reference.__name__
        traits = writes, together, rule, example, outcome, takes_any_stage, optional
        catalog[name] = Op(name, reference, signature, *traits, kinds, defaults)
        return reference

    return define
