"""`check --results`: judging the files that a vendor's program wrote, by the suite's own rules and margins."""

import dataclasses
import hashlib
import shlex
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.ops.catalog import Arguments

from ..cases import all_cases
from ..errors import UsageError
from ..execution.runner import Progress, chosen_ids, too_many_excused
from ..harness.context import CaseContext
from ..harness.matching import Got, outputs
from ..harness.outcomes import Failure, Fallback, Skip
from ..harness.placement import map_named
from ..harness.settings import Listed, Settings
from ..harness.small_vocab import assert_no_new_nan
from ..reports.environment import Environment
from ..reports.files import FileError
from ..reports.known_failures import entry_for, read_known_failures, stale
from ..reports.report import CaseResult, Evidence, Outcome, Report
from .index import EXPECTED, INDEX, INPUTS, RESULTS, SUFFIX, Index, StoredCall, StoredCase, read_index
from .random_stream import PHILOX, philox
from .tensor_files import Tensors, joined, read_tensors

#: The key in a result's metadata by which a program says that it does not take the call, and why.
DECLINED = "declined"
_MOST_NAMED = 5


def judge_results(folder: Path, settings: Settings, evidence: Evidence, progress: Progress | None = None) -> Report:
    """An op is judged if `settings` names it, or if any of its calls has a result."""
    created, index = datetime.now(timezone.utc).isoformat(timespec="seconds"), read_index(folder)
    known = read_known_failures(settings.known_failures) if settings.known_failures else []
    stored, ops = {case.id: case for case in index.cases}, list(dict.fromkeys(case.op for case in index.cases))
    if unknown := [op for op in ops if op not in (*OPS, PHILOX)]:
        raise FileError(folder / INDEX, f"has the op {unknown[0]!r}, which this release lacks: upgrade it")
    ids = chosen_ids([Listed(case.id, case.quick) for case in index.cases], ops, settings)
    written = {path.name for path in (folder / RESULTS).glob(f"[!.]*{SUFFIX}")}
    attempted = {case.op for case in index.cases if any(call.file in written for call in case.calls)}
    if not attempted:
        raise UsageError(f"{folder / RESULTS} has no results: give each the name of its file in {folder / INPUTS}")
    if settings.ops or settings.patterns:
        attempted = set(ops)

    all_cases()  # Their modules state the margins.
    reference, results = ps.select("cpu", backend="reference", verify=False), []
    for case in map(stored.__getitem__, ids):
        if case.op in attempted:
            result = _judge_case(folder, case, CaseContext(case.id, case.op, reference, settings))
        else:
            result = CaseResult(id=case.id, outcome="skipped", message="the program wrote no result for this op")
        if result.outcome == "failed":
            repeat = ["portable-sampling", "check", "--results", str(folder), "--case", case.id]
            entry, repeat = entry_for(case.id, known), repeat + ["--own-stream"] * settings.own_stream
            result = dataclasses.replace(result, repeat=shlex.join(repeat), known=entry.reason if entry else None)
        results.append(result)
        if progress is not None:
            progress(result, len(results), len(ids))

    backend, device = settings.backend or "results", settings.device or "unnamed"
    libraries = {"portable-sampling": ps.__version__, "vectors": index.release}
    return Report(
        backend=backend,
        evidence=evidence,
        level="quick" if settings.quick else index.level,
        created=created,
        environment=Environment(device=device, device_name=device, system="unknown", libraries=libraries),
        providers=dict.fromkeys(ops, backend),
        cases=tuple(results),
        only=tuple(dict.fromkeys((*index.only, *(op.strip().lower() for op in settings.ops), *settings.patterns))),
        problems=(
            *_unexpected_files(folder, index, written),
            *stale(known, [*stored, *all_cases()], results),
            *too_many_excused(tuple(results)),
        ),
        own_stream=settings.own_stream,
    )


def _unexpected_files(folder: Path, index: Index, written: set[str]) -> Sequence[str]:
    """A program that misnames all results of one op must not pass as if it had not tried that op."""
    if not (names := sorted(written - set(index.files))):
        return ()
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return (f"{folder / RESULTS} has files that belong to no vector: {', '.join(names[:_MOST_NAMED])}{more}",)


def _judge_case(folder: Path, case: StoredCase, context: CaseContext) -> CaseResult:
    outcome: Outcome = "passed"
    message, declined = case.note, None
    try:
        if not case.calls:
            raise Skip(case.note)
        if case.needs_our_stream:
            context.needs_our_stream()
        for call in case.calls:
            try:
                _judge_call(folder, case, call, context)
            except Fallback as fallback:  # The case's other calls must still be right.
                declined = str(fallback)
        if declined is not None:
            outcome, message = "skipped", f"the program declined it: {declined}"
    except Failure as failure:
        outcome, message = "failed", str(failure)
    except Skip as skip:
        outcome, message = "skipped", str(skip)
    return CaseResult(
        id=case.id,
        outcome=outcome,
        message=message,
        tokens_compared=context.tally.compared,
        tokens_excused=context.tally.excused,
        **context.findings,
    )


def _judge_call(folder: Path, case: StoredCase, call: StoredCall, context: CaseContext) -> None:
    inputs, path = _checked_inputs(folder, call), folder / RESULTS / call.file
    try:
        tensors, metadata = read_tensors(path)
    except FileError as error:
        raise Failure(str(error)) from None
    if DECLINED in metadata:
        raise Fallback(metadata[DECLINED][:300])
    try:
        if case.op == PHILOX:
            wanted = philox(inputs["counter"], inputs["key"])
            _assert_same_form(tensors, {"result": wanted})
            context.list_inputs = lambda failure: _philox_inputs(inputs, failure)
            context.expect("result", tensors["result"].long(), wanted.long(), is_result=True)
        else:
            _assert_matches(case, _arguments(folder, case, call, inputs), tensors, context)
    except Failure as failure:
        raise Failure(f"{path}: {context.explained(failure)}") from None


def _philox_inputs(inputs: Tensors, failure: Failure) -> list[str]:
    rows = failure.element[1][:1] if failure.element else ()
    return [f"row {row}: counter {inputs['counter'][row].tolist()}, key {inputs['key'][row].tolist()}" for row in rows]


def _checked_inputs(folder: Path, call: StoredCall) -> Tensors:
    """Damage to the vectors themselves is not the kernel's fault, so it stops the run."""
    tensors = {}
    for name in (INPUTS, EXPECTED):
        path = folder / name / call.file
        tensors[name], _ = read_tensors(path)
        if hashlib.sha256(path.read_bytes()).hexdigest() != call.sha256.get(name):
            raise FileError(path, f"has changed since it was written. A program must write only to {folder / RESULTS}")
    return tensors[INPUTS]


def _arguments(folder: Path, case: StoredCase, call: StoredCall, inputs: Tensors) -> Arguments:
    try:
        return joined(case.op, {**call.arguments, **inputs})
    except (TypeError, ValueError, AttributeError) as error:
        raise FileError(folder / INDEX, f"{call.file} is not a call of {case.op}: {error}") from None


def _assert_same_form(tensors: Tensors, wanted: Tensors) -> None:
    for name, model in wanted.items():
        if name not in tensors:
            raise Failure(f"it has no tensor named {name}. The op gives {', '.join(wanted)}")
        if tensors[name].shape != model.shape:
            raise Failure(f"{name} has shape {list(tensors[name].shape)}, but must have {list(model.shape)}")
        if tensors[name].dtype != model.dtype:
            raise Failure(f"{name} has dtype {tensors[name].dtype}, but must have {model.dtype}")


def _assert_matches(case: StoredCase, given: Arguments, tensors: Tensors, context: CaseContext) -> None:
    """The reference runs again, because the margins of a cut or a draw need more than its result."""
    context.note_call(case.op, given)
    wanted = context.reference(case.op, given)
    expected = outputs(case.op, wanted)
    _assert_same_form(tensors, expected)
    written = {name: tensors[name] for name in expected}
    result = map_named({"result": wanted.result}, lambda name, _: written[name])["result"]
    if case.inputs is not None:
        tokens = next(iter(written.values())).long().flatten().tolist()
        context.findings |= {"inputs": case.inputs, "tokens": tuple(tokens)}
    context.assert_matches(case.op, given, Got(result, map_named(given, lambda name, old: written.get(name, old))))
    if "/hard/" in case.id and "logits" in written:
        assert_no_new_nan(written["logits"], given["logits"])
