"""The calls that an implementation takes: its dtypes, its sizes, and bounds on values that only the host can know."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops import OPS, Op
from ..ops.catalog import Arguments
from ..ops.state import STATE_LAYOUTS
from ..ops.tensors import INDEX_DTYPES, LOGIT_DTYPES, Layout
from ..stages import promises
from ..stages.promises import Ranges, promised_ranges


def as_ranges(what: str, given: Mapping[str, range | int] | None) -> Ranges:
    """An int stands for 0 up to it."""
    ranges = {}
    for name, allowed in dict(given or {}).items():
        ranges[name] = each = range(allowed + 1) if type(allowed) is int else allowed
        if not isinstance(each, range) or not each or each.step < 0:
            raise ValueError(f"{what}{name!r} must be a rising range, or the largest value, not {allowed!r:.80}")
    return ranges  # type: ignore[return-value]


def promise(bounds: Mapping[str, range | int]) -> contextlib.AbstractContextManager[None]:
    """Inside, every slot that a call names has its entry of these tables within these ranges."""
    if unknown := [name for name in bounds if name not in _every_table_of_ints()]:
        raise ValueError(f"no op has a table of ints called {unknown[0]!r}")
    return promises.promise(as_ranges("the bound on ", bounds))


@functools.cache
def _every_table_of_ints() -> frozenset[str]:
    return frozenset(name for op in OPS.values() for name in _tables_of_ints(op))


def _tables_of_ints(op: Op) -> list[str]:
    return [name for name, layout in _layouts(op).items() if layout.shape == "[R]" and torch.int32 in layout.dtypes]


def _layouts(op: Op) -> dict[str, Layout]:
    own = {name: kind for name, kind in op.kinds.items() if isinstance(kind, Layout)}
    return own | STATE_LAYOUTS if "state" in op.kinds else own


def tensors_of(given: Arguments) -> dict[str, Tensor]:
    """A call's tensors by name, its state's among them."""
    own = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    return own | given["state"].tensors() if "state" in given else own


def _span(allowed: range) -> str:
    return f"{allowed[0]} to {allowed[-1]}" + (f" in steps of {allowed.step}" if allowed.step > 1 else "")


def _holds(allowed: range, promised: range | None) -> bool:
    if promised is None or promised[0] not in allowed or promised[-1] not in allowed:
        return False
    return len(promised) == 1 or promised.step % allowed.step == 0


@dataclasses.dataclass(frozen=True)
class Limits:
    """The arguments of `accepts`."""

    dtypes: tuple[torch.dtype, ...]
    sizes: Ranges
    bounds: Ranges

    def problem(self, op: Op) -> str | None:
        """What these limits name that the op does not have."""
        dims, tables = sorted({dim for layout in _layouts(op).values() for dim, _ in layout.dims}), _tables_of_ints(op)
        for what, named, known in (("size", self.sizes, dims), ("table of ints", self.bounds, tables)):
            if unknown := [name for name in named if name not in known]:
                return f"{op.name} has no {what} {unknown[0]!r}; it has {', '.join(known) or 'none'}"
        return None

    @property
    def declined(self) -> list[str]:
        """What a call can have that sends it down the chain."""
        dtypes = " or ".join(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        return [
            *([f"a dtype other than {dtypes}"] if dtypes else []),
            *(f"{dim} outside {_span(allowed)}" for dim, allowed in self.sizes.items()),
            *(f"{name} not known to be {_span(allowed)}" for name, allowed in self.bounds.items()),
        ]

    def takes(self, op: Op, given: Arguments, promised: Ranges | None = None) -> bool:
        layouts, tensors = _layouts(op), tensors_of(given)
        for name, tensor in tensors.items():
            if tensor.dtype not in self._dtypes_for(layouts[name]):
                return False
            for (dim, extra), size in zip(layouts[name].dims, tensor.shape, strict=True):
                if dim in self.sizes and not _has(self.sizes[dim], size - extra):
                    return False
        if self.bounds and promised is None:
            promised = promised_ranges()
        absent = range(1)  # An absent table is off, as 0 is.
        return all(
            _holds(allowed, (promised or {}).get(name) if name in tensors else absent)
            for name, allowed in self.bounds.items()
        )

    def nearest(self, op: Op, given: Arguments) -> Arguments:
        """The call in dtypes and within bounds that these limits take. Its sizes stay."""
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
    """`in`, for a size that may be symbolic."""
    return allowed[0] <= size <= allowed[-1] and (size - allowed[0]) % allowed.step == 0


class Limited:
    """What `accepts` returns."""

    def __init__(self, function: Callable[..., Any], limits: Limits) -> None:
        self.function, self.limits = function, limits
        with contextlib.suppress(TypeError, ValueError):  # `select` says what is wrong with it.
            self.__signature__ = inspect.signature(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Limited":
        """So that it can decorate a backend's method."""
        bind = getattr(self.function, "__get__", None)
        return self if bind is None else Limited(bind(instance, owner), self.limits)


def limits_of(function: object) -> list[Limits]:
    """Those of every `accepts` on the function, also under `functools.wraps` or `functools.partial`."""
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
    """The decorator of an implementation that takes only some calls. The others go to the next backend.

    An int in place of a range stands for 0 up to it.

    Args:
        dtypes: those that it takes of the logits' three, of the two index types, or of both.
        sizes: by the letters of the op's shapes, such as `{"V": 2**18, "N": range(1, 257)}`.
        bounds: the values that it takes in a slot table of ints, such as `{"top_k": range(1, 65)}`. They are on the
            device, so it gets a call only if the host knows: from a `Sampler`'s requests, or inside `Ops.within`.
    """
    listed = (dtypes,) if isinstance(dtypes, torch.dtype) else tuple(dtypes)
    if strangers := [dtype for dtype in listed if dtype not in LOGIT_DTYPES + INDEX_DTYPES]:
        raise ValueError(f"dtypes holds {strangers[0]!r}, which no op takes")
    limits = Limits(listed, as_ranges("the size ", sizes), as_ranges("the bound on ", bounds))
    return lambda function: Limited(function, limits)
