"""The layout of a folder of test vectors, and the JSON index that lists them. docs/vectors.md defines the format."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..reports.files import FileError, read_document, write_document

FORMAT = "portable-sampling test vectors"
VERSION = 1

INDEX, STREAM = "index.json", "random-stream.json"
#: The subfolders. A call has a file of the same name in each, and the vendor's program writes the last one.
INPUTS, EXPECTED, RESULTS = "inputs", "expected", "results"
SUFFIX = ".safetensors"
#: The default limit on a set's size.
MEGABYTES = 190


@dataclass(frozen=True, kw_only=True)
class StoredCall:
    file: str
    #: The arguments that are not tensors.
    arguments: dict[str, Any] = field(default_factory=dict)
    #: The SHA-256 of the file in `inputs` and in `expected`.
    sha256: dict[str, str]

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9_][a-z0-9_.-]*", self.file):
            raise ValueError(f"file must be a plain file name, not {self.file[:80]!r}")


@dataclass(frozen=True, kw_only=True)
class StoredCase:
    id: str
    op: str
    quick: bool = False
    calls: tuple[StoredCall, ...] = ()
    #: Why the case has no calls, or how its calls differ from those of `check`.
    note: str = ""
    #: Its results mean nothing for a kernel with a random stream of its own.
    needs_our_stream: bool = False
    #: For a seeded case, the digest by which `compare` matches it between machines.
    inputs: str | None = None

    def __post_init__(self) -> None:
        if self.id.count("/") < 2 or not self.id.startswith(f"{self.op}/"):
            raise ValueError(f"id must be {self.op[:80]}/kind/name, not {self.id[:80]!r}")


@dataclass(frozen=True, kw_only=True)
class Index:
    #: The version of portable-sampling that wrote the vectors.
    release: str
    level: Literal["quick", "full"]
    #: The ops and patterns that the set was limited to.
    only: tuple[str, ...] = ()
    cases: tuple[StoredCase, ...]

    @property
    def files(self) -> list[str]:
        return [call.file for case in self.cases for call in case.calls]


def read_index(folder: Path) -> Index:
    if not (folder / INDEX).exists():
        raise FileError(folder / INDEX, "is missing: name the folder that `portable-sampling vectors` wrote")
    return read_document(folder / INDEX, Index, FORMAT, VERSION)


def write_index(folder: Path, index: Index) -> None:
    write_document(folder / INDEX, index, FORMAT, VERSION)
