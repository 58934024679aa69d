"""`portable-sampling vectors`: choosing the cases that fit in a given size, and writing them."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import portable_sampling as ps

from ..cases import all_cases
from ..execution.runner import chosen_ids
from ..harness.case import Case
from ..harness.settings import Listed, Settings
from ..reports.files import FileError, check_writable, write_bytes
from . import random_stream
from .index import EXPECTED, INDEX, INPUTS, RESULTS, STREAM, SUFFIX, Index, StoredCall, StoredCase, write_index
from .recording import LEFT_OUT, TOO_LARGE, Recording, record

#: A case keeps all of its rows if it takes at most this many times the average case's share of the size.
_USUAL_SHARES = 4
#: Each op keeps one case with at least this many tokens, if it has any.
_REAL_VOCABULARY = 2**17
#: The index takes no more than these for a case, and for a call.
_CASE_BYTES, _CALL_BYTES = 400, 500


def write_vectors(folder: Path, settings: Settings, size: int, progress: Callable[[int, int], None]) -> Index:
    """Write the chosen cases in at most `size` bytes. `progress` gets the number of cases done, and their total."""
    cases = all_cases()
    listed = [Listed(random_stream.CASE, True), *(Listed(case.id, case.quick) for case in cases.values())]
    ids = chosen_ids(listed, [random_stream.PHILOX, *sorted({case.op for case in cases.values()})], settings)
    by_op: dict[str, list[Case]] = {}
    for case in (cases[case_id] for case_id in ids if case_id in cases):
        by_op.setdefault(case.op, []).append(case)
    _prepare(folder)
    random_stream.write_answers(folder)
    stored = [_store(folder, random_stream.CASE, True, random_stream.record_philox())]

    reference, total = ps.select("cpu", backend="reference", verify=False), sum(map(len, by_op.values()))
    room, waiting = size - _CASE_BYTES * total, sum(map(_weight, by_op.values()))
    for own in by_op.values():
        share = max(room, 0) // waiting  # What one op leaves over goes to the later ones.
        allowance, recordings = share * _weight(own), {}
        for case in own:
            recordings[case] = record(case, reference, settings, share * _USUAL_SHARES, allowance)
            progress(len(stored) - 1 + len(recordings), total)
        room, waiting = room - _trim(recordings, allowance), waiting - _weight(own)
        stored += [_store(folder, case.id, case.quick, recording) for case, recording in recordings.items()]

    only = (*(op.strip().lower() for op in settings.ops), *settings.patterns)
    index = Index(release=ps.__version__, level="quick" if settings.quick else "full", only=only, cases=tuple(stored))
    write_index(folder, index)
    return index


def _weight(cases: list[Case]) -> int:
    return max(sum(case.kind not in LEFT_OUT for case in cases), 1)


def _trim(recordings: dict[Case, Recording], allowance: int) -> int:
    """Empty the recordings that do not fit, and return the size of the others.

    Seeded cases come first, then one with a real vocabulary, and then the rest from the smallest.
    """
    by_size = sorted(recordings, key=lambda case: recordings[case].size)
    wide = next((case for case in by_size if recordings[case].width >= _REAL_VOCABULARY), None)
    used = 0
    for case in sorted(by_size, key=lambda case: (case.kind != "seeded", case is not wide)):
        size = recordings[case].size + _CALL_BYTES * len(recordings[case].calls)
        if used + size <= allowance:
            used += size
        else:
            recordings[case] = Recording(notes={TOO_LARGE})
    return used


def _prepare(folder: Path) -> None:
    """Only earlier vectors are replaced. The index goes first, so that half a set is never taken for a whole one."""
    check_writable(folder / INDEX)
    found = {path.name for path in folder.glob("[!.]*")}
    if found and (STREAM not in found or found - {INDEX, STREAM, INPUTS, EXPECTED, RESULTS}):
        raise FileError(folder, "holds other files: name a new or empty folder")
    if any((folder / RESULTS).glob(f"*{SUFFIX}")):
        raise FileError(folder / RESULTS, "holds results for earlier vectors: remove them, or name another folder")
    (folder / INDEX).unlink(missing_ok=True)
    for name in (INPUTS, EXPECTED, RESULTS):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for old in (folder / name).glob(f"*{SUFFIX}"):
            old.unlink()


def _store(folder: Path, case_id: str, quick: bool, recording: Recording) -> StoredCase:
    calls = []
    for number, call in enumerate(recording.calls):
        file, contents = f"{case_id.replace('/', '.')}.{number}{SUFFIX}", {INPUTS: call.inputs, EXPECTED: call.expected}
        for name, data in contents.items():
            write_bytes(folder / name / file, data)
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
        calls.append(StoredCall(file=file, arguments=call.plain, sha256=digests))
    return StoredCase(
        id=case_id,
        op=case_id.partition("/")[0],
        quick=quick,
        calls=tuple(calls),
        note="; ".join(sorted(recording.notes)),
        needs_our_stream=recording.needs_our_stream,
        inputs=recording.inputs,
    )
