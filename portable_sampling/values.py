"""Checks of the plain values that users pass. Each error names the field and the value."""

import math
import numbers
import operator
import reprlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

import torch

from .ops.rows import LARGEST

#: The longest history, and so the longest list of any kind.
MAX_LEN = 2**24
_MOST_BITS = 1024  # More than any float. Python refuses to print, or to write as JSON, ints far beyond it.


Key = TypeVar("Key")
Value = TypeVar("Value")


class FrozenMapping(Mapping[Key, Value]):
    """A mapping that cannot change and, unlike a mapping proxy, can be hashed, copied and pickled."""

    def __init__(self, entries: dict[Key, Value]) -> None:
        self._entries = entries

    def __getitem__(self, key: Key) -> Value:
        return self._entries[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


def _check_size(name: str, value: Any) -> None:
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise ValueError(f"{name} is too large: it has {value.bit_length()} bits")


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {reprlib.repr(value)}")
    _check_size(name, number := int(value))
    if number < least or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {number}")
    return number


def real(name: str, value: Any, least: float = -LARGEST, most: float = LARGEST) -> float:
    """A number that float32 can hold."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {reprlib.repr(value)}")
    _check_size(name, value)
    try:
        number = float(value)  # A narrow NumPy type would round the bounds to its own range.
    except OverflowError:
        number = math.nan
    if not least <= number <= most:  # NaN fails too.
        raise ValueError(f"{name} must be from {least:.3g} to {most:.3g}, not {reprlib.repr(value)}")
    return number


def count(name: str, value: Any) -> int:
    return integer(name, value, 0)


def share(name: str, value: Any) -> float:
    return real(name, value, 0, 1)


def as_float32(value: float) -> float:
    """What a table holds for this value."""
    return array("f", [value])[0]


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return value


def one_of(name: str, value: Any, options: tuple[str, ...]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, not {reprlib.repr(value)}")


def seed(name: str, value: Any) -> int:
    """Signed or unsigned, 64 bits."""
    return integer(name, value, -(2**63), 2**64 - 1)


def items(name: str, values: Any, kind: str) -> tuple[Any, ...]:
    if isinstance(values, torch.Tensor) and not values.is_cpu:
        raise TypeError(f"{name} must be on the host, not on {values.device}: reading it would wait for the device")
    plain = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(plain, str | bytes | Mapping) or not isinstance(plain, Iterable):
        raise TypeError(f"{name} must be a list of {kind}, not {reprlib.repr(values)}")
    if len(entries := tuple(islice(plain, MAX_LEN + 1))) > MAX_LEN:
        raise ValueError(f"{name} has more than {MAX_LEN} entries")
    return entries


def in_order(name: str, values: Any, kind: str) -> tuple[Any, ...]:
    if isinstance(values, set | frozenset):
        raise TypeError(f"{name} must be a list of {kind} in order, not {reprlib.repr(values)}")
    return items(name, values, kind)


def token_ids(name: str, values: Any) -> tuple[int, ...]:
    """Ids whose order matters."""
    return token_set(name, in_order(name, values, "token ids"))


def token_set(name: str, values: Any) -> tuple[int, ...]:
    ids = items(name, values, "token ids")
    if set(map(type, ids)) <= {int} and min(ids, default=0) >= 0:  # A long prompt takes no Python loop.
        return ids
    return tuple(integer(f"{name}[{index}]", token, 0) for index, token in enumerate(ids))


def token_sequences(name: str, values: Any) -> tuple[tuple[int, ...], ...]:
    lists = items(name, values, "lists of token ids")
    sequences = tuple(token_ids(f"{name}[{index}]", sequence) for index, sequence in enumerate(lists))
    if () in sequences:
        raise ValueError(f"{name}[{sequences.index(())}] must hold at least one token, not []")
    return sequences


def check_vocabulary(name: str, ids: Iterable[int], vocab_size: int) -> None:
    if (largest := max(ids, default=0)) >= vocab_size:
        raise ValueError(f"{name} holds the id {largest}, outside the vocabulary of {vocab_size} tokens")


def slot_number(value: Any) -> int:
    if isinstance(value, bool | torch.Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"slot must be an int, not {type(value).__name__}")
    return operator.index(value)
