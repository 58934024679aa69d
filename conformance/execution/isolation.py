"""Starting the worker, talking to it, and telling how it ended."""

import contextlib
import dataclasses
import multiprocessing
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any, cast

from ..errors import UsageError
from ..harness.settings import DEFAULT_TIMEOUT, Settings
from ..reports.report import CaseResult, Evidence, Outcome
from .worker import Greeting

_GRACE = 10  # Seconds for the worker to report its own timeout, or to leave.
_LOG_LINES = 12
# `-c` puts the current folder first on the path, where a checkout would hide the installed package.
_START = f"import sys; sys.path[:] = filter(None, sys.path); from {__package__}.worker import main; main(%d)"


class Worker:
    """One worker process. It serves case after case until it dies."""

    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.timeout
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `stop` closes it.
        self._connection, theirs = multiprocessing.Pipe()
        # `multiprocessing.Process` would import the caller's script again, and would wait at exit for a stuck worker.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START % theirs.fileno()],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        try:
            answer = self._ask(settings, max(settings.timeout, DEFAULT_TIMEOUT))
            if answer is None:
                raise UsageError(f"the backend's process did not start: {self._ending()}\n{self._end_of_log()}")
            if isinstance(answer, UsageError):
                raise answer
        except BaseException:
            self.stop(patient=False)
            raise
        self.greeting: Greeting = answer

    def run(self, case_id: str) -> CaseResult:
        self._log.truncate(0)
        start = time.monotonic()
        if (answer := self._ask(case_id, self._timeout + _GRACE)) is not None:
            result, evidence = cast(tuple[CaseResult, Evidence], answer)
            self.greeting = dataclasses.replace(self.greeting, evidence=evidence)
            return result
        seconds = round(time.monotonic() - start, 3)
        outcome: Outcome = "timeout" if seconds >= self._timeout else "crashed"
        cause = f"no answer after {self._timeout:g} s" if outcome == "timeout" else self._ending()
        return CaseResult(
            id=case_id, outcome=outcome, message=f"{cause}\n{self._end_of_log()}".strip(), seconds=seconds
        )

    def stop(self, patient: bool = True) -> None:
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE if patient else 0)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process stuck in a driver may outlast even that.
            self._process.wait(_GRACE)
        self._log.close()

    def _ask(self, message: object, timeout: float) -> Any:
        """The worker's answer, or None if it has died or does not answer in time."""
        with contextlib.suppress(OSError, EOFError):
            self._connection.send(message)
            if self._connection.poll(timeout):
                return self._connection.recv()
        return None

    def _ending(self) -> str:
        try:
            status = self._process.wait(_GRACE)
        except subprocess.TimeoutExpired:
            return "the process stopped answering"
        if status < 0:
            return f"the process was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"the process exited with status {status}"

    def _end_of_log(self) -> str:
        """The end of the output, or the innermost frames of a stack dump and what came just before."""
        self._log.seek(max(self._log.seek(0, 2) - 2**16, 0))
        lines = [line[:300] for line in self._log.read().decode(errors="replace").splitlines() if line.strip()]
        dumps = [at for at, line in enumerate(lines) if line.endswith("(most recent call first):")]
        start = max(dumps[-1] - 4 if dumps else len(lines) - _LOG_LINES, 0)
        return "\n".join(lines[start : start + _LOG_LINES])
