"""Turning the chosen implementations of one op into the function that engines call."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..ops import Op
from ..ops.catalog import Arguments
from ..stages.base import Implementations, Stages
from ..stages.pipeline import applied, call_of, remaining
from .custom_ops import as_custom_op
from .devices import is_exporting
from .errors import BackendError
from .gradients import guard_gradient
from .implementation import Implementation
from .kinds import REMEMBERED, kind_of
from .prepared import Preparable

_Repeat = Callable[[tuple[Any, ...], Arguments], Any]


class Dispatcher:
    """An op's implementations, behind its host-side checks. Calls that the first cannot take go down the chain.

    Serving repeats a few kinds of call, so those that passed untouched are remembered and not checked again.
    """

    def __init__(
        self, op: Op, device: torch.device, verify: Callable[[Op, Arguments], None], others: Implementations
    ) -> None:
        """`verify` sees each new kind of call before it runs, and may answer with `use`. `others` holds every op."""
        self._op, self._device, self._verify, self._others = op, device, verify, others
        self._repeats: dict[Hashable, _Repeat] = {}
        self._custom_op: Callable[..., Any] | None = None
        #: What engines call.
        self.call = self._entry()

    def use(
        self, chain: Sequence[Implementation], fake_impl: Callable[..., Any] | None, exported: Sequence[Implementation]
    ) -> None:
        """Given a `fake_impl` to learn shapes from, `torch.compile` calls the chain as a custom op, untraced.

        So does `torch.export`, unless there is an `exported` chain for it to trace instead.
        """
        self._chain, self._exported = tuple(chain), tuple(exported)
        self._is_bounded = any(implementation.bounds for implementation in chain)
        if fake_impl is not None and self._custom_op is None:
            self._custom_op = as_custom_op(self._op, self._run_checked, fake_impl)
        self._repeats.clear()

    def prepared(self, *args: Any) -> Callable[..., Any]:
        """For a caller that knows when it repeats a kind of call: what runs this kind, with no check at all.

        Both take every argument by position.
        """
        given = self._op.bind(args, {})
        untouched = self._check(given)
        self._verify(self._op, given)
        function = self._function_for_kind(given)
        return function.prepare(**given) if untouched and isinstance(function, Preparable) else self.call

    def _function_for(self, chain: Sequence[Implementation], given: Arguments) -> Callable[..., Any]:
        for implementation in chain:
            if not implementation.takes(self._op, given):
                continue
            if first := implementation.unfused(given):
                return functools.partial(self._in_two_parts, first)
            return implementation.run_supported if implementation.missing_keywords else implementation.function
        if not chain:
            raise BackendError(f"no backend serves {self._op.name}")
        lacks = ", ".join(chain[-1].lacks)
        raise BackendError(f"{self._op.name}: backend {chain[-1].backend!r} lacks {lacks}, and there is no fallback")

    def _function_for_kind(self, given: Arguments) -> Callable[..., Any]:
        """What is promised about values is no part of a kind, so it is asked at every call."""
        return self._run if self._is_bounded else self._function_for(self._chain, given)

    def _run(self, **given: Any) -> Any:
        return self._function_for(self._chain, given)(**given)

    def _in_two_parts(self, first: Stages, **given: Any) -> Any:
        """Partial fusion: these stages as single ops, then `sample` for what is left."""
        call = call_of(given)
        return self.call(*remaining(call, first, applied(self._others, first, call)))

    def _entry(self) -> Callable[..., Any]:
        op, is_compiling = self._op, torch.compiler.is_compiling

        @functools.wraps(op.reference)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                given = op.bind(args, kwargs)
                self._check_arguments(given)
                if self._exported and is_exporting():
                    return self._function_for(self._exported, given)(**given)
                return (self._run if self._custom_op is None else self._custom_op)(**given)
            repeats = self._repeats  # Not from the closure, all of which torch 2.6 traces.
            kind = kind_of((*args, *kwargs.values()) if kwargs else args)
            key = (kind, *kwargs) if kwargs else kind
            if (repeat := repeats.get(key)) is not None:
                return repeat(args, kwargs)
            given = op.bind(args, kwargs)
            untouched = self._check(given)
            self._verify(op, given)
            if untouched and kind is not None:
                if len(repeats) >= REMEMBERED:
                    repeats.clear()
                repeats[key] = functools.partial(self._second_call, key)
            return self._run(**given)

        return call

    def _check(self, given: Arguments) -> bool:
        """Whether the checks left every argument as it was."""
        before = list(given.values())
        self._check_arguments(given)
        return all(map(operator.is_, before, given.values()))

    def _check_arguments(self, given: Arguments) -> None:
        logits = given.get("logits")
        self._op.check(given, self._device)
        if logits is not None and logits.requires_grad:
            guard_gradient(self._op, logits)

    def _run_checked(self, **given: Any) -> Any:
        self._verify(self._op, given)
        return self._run(**given)

    def _second_call(self, key: Hashable, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Only a kind that comes again is worth preparing."""
        op = self._op
        given = op.bind(args, kwargs)
        function = self._function_for_kind(given)
        if isinstance(function, Preparable):
            repeat = _by_position(op, function.prepare(**op.defaults | given), list(given))
        else:
            repeat = _by_keyword(tuple(op.kinds), function)
        self._repeats[key] = repeat
        return repeat(args, kwargs)


def _by_keyword(names: tuple[str, ...], function: Callable[..., Any]) -> _Repeat:
    return lambda args, kwargs: function(**dict(zip(names, args, strict=False)), **kwargs)


def _by_position(op: Op, run: Callable[..., Any], given: list[str]) -> _Repeat:
    absent = [name for name in op.kinds if name not in given]
    defaults, names = [op.defaults[name] for name in absent], given + absent
    if names == list(op.kinds):
        return lambda args, kwargs: run(*args, *kwargs.values(), *defaults)
    in_order = operator.itemgetter(*map(names.index, op.kinds))
    return lambda args, kwargs: run(*in_order((*args, *kwargs.values(), *defaults)))
