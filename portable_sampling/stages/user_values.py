"""Checking the values of a user's stage against their declaration, and choosing tables for them."""

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import torch

from .. import values
from .base import Table


def plain(name: str, given: Any) -> Any:
    """Convert a value to a bool, a number or a tuple of numbers."""
    given = values.scalar(name, given)
    if isinstance(given, bool):
        return given
    if isinstance(given, int):
        return values.integer(name, given, *values.INT32)
    if isinstance(given, numbers.Real | Decimal):
        return values.real(name, given)
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__iter__"):
        raise TypeError(f"{name} must be True, False, a number or a list of numbers, not {reprlib.repr(given)}")
    entries = [values.scalar(name, entry) for entry in values.in_order(name, given, "numbers")]
    if any(isinstance(entry, bool) or hasattr(entry, "__len__") for entry in entries):
        raise TypeError(f"{name} must be a list of numbers, not {reprlib.repr(given)}")
    return tuple(plain(f"{name}[{index}]", entry) for index, entry in enumerate(entries))


def by_name(name: str, given: Any) -> Mapping[str, Any]:
    """Check `SamplingParams.extra`, or a stage's declaration. A value of None stands for the neutral value."""
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"{name} must map names to values, not {reprlib.repr(given)}")
    return values.FrozenMapping({key: plain(f"{name}[{key!r:.80}]", x) for key, x in given.items() if x is not None})


def like(name: str, given: Any, declared: Any) -> Any:
    """Convert a plain value to the declared value's type. A short list is padded with the declared list's end."""
    if isinstance(declared, bool):
        return values.flag(name, given)
    if isinstance(declared, int):
        return values.integer(name, given, *values.INT32)
    if isinstance(declared, float):
        return values.real(name, given)
    entries = given if isinstance(given, Sequence) else (given,)
    if len(entries) > len(declared):
        raise ValueError(f"{name} has {len(entries)} entries, but its stage takes at most {len(declared)}")
    each = 0.0 if dtype_of(declared).is_floating_point else 0
    return *(like(f"{name}[{index}]", entry, each) for index, entry in enumerate(entries)), *declared[len(entries) :]


def dtype_of(declared: Any) -> torch.dtype:
    if isinstance(declared, bool):
        return torch.bool
    entries = declared if isinstance(declared, Sequence) else (declared,)
    return torch.float32 if any(isinstance(entry, float) for entry in entries) else torch.int32


def table_for(declared: Any) -> Table:
    """A bool is stored as int32, because every entry of a slot is a 32-bit word."""
    dtype = torch.float32 if dtype_of(declared).is_floating_point else torch.int32
    return Table(dtype, len(declared) if isinstance(declared, Sequence) else None)
