"""The kind of a call: all that the checks, and a backend's preparations, can see of its arguments."""

import functools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..ops.state import SlotState

#: How many kinds are remembered in one place. Every batch size is a kind.
REMEMBERED = 1024

_DENSE = torch.strided
_states: weakref.WeakKeyDictionary[SlotState, object] = weakref.WeakKeyDictionary()


def kind_of(values: Iterable[Any]) -> tuple[Hashable, ...] | None:
    """None if there is a value that may change unseen, or that the checks must convert, such as a `Parameter`."""
    kind: list[Any] = []
    for value in values:
        if value is None:
            kind.append(None)
        elif (cls := type(value)) is Tensor and value.layout is _DENSE and not value.requires_grad:
            kind.append((value.dtype, value.shape, value.stride(), value.device))
        elif cls is SlotState:
            kind.append(_states.get(value) or _kind_of_state(value))
        elif cls is int or cls is bool or cls is float:
            kind.append((cls, value))
        else:
            return None
    return tuple(kind)


def _kind_of_state(state: SlotState) -> object:
    """A state's tensors keep their shapes, so they are looked at once."""
    fields = tuple((name, t.dtype, t.shape, t.stride(), t.device) for name, t in state.tensors().items())
    stages = tuple(
        (stage, *tables, kind_of(tables.values()) or object()) for stage, tables in (state.stages or {}).items()
    )
    return _states.setdefault(state, _token((fields, stages)))


@functools.lru_cache(REMEMBERED)
def _token(fields: Hashable) -> object:
    """Stands for the fields, and is quicker to compare."""
    return object()
