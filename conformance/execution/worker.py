"""The process that runs the backend, so that a crash or a hang costs one case.

It reads the settings and then one case id per line, and answers each line with one line of JSON.
"""

import faulthandler
import json
import os
import pkgutil
import sys
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..harness.settings import Listed, Settings
from ..reports.environment import Environment, capture
from ..reports.records import decode, encode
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


def main() -> None:
    # Whatever the backend prints or reads, also from C, must not mix with the conversation.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)
    settings = decode(Settings, json.loads(requests.readline()))
    try:
        ops, cases, greeting = _start(settings)
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        print(json.dumps({"error": f"{kind}{error}{cause}"}), file=answers)
        return
    print(json.dumps(encode(greeting)), file=answers)

    from ..harness.case import run_case
    from ..probes.interpreter import labelled

    for line in requests:
        # This shows where a hang is, and ends the process even if the one that started it has gone.
        faulthandler.dump_traceback_later(settings.timeout, exit=True)
        result = run_case(cases[line.strip()], ops, settings)
        ops = labelled(ops)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps({**encode(result), "evidence": ops.evidence}), file=answers)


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
    from ..harness.saved_call_cases import replayed

    covered, choices = {case.op for case in all_cases().values()}, ops._choices
    cases = replayed(settings.replay) or all_cases()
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
        cases=tuple(Listed(case.id, case.quick) for case in cases.values()),
        problems=tuple(problems),
        # The report itself says what fell back, and why.
        warnings=tuple(str(each.message) for each in warned if TABLE_VARIABLE in str(each.message)),
    )
    return ops, cases, greeting
