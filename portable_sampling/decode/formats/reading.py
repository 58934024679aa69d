"""What both readers need: looking up keys, applying the caller's overrides, and refusing settings by name."""

import contextlib
import functools
import json
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field
from typing import Any, NamedTuple

from ... import values

#: Turns a key's value into the form that `SamplingParams` takes. It gets the key too, for its error messages.
Convert = Callable[[str, Any], Any]

_SCALAR_TYPES = (int, float, bool, int | None, float | None)
#: Only the engine may choose these settings. They are never read from a client's body or a model's file.
_NEVER_READ = ("pooling", "extra")
#: A section may hold another, as a client's `extra_body` holds `vllm_xargs`.
_MAX_DEPTH = 2


class Unsupported(NamedTuple):
    """A setting of another format that `SamplingParams` cannot hold."""

    #: The values besides None that turn the setting off, or a function that recognizes them.
    neutral: tuple[Any, ...] | Callable[[Any], bool] = ()
    #: What the error message tells the caller to do instead.
    advice: str = ""
    #: A field of `SamplingParams`. A caller who overrides that field has dealt with this setting.
    replaced_by: str | None = None

    def is_neutral(self, given: Any) -> bool:
        value = list(given) if isinstance(given, tuple) else given
        if isinstance(number := from_text(value), int | float):
            value = number
        return self.neutral(value) if callable(self.neutral) else value in self.neutral


def from_text(value: Any) -> Any:
    """Parse a number or a flag that is in quotes, as templates and forms write them. Return anything else as it is."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{", '"')):
        with contextlib.suppress(ValueError):
            return json.loads(value.lower())
    return value


def refusal(key: str, value: Any, advice: str) -> ValueError:
    """Return the error for one setting that cannot be honoured."""
    return ValueError(f"SamplingParams cannot honour {_described(key, value, advice)}")


def _described(key: str, value: Any, advice: str = "") -> str:
    """A watermark's settings may hold its secret key, so they are never shown."""
    shown = "<hidden>" if "watermark" in key and not isinstance(value, bool) else reprlib.repr(value)
    return f"{key} = {shown}" + (f" ({advice})" if advice else "")


def watermark_switch(key: str, given: Any) -> bool | None:
    """Read vLLM's flag, or SGLang's object of `enabled`, `key` and `context_window`."""
    switch = from_text(given)
    if isinstance(given, Mapping):
        own = {name: value for name, value in given.items() if value is not None}
        switch = from_text(own.pop("enabled", None))
        if switch is False:
            own.pop("context_window", None)
        if own:
            raise refusal(key, given, "send only enabled: the Sampler's Watermark sets the key and the context")
    if switch is not None and not (isinstance(switch, int | float) and switch in (0, 1)):
        raise refusal(key, given, "send true or false")
    return None if switch is None else bool(switch)


def letters_of(name: str) -> str:
    """Reduce a name to its lower-case letters and digits, so that `top_p`, `top-p` and `topP` compare equal."""
    return re.sub(r"[\W_]", "", name.lower())


class Reading:
    """Collects the arguments of `SamplingParams` from one mapping.

    Args:
        given: the body or the config.
        overrides: the caller's keywords. One that names a field gives that field's value, and the mapping's own value
            is not even checked. Any other must be one of `keys`, and replaces the mapping's top-level entry.
        fields: the dataclass fields of `SamplingParams`, or of its subclass.
        keys: the keys that the format has besides the names of those fields.
        sections: the keys whose values are mappings with more of the same keys.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        overrides: Mapping[str, Any],
        fields: Iterable[Field[Any]],
        keys: Collection[str],
        sections: Collection[str] = (),
    ) -> None:
        self._fields = {field.name: field for field in fields}
        if unknown := [key for key in overrides if key not in self._fields and key not in keys]:
            raise TypeError(f"the override {unknown[0]} is no setting of SamplingParams or of this format")
        self.overrides = overrides
        #: The arguments of `SamplingParams` that have been collected so far.
        self.settings = {name: value for name, value in overrides.items() if name in self._fields}
        #: The fields that a mapping may set under their own names. The fields that a subclass adds are not among them.
        self.names = [name for name, f in self._fields.items() if "check" in f.metadata and name not in _NEVER_READ]

        top = {**given, **{key: value for key, value in overrides.items() if key not in self._fields}}
        self._mappings = _with_sections("", top, sections)
        self._check_spelling(frozenset((*keys, *self.names)))

    def _check_spelling(self, known: frozenset[str]) -> None:
        """Refuse a key such as `topP`, which would otherwise be ignored like any unknown key."""
        spellings = _by_letters(known)
        for mapping in self._mappings.values():
            for key, value in mapping.items():
                if key not in known and value is not None and (meant := spellings.get(letters_of(str(key)))):
                    raise ValueError(f"{key!r:.80} is no setting: write it as {meant}")

    def entries(self, key: str) -> dict[str, Any]:
        """Return the key's values that are not None, by their paths. A key like `text.format` looks one level down."""
        outer, _, inner = key.partition(".")
        found = {}
        for prefix, mapping in self._mappings.items():
            value = mapping.get(outer)
            if inner:
                value = value.get(inner) if isinstance(value, Mapping) else None
            if value is not None:
                found[prefix + key] = value
        return found

    def get(self, key: str) -> Any:
        """Return the key's value, or None if it has none."""
        found = self.entries(key)
        first = next(iter(found.values()), None)
        if len(found) > 1 and any(value != first for value in found.values()):
            raise _disagreement(found)
        return first

    def flag(self, key: str) -> bool | None:
        """Return the key's value as a flag, or None if it has none."""
        return None if (value := from_text(self.get(key))) is None else values.flag(key, value)

    def read(self, name: str, keys: Mapping[str, Convert | None]) -> dict[str, Any]:
        """Return `{name: value}` for a field that any of the keys may set, or an empty dict if none of them is set.

        The keys must agree. A value that means "no limit" or "no seed" becomes None, and gives way to any other value.
        """
        field, given, found = self._fields[name], {}, {}
        overridden = [key for key in keys if key not in self._fields and self.overrides.get(key) is not None]
        for key in overridden or keys:
            for path, entry in self.entries(key).items():
                value = from_text(entry) if field.type in _SCALAR_TYPES else entry
                if value is not None and (convert := keys[key]) is not None:
                    value = convert(path, value)
                given[path] = entry
                if value is not None and (checked := field.metadata["check"](path, value)) is not None:
                    found[path] = checked
        if len(set(found.values())) > 1:
            raise _disagreement({path: given[path] for path in found})
        return {name: next(iter(found.values()), None)} if given else {}

    def take(self, name: str, keys: Mapping[str, Convert | None]) -> None:
        """Add what `read` finds to `settings`, unless the field already has a value there."""
        if name not in self.settings:
            self.settings |= self.read(name, keys)

    def value(self, name: str, defaults: Mapping[str, Any]) -> Any:
        """Return the checked value that the field would have if no more settings were taken."""
        field, value = self._fields[name], self.settings.get(name, defaults.get(name))
        return field.default if value is None else field.metadata["check"](name, value)

    def is_neutral(self, name: str, defaults: Mapping[str, Any]) -> bool:
        return bool(self.value(name, defaults) == self._fields[name].default)

    def refuse(self, unsupported: Mapping[str, Unsupported]) -> None:
        """Raise one error that names every unsupported setting in use, so that a user need not find them one by one."""
        refused = [
            _described(path, value, setting.advice)
            for key, setting in unsupported.items()
            for path, value in self.entries(key).items()
            if not setting.is_neutral(value) and not (path == key and setting.replaced_by in self.overrides)
        ]
        if refused:
            raise ValueError(f"SamplingParams cannot honour {', '.join(refused)}")


def _with_sections(prefix: str, mapping: Mapping[str, Any], sections: Collection[str]) -> dict[str, Mapping[str, Any]]:
    """Return the mapping and every section in it, each under the prefix that error messages give its keys."""
    found = {prefix: mapping}
    for section in sections:
        if not (inner := mapping.get(section)):
            continue
        if not isinstance(inner, Mapping):
            raise TypeError(f"{prefix}{section} must be an object of settings, not {type(inner).__name__}")
        if prefix.count(".") == _MAX_DEPTH:
            raise ValueError(f"{prefix}{section} is nested too deeply: move its settings to the top level")
        found |= _with_sections(f"{prefix}{section}.", inner, sections)
    return found


@functools.lru_cache(maxsize=16)
def _by_letters(names: frozenset[str]) -> dict[str, str]:
    return {letters_of(name): name for name in sorted(names)}


def _disagreement(entries: Mapping[str, Any]) -> ValueError:
    both = " and ".join(_described(path, value) for path, value in entries.items())
    return ValueError(f"{both} are the same setting, and disagree")
