"""Launch shapes by architecture: the table that `portable-sampling tune` writes and a backend reads at start-up."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TABLE_VARIABLE = "PORTABLE_SAMPLING_LAUNCH_SHAPES"
FORMAT = "portable-sampling launch shapes"
VERSION = 1
_MOST_BYTES = 2**20

Shape = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What can be tuned in one backend on one kind of chip."""

    #: The backend's name.
    backend: str
    #: The chip's name, such as "sm_90". Chips with the same name share a tuned launch shape.
    architecture: str
    #: The launch shape for a chip that was never tuned.
    defaults: Shape
    #: The values to try for each number of the shape.
    choices: Mapping[str, Sequence[int]]
    #: What `Backend.implementations` would return with this shape.
    implementations: Callable[[Shape], Mapping[str, Callable[..., Any]]]
    #: The table that the backend ships, if any.
    table: Path | None = None

    def shape(self) -> Shape:
        """This chip's shape, from the table that `PORTABLE_SAMPLING_LAUNCH_SHAPES` names or else from `table`."""
        for path in filter(None, (named_table(), str(self.table or ""))):
            if (entry := read_table(path).get(self.backend, {}).get(self.architecture)) is None:
                continue
            for name, value in entry["shape"].items():
                if name not in self.choices:
                    raise ValueError(f"{path}: {self.backend} has no {name!r}; it has {', '.join(self.choices)}")
                if type(value) is not int or value not in (*self.choices[name], self.defaults[name]):
                    raise ValueError(f"{path}: {name} must be one of {list(self.choices[name])}, not {value!r}")
            return {**self.defaults, **entry["shape"]}
        return self.defaults


def named_table() -> str:
    return os.environ.get(TABLE_VARIABLE, "").strip()


def why_unused(path: str, backend: str, tuning: Tuning | None) -> str | None:
    """Return a warning if the table has no entry for this backend on this chip."""
    try:
        table = read_table(path)
    except ValueError as error:
        return f"{TABLE_VARIABLE} is not used: {error}"
    if tuning is not None and tuning.architecture in table.get(tuning.backend, {}):
        return None
    wanted = f"{tuning.backend} on {tuning.architecture}" if tuning else f"{backend}, which has no launch shapes"
    entries = ", ".join(f"{name} on {chip}" for name, chips in table.items() for chip in chips)
    return f"{TABLE_VARIABLE} is not used: this is {wanted}, and {path} has {entries[:300] or 'no entries'}"


def read_table(path: str | os.PathLike[str]) -> dict[str, dict[str, dict[str, Any]]]:
    """Read the entries, by backend and architecture. Each has a "shape", and "tuned_on" says where it was measured."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError("it is larger than the limit of 1 MiB")
        table = json.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path}: the launch shapes cannot be read: {error}") from None
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise ValueError(f'{path}: its "format" must be "{FORMAT}"')
    if type(version := table.get("version")) is not int or not 1 <= version <= VERSION:
        raise ValueError(f"{path}: it has version {version!r}, but this release reads up to {VERSION}")
    backends = table.get("backends")
    if not isinstance(backends, dict) or not all(map(_has_entries, backends.values())):
        raise ValueError(f'{path}: "backends" must hold, by backend and then by architecture, objects with a "shape"')
    return backends


def _has_entries(chips: object) -> bool:
    return isinstance(chips, dict) and all(
        isinstance(entry, dict) and isinstance(entry.get("shape"), dict) for entry in chips.values()
    )
