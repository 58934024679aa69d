"""Run the conformance suite on a backend."""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path

from ..errors import UsageError, require
from ..execution.runner import Run, run_suite
from ..harness.settings import DEFAULT_TIMEOUT, Settings
from ..reports.files import check_writable
from ..reports.junit import write_junit
from ..reports.report import CaseResult, Report, write_report
from ..reports.text import render
from . import add_selection


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add = parser.add_argument
    add("--op", action="append", default=[], help="only this op; may be repeated")
    add("--case", action="append", default=[], metavar="PATTERN", help="only these ids, such as 'sample/hard/*'")
    add("--quick", action="store_true", help="only the cases that take little time")
    add("--stop-at-first", action="store_true", help="end the run at its first failure")
    add("--list", action="store_true", help="print the ids of the chosen cases, and run nothing")
    add("--json", metavar="FILE", help="write the report")
    add("--junit", metavar="FILE", help="write the report as JUnit XML")
    add("--known-failures", metavar="FILE", help="lines of `pattern: reason` for the cases that are known to fail")
    add("--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help="for one case (default: %(default)g)")
    add("--full-power", action="store_true", help="run the statistical cases even on a simulator or interpreter")
    add("--own-stream", action="store_true", help="the backend draws from a random stream of its own")
    add("--save", metavar="FOLDER", help="keep the inputs of each wrong result as a file")
    add("--replay", action="append", default=[], metavar="FILE", help="run such a file instead; may be repeated")
    add("--results", type=Path, metavar="DIR", help="judge what a program wrote for the test vectors in this folder")
    add("--evidence", choices=("device", "simulated"), help="where that program ran (default: simulated)")
    add("--setup", help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    settings = Settings(
        backend=options.backend,
        device=options.device,
        quick=options.quick,
        stop_at_first=options.stop_at_first,
        ops=tuple(options.op),
        patterns=tuple(options.case),
        timeout=options.timeout,
        known_failures=options.known_failures,
        full_power=options.full_power,
        setup=options.setup,
        own_stream=options.own_stream,
        save=options.save,
        saved_calls=tuple(options.replay),
    )
    if options.save is not None and options.replay:
        raise UsageError("--save has nothing to add to --replay, whose inputs are files already")
    _check_results_options(options)
    if options.list:
        with contextlib.closing(Run(settings)) as listing:
            print("\n".join(listing.ids))
        return 0
    named = [path for path in (options.json, options.junit, options.known_failures) if path]
    if len({os.path.realpath(path) for path in named}) < len(named):
        raise UsageError("--json, --junit and --known-failures each need a file of their own")
    for path in filter(None, (options.json, options.junit, options.save and os.path.join(options.save, "call.npz"))):
        check_writable(path)
    report = _judged(options, settings) if options.results else run_suite(settings, Progress())
    if options.json:
        write_report(options.json, report)
    if options.junit:
        write_junit(options.junit, report)
    print(render(report))
    return 0 if report.ok else 1


def _check_results_options(options: argparse.Namespace) -> None:
    if options.results is None:
        if options.evidence:
            raise UsageError("--evidence is for --results. A backend states its own evidence label")
        return
    for name in ("list", "save", "replay", "full_power"):
        if getattr(options, name):
            raise UsageError(f"--{name.replace('_', '-')} needs a backend to run, so it cannot go with --results")
    if options.stop_at_first:
        raise UsageError("--stop-at-first cannot go with --results, which judges every result that was written")
    if options.evidence == "device" and not options.device:
        raise UsageError("--evidence device needs --device to name the chip, or `cpu`")


def _judged(options: argparse.Namespace, settings: Settings) -> Report:
    require("msgspec", "numpy", "safetensors")
    from ..vectors.judging import judge_results

    return judge_results(options.results, settings, options.evidence or "simulated", Progress())


class Progress:
    """On a terminal, one line that is rewritten. In a log, a line every few seconds and one for each fault."""

    _SECONDS = 10

    def __init__(self) -> None:
        self._last = -float("inf")

    def __call__(self, result: CaseResult, done: int, total: int) -> None:
        line = f"[{done}/{total}] {result.id}: {result.outcome}"
        if sys.stderr.isatty():
            print("\r\x1b[K" + (line[:79] if done < total else ""), end="", file=sys.stderr, flush=True)
        elif result.unexpected or time.monotonic() - self._last >= self._SECONDS:
            self._last = time.monotonic()
            print(line, file=sys.stderr, flush=True)
