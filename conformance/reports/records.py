"""Dataclasses to and from JSON values. msgspec checks the values against their annotations."""

import dataclasses
import functools
import math
import reprlib
from typing import Any, TypeVar

from ..errors import require

Record = TypeVar("Record")

_NOT_FINITE = ("nan", "inf", "-inf")  # JSON has no such numbers, so they travel as text.
_LONGEST_MESSAGE = 500


class RecordError(ValueError):
    """A value does not fit its field."""


def encode(value: Any) -> Any:
    """Fields that are at their default are left out."""
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: encode(item) for field, item in pairs if item != _default(field)}
    if isinstance(value, dict):
        return {name: encode(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def decode(kind: type[Record], value: Any) -> Record:
    """`value` as a `kind`. Field names and fixed words match in any letter case. Unknown fields are ignored."""
    require("msgspec")
    import msgspec  # Not at the top: `info` and `--help` work without the conformance extra.

    annotation: Any = kind  # mypy does not know that a type is hashable.
    respelled = _respelled(value, _type_info(annotation), "the value")
    try:
        return msgspec.convert(respelled, kind)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$")
        place = place.strip(".`")
        message = f"{place}: {cause}" if place else cause
        raise RecordError(message[:_LONGEST_MESSAGE]) from None


@functools.cache
def _type_info(kind: Any) -> Any:
    import msgspec

    return msgspec.inspect.type_info(kind)


def _respelled(value: Any, expected: Any, name: str) -> Any:
    """The value of the field `name` in the one spelling that msgspec takes. Other misfits are left for it to refuse."""
    from msgspec import inspect

    match expected, value:
        case inspect.DataclassType(fields=fields), dict():
            given = {key.lower(): item for key, item in value.items()}
            return {f.name: _respelled(given[f.name], f.type, f.name) for f in fields if f.name in given}
        case inspect.DictType(value_type=item_type), dict():
            return {_printable(key): _respelled(item, item_type, name) for key, item in value.items()}
        case inspect.CollectionType(item_type=item_type), list():
            return [_respelled(item, item_type, name) for item in value]
        case inspect.UnionType(types=[unless_none, inspect.NoneType()]), _:
            return _respelled(value, unless_none, name)
        case inspect.LiteralType(values=choices), str():
            if (word := value.strip().lower()) not in choices:  # msgspec's own message would not list them.
                raise RecordError(f"{name} must be one of {', '.join(map(str, choices))}, not {reprlib.repr(value)}")
            return word
        case inspect.FloatType(), str() if value.lower() in _NOT_FINITE:
            return float(value)
        case inspect.StrType(), str():
            return _printable(value)
    return value


def _printable(text: str) -> str:
    """JSON can hold a lone surrogate, which cannot be printed."""
    return text.encode(errors="replace").decode()


def _default(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
