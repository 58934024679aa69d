"""Dataclasses to and from JSON values. msgspec checks the values against their annotations."""

import dataclasses
import math
from collections import UserDict
from typing import Any, TypeVar

from ..errors import require

Record = TypeVar("Record")

#: The fields that hold one of a few fixed words, which may be written in any letter case.
_WORD_FIELDS = ("format", "evidence", "level", "outcome", "source", "clock")
_LONGEST_MESSAGE = 500


class JsonObject(UserDict[str, Any]):
    """An object of a file that someone may have edited. Its fields are found in any letter case."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.data:
            raise ValueError(f"{name[:80]!r} appears twice in one object")
        if isinstance(value, str):
            value = value.strip().lower() if name.lower() in _WORD_FIELDS else _printable(value)
        self.data[_printable(name)] = value

    def __contains__(self, name: object) -> bool:
        return any(name in (key, key.lower()) for key in self.data)

    def __missing__(self, name: str) -> Any:
        return {key.lower(): value for key, value in self.data.items()}[name]


class RecordError(ValueError):
    """A value does not fit its field."""


def encode(value: Any) -> Any:
    """Fields that are at their default are left out. JSON has no NaN or infinity, so those become text."""
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: encode(item) for field, item in pairs if item != _default(field)}
    if isinstance(value, dict):
        return {name: encode(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def decode(kind: type[Record], value: Any) -> Record:
    """`value` as a `kind`. Unknown fields are ignored."""
    require("msgspec")
    import msgspec  # Not at the top: `info` and `--help` work without the conformance extra.

    try:
        return msgspec.convert(value, kind, strict=False)  # Only then does it read "nan" and "inf" as numbers.
    except msgspec.ValidationError as error:
        raise RecordError(str(error)[:_LONGEST_MESSAGE]) from None


def _printable(text: str) -> str:
    """JSON can hold a lone surrogate, which cannot be printed."""
    return text.encode(errors="replace").decode()


def _default(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
