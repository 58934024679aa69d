"""Dataclasses to and from JSON values, checked against their annotations."""

import dataclasses
import functools
import math
import reprlib
import types
import typing
from typing import Any, Literal

_NOT_FINITE = ("nan", "inf", "-inf")  # JSON has no such numbers, so they travel as text.
_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_hints = functools.cache(typing.get_type_hints)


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


def decode(kind: Any, value: Any, where: str = "") -> Any:
    """`value` as a `kind`. Field names and fixed words match in any letter case. Unknown fields are ignored."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else decode(inner[0], value, where)
    if origin is Literal:
        word = value.strip().lower() if isinstance(value, str) else value
        _expect(word in inner, f"one of {', '.join(map(str, inner))}", value, where)
        return word
    if origin in (tuple, list):
        _expect(isinstance(value, list), "a list", value, where)
        return origin(decode(inner[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if origin is dict:
        _expect(isinstance(value, dict), "an object", value, where)
        return {decode(str, name, where): decode(inner[1], item, f"{where}.{name}") for name, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _decode_record(kind, value, where)
    if kind is float and ((isinstance(value, str) and value.lower() in _NOT_FINITE) or type(value) is int):
        return float(str(value))
    _expect(type(value) is kind, _NAMES[kind], value, where)
    return value.encode(errors="replace").decode() if kind is str else value  # A lone surrogate cannot be printed.


def _decode_record(kind: Any, value: Any, where: str) -> Any:
    _expect(isinstance(value, dict), "an object", value, where)
    given, fields = {name.lower(): item for name, item in value.items()}, {}
    for field in dataclasses.fields(kind):
        path = f"{where}.{field.name}".lstrip(".")
        if field.name.lower() in given:
            fields[field.name] = decode(_hints(kind)[field.name], given[field.name.lower()], path)
        elif _default(field) is dataclasses.MISSING:
            raise RecordError(f"{path} is missing")
    try:
        return kind(**fields)
    except ValueError as error:
        raise RecordError(f"{where}: {error}" if where else str(error)) from None


def _default(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _expect(holds: bool, wanted: str, value: Any, where: str) -> None:
    if not holds:
        raise RecordError(f"{where} must be {wanted}, not {reprlib.repr(value)}")
