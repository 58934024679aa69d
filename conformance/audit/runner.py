"""One audit of one server."""

from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from importlib import metadata

from ..errors import UsageError
from ..reports.report import FALSE_ALARM, POWER
from . import distributions, repetition, seeds, stops
from .check import Check, Notes, Session, Unsupported, Wrong
from .connection import Refused, ServerError
from .report import Audit, Finding, Outcome
from .server import LENGTH, NEGOTIATION_REQUESTS, Server

CHECKS = {check.name: check for module in (distributions, repetition, seeds, stops) for check in module.CHECKS}

_OUTCOMES: dict[type[Exception], Outcome] = {Wrong: "failed", Unsupported: "unsupported", Refused: "refused"}
#: After this many checks in a row end in an error, the server is left alone.
_MOST_ERRORS = 3


def chosen_checks(names: Sequence[str]) -> list[Check]:
    wanted = [name.strip().lower().replace("_", "-") for name in names]
    if unknown := [name for name in wanted if name not in CHECKS]:
        raise UsageError(f"there is no check {unknown[0]!r}. The checks are: {', '.join(CHECKS)}")
    return [check for name, check in CHECKS.items() if name in wanted or not wanted]


def most_requests(checks: Sequence[Check], draws: int) -> int:
    return NEGOTIATION_REQUESTS + sum(check.requests + check.per_completion * (draws // LENGTH) for check in checks)


def run_check(check: Check, session: Session) -> Finding:
    notes = Notes()
    outcome: Outcome = "passed"
    try:
        check.run(session, notes)
        message = notes.remark
    except (Wrong, Unsupported, Refused, ServerError) as error:
        outcome, message = _OUTCOMES.get(type(error), "error"), " ".join(str(error).split())
    return Finding(
        check=check.name,
        claim=check.claim,
        outcome=outcome,
        message=message,
        settings=notes.settings,
        trials=notes.trials,
        detectable=notes.detectable if outcome == "passed" else None,
    )


def run_audit(server: Server, url: str, checks: Sequence[Check], draws: int, begin: Callable[[int], object]) -> Audit:
    """`begin` gets the number of each check as it starts. After Ctrl-C, the rest are reported as not run."""
    created, redacted = datetime.now(timezone.utc).isoformat(timespec="seconds"), server.transport.redacted
    try:
        server.negotiate()
    except (Refused, ServerError) as error:
        raise UsageError(f"{redacted(url)} gives no completion from {redacted(server.model)!r}: {error}") from None
    session, findings = Session(server, draws // LENGTH, FALSE_ALARM / len(CHECKS)), list[Finding]()
    reason = "the server kept failing"
    try:
        for check in checks:
            if [finding.outcome for finding in findings[-_MOST_ERRORS:]] == ["error"] * _MOST_ERRORS:
                break
            begin(len(findings))
            findings.append(run_check(check, session))
    except KeyboardInterrupt:
        reason = "the audit was interrupted"
    findings += [
        Finding(check=c.name, claim=c.claim, outcome="not-run", message=reason) for c in checks[len(findings) :]
    ]
    return Audit(
        url=redacted(url),
        model=redacted(server.model),
        endpoint="chat" if server.chat else "completions",
        created=created,
        release=metadata.version("portable-sampling"),
        requests=server.requests,
        false_alarm=FALSE_ALARM,
        power=POWER,
        only=tuple(check.name for check in checks) if len(checks) < len(CHECKS) else (),
        findings=tuple(findings),
    )
