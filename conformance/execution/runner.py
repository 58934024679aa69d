"""One run of the suite. The command and the pytest plugin both go through it."""

import contextlib
import dataclasses
import difflib
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime, timezone

from ..errors import UsageError, require
from ..harness.settings import Listed, Settings
from ..reports.known_failures import entry_for, matches, read_known_failures, stale
from ..reports.report import FALSE_ALARM, FAULTS, MAX_EXCUSED, CaseResult, Report
from ..reports.text import printable
from .isolation import Worker

Progress = Callable[[CaseResult, int, int], None]


class Run:
    """Starts a worker and picks the cases. Close it when done."""

    def __init__(self, settings: Settings) -> None:
        require("msgspec", "numpy", "scipy")
        if not 0 < settings.timeout <= 86_400:
            raise UsageError(f"the timeout must be above 0 and at most 86400 seconds, not {settings.timeout}")
        self.settings = settings
        self.known = read_known_failures(settings.known_failures) if settings.known_failures else []
        self._created = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._results: dict[str, CaseResult] = {}
        self._cannot_restart = ""
        self._worker: Worker | None = Worker(settings)
        self.greeting = self._worker.greeting
        for warning in self.greeting.warnings:
            print(f"Warning: {printable(warning)}", file=sys.stderr)
        self._ops = [op.strip().lower() for op in settings.ops]
        try:
            self.ids = chosen_ids(self.greeting.cases, self.greeting.providers, settings)
        except UsageError:
            self.close()
            raise

    def run(self, case_id: str) -> CaseResult:
        result = self._attempt(case_id)
        if result.outcome in FAULTS:
            entry, greeting = entry_for(case_id, self.known), self.greeting
            repeat = self.settings.repeat(case_id, greeting.backend, greeting.environment.device)
            result = dataclasses.replace(result, repeat=repeat, known=entry.reason if entry else None)
        self._results[case_id] = result
        return result

    def _attempt(self, case_id: str) -> CaseResult:
        if self._worker is None and not self._cannot_restart:
            try:
                self._worker = Worker(self.settings)
            except UsageError as error:
                self._cannot_restart = f"the backend could not be started again: {error}"
        if self._worker is None:
            return CaseResult(id=case_id, outcome="not-run", message=self._cannot_restart)
        result = self._worker.run(case_id)
        if self._worker.greeting.evidence != "device":  # The case may have shown that it is only interpreted.
            self.greeting = self._worker.greeting
        # On an accelerator, one bad address makes every later call in the process fail.
        poisoned = result.outcome == "raised" and self.greeting.environment.device != "cpu"
        if poisoned or result.outcome in ("crashed", "timeout"):
            self.close(patient=False)
        return result

    def report(self, ids: Iterable[str] | None = None) -> Report:
        """Every chosen case is in it, also if the run was cut short. `ids` narrows the choice."""
        greeting, ids = self.greeting, self.ids if ids is None else list(ids)
        cases = tuple(
            self._results.get(case_id) or CaseResult(id=case_id, outcome="not-run", message="the run was interrupted")
            for case_id in ids
        )
        problems = [p for p in greeting.problems if not self._ops or p.partition(":")[0] in self._ops]
        if not self.settings.saved_calls:  # Both are about the suite's own cases.
            problems += stale(self.known, [case.id for case in greeting.cases], cases) + too_many_excused(cases)
        as_chosen = set(ids) == set(self.ids) and not self.settings.saved_calls
        only = (*self._ops, *self.settings.patterns) if as_chosen else ids
        return Report(
            backend=greeting.backend,
            evidence=greeting.evidence,
            level="quick" if self.settings.quick else "full",
            created=self._created,
            environment=greeting.environment,
            providers=greeting.providers,
            cases=cases,
            only=tuple(only),
            notes=greeting.notes,
            problems=tuple(problems),
            false_alarm=FALSE_ALARM if any(case.draws for case in cases) else None,
            own_stream=self.settings.own_stream,
        )

    def close(self, patient: bool = True) -> None:
        if self._worker is not None:
            self._worker.stop(patient)
            self._worker = None


def chosen_ids(cases: Sequence[Listed], known_ops: Collection[str], settings: Settings) -> list[str]:
    """The cases that fit the level, the ops and the patterns of `settings`."""
    ops, patterns = [op.strip().lower() for op in settings.ops], settings.patterns
    for op in ops:
        if op not in known_ops:
            raise UsageError(f"there is no op {op!r}. The ops are: {', '.join(known_ops)}")
    for pattern in patterns:
        if not any(matches(case.id, pattern) for case in cases):
            close = difflib.get_close_matches(pattern.lower(), [case.id for case in cases], n=1)
            raise UsageError(f"no case matches {pattern!r}." + "".join(f" Did you mean {c}?" for c in close))
    chosen = [
        case.id
        for case in cases
        if (case.quick or not settings.quick or case.id in patterns)
        and (not ops or case.id.partition("/")[0] in ops)
        and (not patterns or any(matches(case.id, pattern) for pattern in patterns))
    ]
    if not chosen:
        raise UsageError("no case fits all of the given level, ops and patterns")
    return chosen


def too_many_excused(cases: tuple[CaseResult, ...]) -> list[str]:
    compared, excused = sum(c.tokens_compared for c in cases), sum(c.tokens_excused for c in cases)
    if excused <= MAX_EXCUSED * compared:
        return []
    worst = max(cases, key=lambda case: case.tokens_excused).id
    return [f"{excused} of {compared} tokens needed the rounding margin, above {MAX_EXCUSED:.1%}; most in {worst}"]


def run_suite(settings: Settings, progress: Progress | None = None) -> Report:
    """Run the chosen cases. After Ctrl-C the rest are reported as not run.

    With `stop_at_first`, the quick level's cases run first, and the report has only the cases that were reached.
    """
    with contextlib.closing(Run(settings)) as run:
        later = {case.id for case in run.greeting.cases if settings.stop_at_first and not case.quick}
        ids = sorted(run.ids, key=later.__contains__)
        try:
            for done, case_id in enumerate(ids, start=1):
                result = run.run(case_id)
                if progress is not None:
                    progress(result, done, len(ids))
                if settings.stop_at_first and result.unexpected:
                    return stopped_early(run.report(ids[:done]), len(ids) - done)
        except KeyboardInterrupt:
            run.close(patient=False)
        return run.report()


def stopped_early(report: Report, left: int) -> Report:
    """The report of a run that `stop_at_first` ended."""
    remark = f"the run stopped at its first failure, before {left} more cases"
    return dataclasses.replace(report, problems=(*report.problems, *[remark] * (left > 0)))
