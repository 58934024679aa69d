"""What a case is, and how it joins the suite: by `@case` in any module of the `cases` package."""

import contextlib
import re
import shlex
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from portable_sampling import Ops

from ..reports.report import CaseResult, Outcome
from .context import ALIGNMENT, CaseContext
from .matching import Tally
from .op_names import known_ops
from .outcomes import Failure, Fallback, Skip
from .saved_call import Call, read_call, write_call
from .settings import Settings

Kind = Literal["differential", "hard", "statistics", "invariant", "serving", "seeded"]
Check = Callable[[CaseContext], None]


@dataclass(frozen=True)
class Case:
    op: str
    kind: Kind
    name: str
    check: Check
    quick: bool

    @property
    def id(self) -> str:
        return f"{self.op}/{self.kind}/{self.name}"


CASES: dict[str, Case] = {}


def case(op: str, kind: Kind, name: str, *, quick: bool = False) -> Callable[[Check], Check]:
    """Add a case for an op. `quick` puts it in the quick level even on a simulator: see `cases/quick_level.py`."""
    known_ops([op])

    def add(check: Check) -> Check:
        added = Case(op, kind, name, check, quick)
        if added.id in CASES or not re.fullmatch(r"[a-z0-9_/-]+", added.id):
            raise ValueError(f"a case's id must be new, and of small letters, digits and hyphens: {added.id!r}")
        CASES[added.id] = added
        return check

    return add


def _where(error: BaseException) -> str:
    """The last frames of the first cause, leaving out those of torch and Triton themselves."""
    while error.__cause__ is not None and error.__cause__.__traceback__ is not None:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not re.search(r"-packages.(torch|triton).", frame.filename)] or frames
    return "\n".join(f"at {frame.filename}:{frame.lineno}: {frame.line}" for frame in theirs[-3:])


def _saved(case: Case, context: CaseContext, failure: Failure) -> str:
    """The end of a failure's message: where its inputs are, or how to get them."""
    if failure not in context.failed_calls or context.settings.saved_calls:
        return ""
    if context.settings.save is None:
        return "\nTo keep these inputs as a file for --replay, add --save FOLDER."
    path = Path(context.settings.save, f"{case.id.replace('/', '.')}.npz")
    call = context.failed_calls[failure]
    try:
        with context.promising_bounds():
            with contextlib.suppress(Exception):  # The backend may raise on one request alone.
                call = context.smallest(failure)
            write_call(path, call)
            caveat = "" if _fails(context, read_call(path)) else "\nThat call alone does not show it: repeat the case."
    except Exception as error:  # The failure itself matters more.
        return f"\nIts inputs could not be saved: {error}"
    return f"\nIts inputs are saved for --replay {shlex.quote(str(path))}{caveat}"


def _fails(context: CaseContext, call: Call) -> bool:
    """A fault may need the calls before it, a graph or a fused route, and then its file would pass."""
    counted, context.tally = context.tally, Tally()
    try:
        context.check(call.op, call.placement, **call.arguments)
    except Exception as error:
        return not isinstance(error, Skip | Fallback)
    finally:
        context.tally = counted
    return False


def run_case(case: Case, ops: Ops, settings: Settings) -> CaseResult:
    """Run a case in this process."""
    context, start = CaseContext(case.id, case.op, ops, settings), time.monotonic()
    outcome: Outcome = "passed"
    message = ""
    try:
        if ops.providers[case.op] != ops.backend:
            reason = ops._choices[case.op].losers.get(ops.backend, "")
            raise Fallback(f"served by {ops.providers[case.op]} ({ops.backend}: {reason})")
        with context.promising_bounds():
            case.check(context)
            if context.has_aligned_form:
                context.aligned = True
                case.check(context)
        message = context.remark
    except Failure as error:
        outcome, message = "failed", context.explained(error) + _saved(case, context, error)
    except Skip as error:
        outcome, message = "skipped", str(error)
    except Fallback as error:
        outcome, message = "fallback", str(error)
    except (Exception, SystemExit) as error:
        raised = Failure(f"{type(error).__name__}: {str(error)[-2000:]}\n{_where(error)}".rstrip())
        outcome, message = "raised", context.explained(raised)
    if context.aligned and outcome in ("failed", "raised"):
        message = f"only with the vocabulary rounded up to a multiple of {ALIGNMENT}: {message}"
    return CaseResult(
        id=case.id,
        outcome=outcome,
        message=message,
        seconds=round(time.monotonic() - start, 3),
        tokens_compared=context.tally.compared,
        tokens_excused=context.tally.excused,
        **(context.findings if outcome in ("passed", "failed") else {}),  # Other outcomes drew and showed nothing.
    )
