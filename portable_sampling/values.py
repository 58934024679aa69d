"""Checks of the plain values that users pass, such as the fields of `SamplingParams`.

Each check takes the field's name and its value. It accepts every usual way to write the value that is not ambiguous,
such as 16.0 or a NumPy scalar for an int, and returns the plain Python form. Its errors name the field and the value.
"""

import math
import numbers
import operator
import reprlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any, TypeVar

import torch

from .ops.rows import LARGEST

#: The largest length of a history, and of any other list.
MAX_LEN = 2**24
# No float has more bits than this. Python refuses to print much larger ints, or to write them as JSON.
_MOST_BITS = 1024
INT32 = -(2**31), 2**31 - 1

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


def _check_on_host(name: str, value: Any) -> None:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        raise TypeError(f"{name} must be on the host, not on {value.device}: reading it would wait for the device")


def scalar(name: str, value: Any) -> Any:
    """Convert a NumPy scalar, or an array or tensor without dimensions, to a Python value. Leave others unchanged."""
    if getattr(value, "ndim", None) != 0 or not hasattr(value, "item"):
        return value
    _check_on_host(name, value)
    return value.item()


def _is_number(value: Any) -> bool:
    return isinstance(value, (numbers.Real, Decimal)) and not isinstance(value, bool)  # torch 2.6 cannot trace `|`.


def _as_float(number: Any) -> float:
    try:
        return float(number)
    except (OverflowError, ValueError):  # A huge fraction, or a signalling NaN.
        return math.nan


def _whole(name: str, value: Any) -> int:
    if _is_number(number := scalar(name, value)):
        if isinstance(number, numbers.Integral):
            return int(number)
        if _as_float(number).is_integer() and number == int(number):
            if value + 1 == value or value - 1 == value:
                raise ValueError(f"{name} must be an int: {reprlib.repr(value)} is a float that may have lost digits")
            return int(number)
    raise TypeError(f"{name} must be an int, not {reprlib.repr(value)}")


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    _check_size(name, number := value if type(value) is int else _whole(name, value))
    if number < least or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {number}")
    return number


def real(name: str, value: Any, least: float = -LARGEST, most: float = LARGEST) -> float:
    """Check a number that float32 can hold."""
    if not _is_number(number := scalar(name, value)):
        raise TypeError(f"{name} must be a number, not {reprlib.repr(value)}")
    _check_size(name, number)
    if not least <= (result := _as_float(number)) <= most:  # NaN fails too.
        raise ValueError(f"{name} must be from {least:.3g} to {most:.3g}, not {reprlib.repr(value)}")
    return result


def is_one_of(name: str, value: Any, *options: float) -> bool:
    """Whether the value is a number, of any numeric type, that equals one of the options."""
    return _is_number(number := scalar(name, value)) and _as_float(number) in options


def count(name: str, value: Any) -> int:
    return integer(name, value, 0)


def limit(name: str, value: Any) -> int | None:
    """Check a count that is a limit. Returns None for -1 and infinity, which mean no limit."""
    return None if is_one_of(name, value, -1, math.inf) else integer(name, value, -1)


def share(name: str, value: Any) -> float:
    """Check a number from 0 to 1."""
    return real(name, value, 0, 1)


def as_float32(value: float) -> float:
    """Round a value to float32, as the slot tables do."""
    return array("f", [value])[0]


def flag(name: str, value: Any) -> bool:
    if not isinstance(scalar(name, value), bool) and not is_one_of(name, value, 0, 1):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def one_of(name: str, value: Any, options: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, not {reprlib.repr(value)}")


def seed(name: str, value: Any) -> int:
    """Check a 64-bit seed, which may be signed or unsigned."""
    return integer(name, value, -(2**63), 2**64 - 1)


def _known_size(values: Any) -> int:
    """Count the entries without reading them. Returns 0 for an iterator, whose size is unknown."""
    if isinstance(shape := getattr(values, "shape", None), tuple):
        return math.prod(max(size, 1) for size in shape)
    try:
        return len(values) if hasattr(values, "__len__") else 0
    except OverflowError:
        return 2**63


def items(name: str, values: Any, kind: str) -> tuple[Any, ...]:
    """Check a collection, and return its entries. `kind` describes the entries in an error message."""
    _check_on_host(name, values)
    if isinstance(values, str | bytes | Mapping) or not isinstance(scalar(name, values), Iterable):
        raise TypeError(f"{name} must be a list of {kind}, not {reprlib.repr(values)}")
    if _known_size(values) <= MAX_LEN:
        plain = values.tolist() if hasattr(values, "tolist") else values
        if len(entries := tuple(islice(plain, MAX_LEN + 1))) <= MAX_LEN:
            return entries
    raise ValueError(f"{name} has more than {MAX_LEN} entries")


def in_order(name: str, values: Any, kind: str) -> tuple[Any, ...]:
    """Like `items`, but refuses a set, because a set has no order."""
    if isinstance(values, set | frozenset):
        raise TypeError(f"{name} must be a list of {kind} in order, not {reprlib.repr(values)}")
    return items(name, values, kind)


def _listed(name: str, values: Any) -> Any:
    """Treat a single id as a list that holds that id."""
    return [values] if _is_number(scalar(name, values)) else values


def _integers(name: str, entries: tuple[Any, ...], least: int, most: int | None = None) -> tuple[int, ...]:
    is_plain = set(map(type, entries)) <= {int}  # A long list of plain ints is checked without a Python loop.
    if is_plain and min(entries, default=least) >= least and (most is None or max(entries, default=most) <= most):
        return entries
    return tuple(integer(f"{name}[{index}]", entry, least, most) for index, entry in enumerate(entries))


def token_ids(name: str, values: Any) -> tuple[int, ...]:
    """Check a list of token ids whose order matters."""
    return _integers(name, in_order(name, _listed(name, values), "token ids"), 0)


def token_set(name: str, values: Any) -> tuple[int, ...]:
    """Check a collection of token ids whose order does not matter."""
    return _integers(name, items(name, _listed(name, values), "token ids"), 0)


def prompt_ids(name: str, values: Any, max_len: int) -> tuple[int, ...]:
    """Check a prompt. It may hold any int32 ids, and those outside the vocabulary are placeholders.

    A prompt that is too long is refused before its tokens are read.
    """
    if not isinstance(values, str | bytes) and (size := _known_size(values)) > max_len:
        raise ValueError(f"{name} has {size} tokens, but max_len = {max_len} allows {max_len} at most")
    if isinstance(values, Iterator) and len(values := tuple(islice(values, max_len + 1))) > max_len:
        raise ValueError(f"{name} has more tokens than max_len = {max_len} allows")
    return _integers(name, in_order(name, values, "token ids"), *INT32)


def token_sequences(name: str, values: Any) -> tuple[tuple[int, ...], ...]:
    lists = items(name, _listed(name, values), "lists of token ids")
    if len(lists) > 1 and all(_is_number(scalar(name, entry)) for entry in lists):
        raise TypeError(
            f"{name} could be one sequence, as in [[1, 2]], or several, as in [[1], [2]]: "
            f"{name}[0] must be a list of token ids, not {reprlib.repr(lists[0])}"
        )
    sequences, total = [], 0
    for index, entry in enumerate(lists):
        if not (sequence := token_ids(f"{name}[{index}]", entry)):
            raise ValueError(f"{name}[{index}] must hold at least one token, not []")
        if (total := total + len(sequence)) > MAX_LEN:
            raise ValueError(f"{name} has more than {MAX_LEN} tokens")
        sequences.append(sequence)
    return tuple(sequences)


def check_vocabulary(name: str, ids: Iterable[int], vocab_size: int) -> None:
    if (largest := max(ids, default=0)) >= vocab_size:
        _check_size(f"an id in {name}", largest)
        raise ValueError(f"{name} holds the id {largest}, outside the vocabulary of {vocab_size} tokens")


def slot_number(value: Any) -> int:
    if isinstance(value, bool | torch.Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"slot must be an int, not {type(value).__name__}")
    return operator.index(value)
