"""A vendor's list of the cases that are known to fail: one `pattern: reason` to a line, and `#` for comments."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from .files import FileError, PathLike, read_text
from .report import CaseResult

MAX_ENTRIES = 4096


def matches(case_id: str, pattern: str) -> bool:
    """Shell-style, in any letter case."""
    return fnmatchcase(case_id, pattern.strip().lower())


@dataclass(frozen=True)
class Entry:
    pattern: str
    reason: str
    #: "file:line".
    source: str


def read_known_failures(path: PathLike) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        line = line.strip().lstrip("\ufeff")  # Joining two files leaves a byte-order mark in the middle.
        if not line or line.startswith("#"):
            continue
        pattern, _, reason = (part.strip() for part in line.partition(":"))
        pattern = pattern.lower()
        if not re.fullmatch(r"[a-z0-9_/*?!\[\]-]+", pattern) or not reason:
            raise FileError(path, f"line {number} must be `op/kind/name: reason`, not {line[:80]!r}")
        if pattern in entries:
            raise FileError(path, f"line {number} repeats {pattern}, from {entries[pattern].source}")
        if len(entries) == MAX_ENTRIES:
            raise FileError(path, f"it has more than {MAX_ENTRIES} entries: let a `*` stand for many cases")
        entries[pattern] = Entry(pattern, reason, f"{path}:{number}")
    return list(entries.values())


def entry_for(case_id: str, entries: Iterable[Entry]) -> Entry | None:
    return next((entry for entry in entries if matches(case_id, entry.pattern)), None)


def stale(entries: Iterable[Entry], all_ids: Sequence[str], results: Sequence[CaseResult]) -> list[str]:
    """The entries that match no case of the whole suite, or a case that has passed."""
    problems = []
    for entry in entries:
        if not any(matches(case_id, entry.pattern) for case_id in all_ids):
            problems.append(f"{entry.source}: {entry.pattern} matches no case")
        elif passing := [r.id for r in results if r.outcome == "passed" and matches(r.id, entry.pattern)]:
            others = f" (and {len(passing) - 1} more)" if len(passing) > 1 else ""
            problems.append(f"{entry.source}: {passing[0]}{others} now passes: remove or narrow the entry")
    return problems
