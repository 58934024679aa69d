"""The first half of `bench_gpu.py`: conformance cases on `cuda`, the most telling first, for as long as there is time.

Most of the time goes to compiling, so several workers share the GPU. The report is rewritten every second.
"""

import argparse
import dataclasses
import os
import sys
import threading
import time
from collections import deque
from fnmatch import fnmatch

from portable_sampling_conformance.errors import UsageError
from portable_sampling_conformance.execution.runner import Run, too_many_excused
from portable_sampling_conformance.harness.op_names import known_ops
from portable_sampling_conformance.harness.settings import Listed, Settings
from portable_sampling_conformance.reports.report import CaseResult, Report, write_report
from portable_sampling_conformance.reports.text import render

STEP_OPS = known_ops(("sample", "begin_step", "end_step", "topk_logprobs", "rejection_sample"))
#: The cases that must have run, in order. They show what no emulator can: graphs, waits, the chip's own arithmetic.
ESSENTIAL = (
    *(f"{op}/serving/{check}" for op in STEP_OPS for check in ("graph-replay", "no-host-sync")),
    "sample/seeded/*",
    "sample/statistics/*",
    "sample/invariant/*",
    "rejection_sample/seeded/*",
)
MOST_WORKERS = 8


def urgency(case: Listed) -> tuple[int, bool, bool]:
    """After the essential cases: the quick ones, then the step's ops, and last those that compile every kernel."""
    place = next((at for at, pattern in enumerate(ESSENTIAL) if fnmatch(case.id, pattern)), len(ESSENTIAL))
    late = case.id.endswith("/no-late-compile")
    return place + late, not case.quick, case.id.partition("/")[0] not in STEP_OPS


def report_of(first: Run, results: dict[str, CaseResult]) -> Report:
    """Of the cases that have run, in any worker."""
    blank = first.report(name for name in first.ids if name in results)
    cases = tuple(results[case.id] for case in blank.cases)
    return dataclasses.replace(blank, cases=cases, problems=(*first.greeting.problems, *too_many_excused(cases)))


def check(settings: Settings, path: str, seconds: float, workers: int) -> tuple[Report, list[str]]:
    """The report, and the essential cases that had no time."""
    deadline, first, results = time.monotonic() + seconds, Run(settings), {}
    waiting = deque(case.id for case in sorted(first.greeting.cases, key=urgency) if case.id in first.ids)

    def work(run: Run | None) -> None:
        run = run or Run(settings)
        while time.monotonic() < deadline:
            try:
                name = waiting.popleft()
            except IndexError:
                break
            results[name] = run.run(name)
        run.close()

    threads = [threading.Thread(target=work, args=(run,), daemon=True) for run in (first, *[None] * (workers - 1))]
    for thread in threads:
        thread.start()
    while True:
        over = time.monotonic() > deadline or not any(thread.is_alive() for thread in threads)
        write_report(path, report := report_of(first, dict(results)))
        if over:
            left = set(first.ids) - {case.id for case in report.cases}
            return report, [name for pattern in ESSENTIAL for name in sorted(left) if fnmatch(name, pattern)]
        time.sleep(1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--setup")
    parser.add_argument("--case", action="append", default=[])
    options = parser.parse_args()
    settings = Settings(backend="cuda", device=options.device, setup=options.setup, patterns=tuple(options.case))
    workers = min(max(len(os.sched_getaffinity(0)) // 2, 1), MOST_WORKERS)
    try:
        report, unchecked = check(settings, options.json, options.seconds, workers)
    except UsageError as error:
        print(error, file=sys.stderr)
        return 2
    print(render(report))
    if unchecked:
        print(f"The time ran out before these essential cases: {', '.join(unchecked)}")
    return 0 if report.ok and not (unchecked and report.evidence == "device") else 1  # The emulator is far slower.


if __name__ == "__main__":
    sys.exit(main())
