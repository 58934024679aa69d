"""The process that runs the backend, so that a crash or a hang costs one case.

It talks to `isolation.Worker` over a connection. It receives the settings and answers with a `Greeting`, or with a
`UsageError` if the backend cannot start. Then it answers each case id with that case's result and evidence label.
"""

import faulthandler
import os
import pkgutil
import sys
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..harness.settings import Listed, Settings
from ..reports.environment import Environment, capture
from ..reports.report import Evidence
from .selecting import select

if TYPE_CHECKING:
    from portable_sampling import Ops

    from ..harness.case import Case


@dataclass(frozen=True, kw_only=True)
class Greeting:
    backend: str
    evidence: Evidence
    environment: Environment
    providers: dict[str, str]
    notes: dict[str, str]
    cases: tuple[Listed, ...]
    problems: tuple[str, ...]
    warnings: tuple[str, ...]


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)  # A child of the backend that kept the connection open would hide a crash.
    connection = Connection(descriptor)
    faulthandler.enable(all_threads=False)
    settings: Settings = connection.recv()
    try:
        ops, cases, greeting = _start(settings)
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        connection.send(UsageError(f"{kind}{error}{cause}"))
        return
    connection.send(greeting)

    from ..harness.case import run_case
    from ..probes.interpreter import labelled

    while True:
        try:
            case_id = connection.recv()
        except EOFError:
            return
        # This shows where a hang is, and ends the process even if the one that started it has gone.
        faulthandler.dump_traceback_later(settings.timeout, exit=True)
        result = run_case(cases[case_id], ops, settings)
        ops = labelled(ops)
        faulthandler.cancel_dump_traceback_later()
        connection.send((result, ops.evidence))


def _start(settings: Settings) -> tuple["Ops", dict[str, "Case"], Greeting]:
    installed = None
    if settings.setup:
        sys.path.append(os.getcwd())
        installed = pkgutil.resolve_name(settings.setup)()

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        ops = select(settings.device, installed or settings.backend, verify=False)

    from portable_sampling.registry.tuning import TABLE_VARIABLE

    from ..cases import all_cases
    from ..cases.quick_level import is_quick
    from ..harness.context import is_slow
    from ..harness.saved_call_cases import cases_of_saved_calls

    covered, choices = {case.op for case in all_cases().values()}, ops._choices
    cases = cases_of_saved_calls(settings.saved_calls) or all_cases()
    problems = [f"{op}: the suite has no cases for it" for op in choices if op not in covered]
    for op, choice in choices.items():
        if (reason := choice.losers.get(ops.backend, "")).startswith("refused"):
            problems.append(f"{op}: {reason}")
    greeting = Greeting(
        backend=ops.backend,
        evidence=ops.evidence,
        environment=capture(ops.device),
        providers=dict(sorted(ops.providers.items())),
        notes={op: choice.chain[0].note for op, choice in choices.items() if choice.chain[0].note},
        cases=tuple(Listed(case.id, is_quick(case, is_slow(ops))) for case in cases.values()),
        problems=tuple(problems),
        # The report itself says what fell back, and why.
        warnings=tuple(str(each.message) for each in warned if TABLE_VARIABLE in str(each.message)),
    )
    return ops, cases, greeting
