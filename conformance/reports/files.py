"""Reading and writing the files that people edit and move between machines."""

import json
import os
import textwrap
from pathlib import Path
from typing import TypeVar

from ..errors import UsageError
from .records import JsonObject, RecordError, decode, encode

MAX_BYTES = 32 * 2**20
_MOST_IN_ROW = 12

Record = TypeVar("Record")
PathLike = str | os.PathLike[str]


class FileError(UsageError):
    """A file cannot be used. The message names it and the cause."""

    def __init__(self, path: PathLike, cause: str) -> None:
        super().__init__(f"{os.fspath(path)}: {cause}")


def read_text(path: PathLike) -> str:
    """UTF-8, or UTF-16 with a byte-order mark as PowerShell writes it. Every line ends in a plain newline."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise FileError(path, f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise FileError(path, f"is larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise FileError(path, f"is not UTF-8 text (at byte {error.start}): save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_writable(path: PathLike) -> None:
    """Refuse a bad destination before a long run, not after it."""
    target = Path(path).absolute()
    if target.is_dir():
        raise FileError(path, "cannot be written: it is a folder")
    nearest = next(place for place in (target, *target.parents) if place.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == target or nearest.is_dir()):
        raise FileError(path, f"cannot be written: {nearest} is read-only or not a folder")


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_bytes(path: PathLike, data: bytes) -> None:
    """A reader sees the old file or the whole new one. Missing folders are made."""
    target = Path(path)
    try:
        if target.is_symlink() or (target.exists() and not target.is_file()):  # Such as /dev/stdout.
            target.write_bytes(data)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        partial.write_bytes(data)
        partial.replace(target)
    except OSError as error:
        raise FileError(path, f"cannot be written: {error.strerror}") from None


def write_document(path: PathLike, record: object, format: str, version: int, as_rows: bool = False) -> None:
    """`as_rows` gives each small record one line, so that a diff of two files shows which records changed."""
    document = {"format": format, "version": version, **encode(record)}
    write_text(path, (_in_rows(document) if as_rows else json.dumps(document, indent=1, allow_nan=False)) + "\n")


def _in_rows(value: object) -> str:
    """An object that holds no other object is a row, unless it is as long as a table. So is a list of plain values."""
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    is_table = isinstance(value, dict) and len(value) > _MOST_IN_ROW
    if not is_table and not any(isinstance(item, dict) for item in items):
        return json.dumps(value, allow_nan=False)
    if isinstance(value, dict):
        opening, lines, closing = "{", [f"{json.dumps(name)}: {_in_rows(item)}" for name, item in value.items()], "}"
    else:
        opening, lines, closing = "[", [_in_rows(item) for item in items], "]"
    return "\n".join((opening, textwrap.indent(",\n".join(lines), " "), closing))


def json_files(folder: PathLike) -> list[Path]:
    """At any depth, without the hidden ones."""
    found = (file for file in sorted(Path(folder).rglob("*")) if file.suffix.lower() == ".json" and file.is_file())
    return [file for file in found if not file.name.startswith(".")]


def format_of(path: PathLike) -> str:
    """What a JSON document says it is, or "" if it does not say."""
    return str(_read_object(path).get("format", ""))


def read_document(path: PathLike, kind: type[Record], format: str, version: int) -> Record:
    """The record that `write_document` wrote, in this version of the format or an earlier one."""
    document = _read_object(path)
    if (found := str(document.get("format", ""))) != format:
        raise FileError(path, f"is not a {format}: " + (f"it is a {found[:80]!r}" if found else 'it has no "format"'))
    written = document.get("version")
    if type(written) is not int or written < 1:
        raise FileError(path, f'"version" must be a whole number from 1, not {str(written)[:80]!r}')
    if written > version:
        raise FileError(
            path, f"has version {written}, but this release reads up to {version}: upgrade portable-sampling"
        )
    try:
        return decode(kind, document)
    except RecordError as error:
        raise FileError(path, str(error)) from None


def _read_object(path: PathLike) -> JsonObject:
    text = read_text(path).rstrip()
    if not text:
        raise FileError(path, "is empty")
    try:
        document = json.loads(text, object_pairs_hook=JsonObject)
    except json.JSONDecodeError as error:
        ran_out = error.pos >= len(text) or error.msg.startswith("Unterminated") or "}" not in text[error.pos :]
        cut_short = ran_out and text.lstrip().startswith("{") and error.msg != "Extra data"
        cause = "is truncated" if cut_short else "is not JSON"
        raise FileError(path, f"{cause} (line {error.lineno}, column {error.colno}: {error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"is not usable JSON: {error}") from None
    if not isinstance(document, JsonObject):
        raise FileError(path, "is JSON, but not one of ours: it is not an object")
    return document
