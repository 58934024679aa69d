"""The cases as pytest tests. They run in the same worker process as under `portable-sampling check`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from ..errors import UsageError
from ..harness.settings import Settings
from ..reports.files import check_writable
from ..reports.report import FAULTS, Report, write_report
from ..reports.text import fault, outcome_line, printable
from .runner import Run

_NAME = "portable-sampling"


class Conformance:
    """The hooks of one pytest session that has opted in."""

    def __init__(self, settings: Settings, json: str | None) -> None:
        try:
            if json:
                check_writable(json)
            self.run = Run(settings)
        except UsageError as error:
            raise pytest.UsageError(f"{_NAME}: {error}") from None
        self._json = json and Path(json).absolute()
        self._report: Report | None = None

    def pytest_report_header(self) -> str:
        greeting = self.run.greeting
        return f"{_NAME}: {greeting.backend} on {greeting.environment.device_name}, evidence: {greeting.evidence}"

    @pytest.hookimpl(tryfirst=True)  # Before `-k` and `--deselect` choose among them.
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        items += session.genitems(Suite.from_parent(session, name=_NAME, nodeid=_NAME, run=self.run))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        ids = [item.name for item in getattr(session, "items", ()) if isinstance(item, CaseItem)]
        if not ids or session.config.option.collectonly:
            return
        self._report = self.run.report(ids)
        if self._json:
            write_report(self._json, self._report)
        if not self._report.ok and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report is not None:
            terminalreporter.section(_NAME)
            for line in (*(f"PROBLEM {problem}" for problem in self._report.problems), outcome_line(self._report)):
                terminalreporter.line(printable(line))

    def pytest_unconfigure(self) -> None:
        self.run.close()


class Suite(pytest.Collector):
    def __init__(self, *, run: Run, **rest: Any) -> None:
        super().__init__(**rest)
        self.run = run

    def collect(self) -> Iterator[pytest.Item]:
        for case_id in self.run.ids:
            yield CaseItem.from_parent(self, name=case_id, run=self.run)


class CaseItem(pytest.Item):
    def __init__(self, *, run: Run, **rest: Any) -> None:
        super().__init__(**rest)
        self.run = run
        self.user_properties.append(("evidence", run.greeting.evidence))

    def runtest(self) -> None:
        result = self.run.run(self.name)
        if result.unexpected:
            pytest.fail(printable(fault(result)), pytrace=False)
        if result.outcome in FAULTS:
            pytest.xfail(result.known or "")
        if result.outcome != "passed":
            pytest.skip(result.message)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
