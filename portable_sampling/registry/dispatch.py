"""Turning the chosen implementations of one op into the function that engines call."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import Op
from ..ops.catalog import Arguments
from .capturing import is_exporting
from .custom_ops import as_custom_op
from .errors import BackendError
from .kinds import REMEMBERED, kind_of
from .prepared import Preparable

_Repeat = Callable[[tuple[Any, ...], Arguments], Any]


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
    if chain and not chain[0].lacks:
        return chain[0].function

    def route(**given: Any) -> Any:
        for implementation in chain:
            if not implementation.needs_more(op, given):
                return implementation.function(**implementation.supported(given))
        lacks = ", ".join(chain[-1].lacks)
        raise BackendError(f"{op.name}: backend {chain[-1].backend!r} lacks {lacks}, and there is no fallback")

    return route


class Dispatcher:
    """An op's implementations, behind its host-side checks. Calls that the first cannot take go down the chain.

    Serving repeats a few kinds of call, so those that passed untouched are remembered and not checked again.
    """

    def __init__(self, op: Op, device: torch.device, verify: Callable[[Op, Arguments], None]) -> None:
        """`verify` sees each new kind of call before it runs, and may answer with `use`."""
        self._op, self._device, self._verify = op, device, verify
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
        self.function = _routed(self._op, chain)
        if fake_impl is not None and self._custom_op is None:
            self._custom_op = as_custom_op(self._op, self._run_checked, fake_impl)
        self._exported = _routed(self._op, exported) if exported else None
        self._repeats.clear()

    def prepared(self, *args: Any) -> Callable[..., Any]:
        """For a caller that knows when it repeats a kind of call: what runs this kind, with no check at all.

        Both take every argument by position.
        """
        given = self._op.bind(args, {})
        untouched = self._check(given)
        self._verify(self._op, given)
        return self.function.prepare(**given) if untouched and isinstance(self.function, Preparable) else self.call

    def _entry(self) -> Callable[..., Any]:
        op, device, repeats, is_compiling = self._op, self._device, self._repeats, torch.compiler.is_compiling

        @functools.wraps(op.reference)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                given = op.bind(args, kwargs)
                op.check(given, device)
                if self._exported is not None and is_exporting():
                    return self._exported(**given)
                return (self.function if self._custom_op is None else self._custom_op)(**given)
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
            return self.function(**given)

        return call

    def _check(self, given: Arguments) -> bool:
        """Whether the checks left every argument as it was."""
        before = list(given.values())
        self._op.check(given, self._device)
        return all(map(operator.is_, before, given.values()))

    def _run_checked(self, **given: Any) -> Any:
        self._verify(self._op, given)
        return self.function(**given)

    def _second_call(self, key: Hashable, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Only a kind that comes again is worth preparing."""
        function, op = self.function, self._op
        given = op.bind(args, kwargs)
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
