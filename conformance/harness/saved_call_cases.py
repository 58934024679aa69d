"""`check --replay`: saved calls as cases."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..errors import UsageError
from .case import Case
from .context import CaseContext
from .saved_call import Call, read_call


def cases_of_saved_calls(paths: Sequence[str]) -> dict[str, Case]:
    """A case for each file, by id."""
    cases = {}
    for path in dict.fromkeys(paths):
        call, name = read_call(path), re.sub(r"[^a-z0-9_]+", "-", Path(path).stem.lower())
        case = Case(call.op, "differential", f"replay-{name}", partial(_check, call), quick=True)
        if case.id in cases:
            raise UsageError(f"two saved calls have the name {os.path.basename(path)}: rename one")
        cases[case.id] = case
    return cases


def _check(call: Call, context: CaseContext) -> None:
    context.check(call.op, call.placement, **call.arguments)
