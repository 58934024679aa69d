"""What the readers share: overrides, other names for a setting, and refusals."""

import contextlib
import json
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field
from typing import Any, NamedTuple

_SCALAR_TYPES = (int, float, bool, int | None, float | None)
#: The engine's to choose, never a client's or a file's.
_NEVER_READ = ("pooling", "extra")


class Unsupported(NamedTuple):
    """A format's sampling setting that `SamplingParams` cannot hold."""

    #: Values besides None with which it does nothing.
    neutral: tuple[Any, ...] = ()
    #: What to do instead.
    advice: str = ""
    #: A setting whose override replaces it.
    replaced_by: str | None = None


def from_text(value: Any) -> Any:
    """A number or flag in quotes, as templates and forms write them. Anything else stays."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{", '"')):
        with contextlib.suppress(ValueError):
            return json.loads(value.lower())
    return value


class Reading:
    """Collects the arguments of `SamplingParams` from one mapping.

    An override that names a field is that field's value, and the mapping's is not even checked. Any other override
    must be one of the format's `keys`, and replaces the mapping's entry.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        overrides: Mapping[str, Any],
        fields: Iterable[Field[Any]],
        keys: Collection[str],
    ) -> None:
        self._fields = {field.name: field for field in fields}
        if unknown := [key for key in overrides if key not in self._fields and key not in keys]:
            raise TypeError(f"the override {unknown[0]} is no setting of SamplingParams or of this format")
        self.overrides = overrides
        self.settings = {name: value for name, value in overrides.items() if name in self._fields}
        self._given = {**given, **overrides}
        #: The settings that a mapping may hold under their own names. A subclass's own fields are not among them.
        self.names = [name for name, f in self._fields.items() if "check" in f.metadata and name not in _NEVER_READ]

    def get(self, key: str) -> Any:
        return self._given.get(key)

    def is_neutral(self, name: str) -> bool:
        """Of a setting that has been taken."""
        return (value := self.settings.get(name)) is None or bool(value == self._fields[name].default)

    def take(self, name: str, *keys: str, convert: Callable[[str, Any], Any] | None = None) -> None:
        """Read a setting from those of the keys that are set, which must agree, unless it already has a value."""
        if name in self.settings:
            return
        field, found = self._fields[name], {}
        for key in [key for key in keys if self.overrides.get(key) is not None] or keys:
            value = from_text(self.get(key)) if field.type in _SCALAR_TYPES else self.get(key)
            if value is not None and convert is not None:
                value = convert(key, value)
            if value is not None:
                found[key] = field.metadata["check"](key, value)
        if len(set(found.values())) > 1:
            both = " and ".join(f"{key} = {reprlib.repr(self.get(key))}" for key in found)
            raise ValueError(f"{both} are the same setting, and disagree")
        if found:
            self.settings[name] = found.popitem()[1]

    def refuse(self, unsupported: Mapping[str, Unsupported]) -> None:
        """All at once, so that a user need not find them one by one."""
        refused = []
        for key, (neutral, advice, replaced_by) in unsupported.items():
            value = list(given) if isinstance(given := self.get(key), tuple) else given
            if value is None or value in neutral or replaced_by in self.overrides:
                continue
            if not isinstance(number := from_text(value), int | float) or number not in neutral:
                refused.append(f"{key} = {reprlib.repr(given)}" + (f" ({advice})" if advice else ""))
        if refused:
            raise ValueError(f"SamplingParams cannot honour {', '.join(refused)}")
