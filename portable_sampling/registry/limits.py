"""`accepts`: how an implementation limits the dtypes, the sizes and the values of the calls that it takes."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops import OPS, Op
from ..ops.catalog import Arguments
from ..ops.state import STATE_LAYOUTS
from ..ops.tensors import INDEX_DTYPES, LOGIT_DTYPES, Layout

#: By name: the range of a size, or of the values in a slot table.
Ranges = Mapping[str, range]

_declared: contextvars.ContextVar[Ranges | None] = contextvars.ContextVar("declared_ranges", default=None)


def as_ranges(what: str, given: Mapping[str, range | int] | None) -> Ranges:
    """Check a user's ranges. An int stands for the range from 0 up to and including it."""
    ranges = {}
    for name, allowed in dict(given or {}).items():
        ranges[name] = each = range(allowed + 1) if type(allowed) is int else allowed
        if not isinstance(each, range) or not each or each.step < 0:
            raise ValueError(f"{what}{name!r} must be a rising range, or the largest value, not {allowed!r:.80}")
    return ranges  # type: ignore[return-value]


def declared_ranges() -> Ranges:
    """The ranges that `Ops.within` has declared. A compiled call may run under any of them, so it relies on none."""
    return {} if torch.compiler.is_compiling() else _declared.get() or {}


def declare_ranges(given: Mapping[str, range | int]) -> contextlib.AbstractContextManager[None]:
    """Add to the declared ranges, for the length of a `with` block."""
    if unknown := [name for name in given if name not in _every_table_of_ints()]:
        raise ValueError(f"no op has a table of ints called {unknown[0]!r}")
    return _declaring(as_ranges("the bound on ", given))


@contextlib.contextmanager
def _declaring(ranges: Ranges) -> Iterator[None]:
    token = _declared.set({**declared_ranges(), **ranges})
    try:
        yield
    finally:
        _declared.reset(token)


@functools.cache
def _every_table_of_ints() -> frozenset[str]:
    return frozenset(name for op in OPS.values() for name in _tables_of_ints(op))


def _tables_of_ints(op: Op) -> list[str]:
    return [name for name, layout in _layouts(op).items() if layout.shape == "[R]" and torch.int32 in layout.dtypes]


def _layouts(op: Op) -> dict[str, Layout]:
    own = {name: kind for name, kind in op.kinds.items() if isinstance(kind, Layout)}
    return own | STATE_LAYOUTS if "state" in op.kinds else own


def tensors_of(given: Arguments) -> dict[str, Tensor]:
    """A call's tensors by name, including the fields of its state."""
    own = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    return own | given["state"].tensors() if "state" in given else own


def _span(allowed: range) -> str:
    return f"{allowed[0]} to {allowed[-1]}" + (f" in steps of {allowed.step}" if allowed.step > 1 else "")


def _covers(allowed: range, declared: range | None) -> bool:
    if declared is None or declared[0] not in allowed or declared[-1] not in allowed:
        return False
    return len(declared) == 1 or declared.step % allowed.step == 0


@dataclasses.dataclass(frozen=True)
class Limits:
    """The arguments of `accepts`."""

    dtypes: tuple[torch.dtype, ...]
    sizes: Ranges
    bounds: Ranges

    def problem(self, op: Op) -> str | None:
        """Say so if these limits name a size or a table that the op does not have."""
        dims, tables = sorted({dim for layout in _layouts(op).values() for dim, _ in layout.dims}), _tables_of_ints(op)
        for what, named, known in (("size", self.sizes, dims), ("table of ints", self.bounds, tables)):
            if unknown := [name for name in named if name not in known]:
                return f"{op.name} has no {what} {unknown[0]!r}; it has {', '.join(known) or 'none'}"
        return None

    @property
    def declined(self) -> list[str]:
        """Describe the calls that these limits send to the next backend."""
        dtypes = " or ".join(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        return [
            *([f"a dtype other than {dtypes}"] if dtypes else []),
            *(f"{dim} outside {_span(allowed)}" for dim, allowed in self.sizes.items()),
            *(f"{name} not known to be {_span(allowed)}" for name, allowed in self.bounds.items()),
        ]

    def takes(self, op: Op, given: Arguments, ranges: Ranges) -> bool:
        layouts, tensors = _layouts(op), tensors_of(given)
        for name, tensor in tensors.items():
            if tensor.dtype not in self._dtypes_for(layouts[name]):
                return False
            for (dim, extra), size in zip(layouts[name].dims, tensor.shape, strict=True):
                if dim in self.sizes and not _has(self.sizes[dim], size - extra):
                    return False
        absent = range(1)  # An absent table turns its feature off, just as entries of 0 do.
        return all(
            _covers(allowed, ranges.get(name) if name in tensors else absent) for name, allowed in self.bounds.items()
        )

    def nearest(self, op: Op, given: Arguments) -> Arguments:
        """Convert a call to dtypes and values that these limits take. Its sizes do not change."""
        layouts, changed = _layouts(op), {}
        tensors = tensors_of(given)
        for name in self.bounds:
            if name not in tensors and 0 not in self.bounds[name] and "temperature" in tensors:
                tensors = tensors | {name: torch.zeros_like(tensors["temperature"], dtype=torch.int32)}
        for name, tensor in tensors.items():
            if tensor.dtype not in (dtypes := self._dtypes_for(layouts[name])):
                changed[name] = tensor = tensor.to(dtypes[0])
            if allowed := self.bounds.get(name):
                above_least = tensor.clamp(allowed[0], min(allowed[-1], 2**31 - 1)) - allowed[0]
                changed[name] = above_least // allowed.step * allowed.step + allowed[0]
        if "state" in given:
            fields = {name: changed.pop(name) for name in STATE_LAYOUTS if name in changed}
            given = given | {"state": dataclasses.replace(given["state"], **fields)}
        return given | changed

    def nearest_vocab(self, size: int) -> int:
        allowed = self.sizes.get("V", range(size, size + 1))
        return allowed[min(max(-((allowed[0] - size) // allowed.step), 0), len(allowed) - 1)]

    def _dtypes_for(self, layout: Layout) -> tuple[torch.dtype, ...]:
        return tuple(dtype for dtype in self.dtypes if dtype in layout.dtypes) or layout.dtypes


def _has(allowed: range, size: int) -> bool:
    """`size in allowed`, for a size that may be symbolic under `torch.compile`."""
    return allowed[0] <= size <= allowed[-1] and (size - allowed[0]) % allowed.step == 0


class Limited:
    """A function with its limits, as `accepts` returns it."""

    def __init__(self, function: Callable[..., Any], limits: Limits) -> None:
        self.function, self.limits = function, limits
        with contextlib.suppress(TypeError, ValueError):  # `select` reports an unreadable signature.
            self.__signature__ = inspect.signature(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Limited":
        """Bind like a function, so that `accepts` can decorate a method."""
        bind = getattr(self.function, "__get__", None)
        return self if bind is None else Limited(bind(instance, owner), self.limits)


def limits_of(function: object) -> list[Limits]:
    """The limits of every `accepts` on the function, even under `functools.wraps` or `functools.partial`."""
    layers: list[object] = []
    while function is not None and not any(function is layer for layer in layers):
        layers.append(function)
        if isinstance(function, Limited):
            function = function.function
        elif isinstance(function, functools.partial):
            function = function.func
        else:
            function = getattr(function, "__wrapped__", None)
    return [layer.limits for layer in layers if isinstance(layer, Limited)]


def accepts(
    *,
    dtypes: Iterable[torch.dtype] | torch.dtype = (),
    sizes: Mapping[str, range | int] | None = None,
    bounds: Mapping[str, range | int] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Mark an implementation that takes only some calls. The other calls go to the next backend.

    In place of a range you may give an int, which stands for the range from 0 up to and including it.

    Args:
        dtypes: the dtypes that the function takes for logits, for indices, or for both.
        sizes: the sizes that it takes, by the letters of the op's shapes, such as `{"V": 2**18, "N": range(1, 257)}`.
        bounds: the values that it takes in slot tables of ints, such as `{"top_k": range(1, 65)}`. Those values are
            on the device, so the function gets a call only if the host knows their range. A `Sampler` knows it from
            its requests, and other callers declare it with `Ops.within`.
    """
    listed = (dtypes,) if isinstance(dtypes, torch.dtype) else tuple(dtypes)
    if strangers := [dtype for dtype in listed if dtype not in LOGIT_DTYPES + INDEX_DTYPES]:
        raise ValueError(f"dtypes holds {strangers[0]!r}, which no op takes")
    limits = Limits(listed, as_ranges("the size ", sizes), as_ranges("the bound on ", bounds))
    return lambda function: Limited(function, limits)
