"""Tries every generated fault against the full level, and fails if one that can change a result is not caught.

Each case runs once. Whenever it compares a call with the reference, the call is repeated with each uncaught fault.
"""

import argparse
import contextlib
import fnmatch
import functools
import re
import sys
import time
from pathlib import Path

from backend_table import markdown
from generated_faults import faults_of
from harmless_faults import HARMLESS

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.stages.table import STAGES_BY_NAME
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.harness.context import CaseContext
from portable_sampling_conformance.harness.outcomes import Failure, Skip
from portable_sampling_conformance.harness.placement import DENSE
from portable_sampling_conformance.harness.settings import Settings

PAGE = Path(__file__).resolve().parents[1] / "docs" / "conformance.md"
# The cases that catch most for their cost come first.
ORDER = (
    "v1000",
    "boundary",
    "long-",
    "far-back",
    "every-option-in",
    "every-option-l",
    "every-option-s",
    "every",
    "pairs",
    "",
)


class Faulty(ps.Backend):
    """`cpu`, with one op's calls going through `wrapper`."""

    name = "faulty"
    fuses = tuple(STAGES_BY_NAME)

    def __init__(self, op):
        self.op, self.wrapper = op, None

    def implementations(self, device):
        right = ps.select("cpu", backend="cpu", verify=False)
        function = getattr(right, self.op)

        @functools.wraps(function)
        def wrapped(**given):
            return self.wrapper(function, given) if self.wrapper else function(**given)

        return {name: getattr(right, name) for name in OPS} | {self.op: wrapped}


class Trial(CaseContext):
    """Takes each fault that a comparison catches out of `uncaught`."""

    def __init__(self, case, ops, backend, uncaught):
        super().__init__(case.id, case.op, ops, Settings())
        self.backend, self.uncaught = backend, uncaught

    def check(self, op, placement=DENSE, /, **arguments):
        candidates = []

        def looking(right, given):
            result = right(**given)
            # An op's own writes are small, and at worst make a fault seem less likely to show.
            if getattr(placement, "far", None) is None:
                candidates.extend(fault for fault in self.uncaught if fault.may_show(given, result))
            return result

        try:
            self.backend.wrapper = looking
            got = super().check(op, placement, **arguments)
            for fault in candidates:
                self.backend.wrapper = fault.call
                try:
                    super().check(op, placement, **arguments)
                except (Failure, ValueError):  # An op may refuse what the fault made of an argument.
                    self.uncaught.remove(fault)
        finally:
            self.backend.wrapper = None
        return got


def survivors(op, faults):
    """Cases with values outside their ranges are left out: a fault must show on legal input."""
    backend, uncaught = Faulty(op), list(faults)
    ops = ps.select("cpu", backend=backend, verify=False)
    cases = (case for case in all_cases().values() if case.op == op and case.kind in ("hard", "differential"))
    for case in sorted(
        cases, key=lambda case: next(at for at, start in enumerate(ORDER) if case.name.startswith(start))
    ):
        if uncaught and "garbage" not in case.name and not case.name.startswith("with-scores"):
            with contextlib.suppress(Skip):
                case.check(Trial(case, ops, backend, uncaught))
    return uncaught


def is_harmless(fault):
    return any(fnmatch.fnmatchcase(f"{fault.op} {fault.name}", pattern) for pattern in HARMLESS)


def table(faults, missed):
    rows = [["Kind of fault", "Generated", "Harmless", "Caught", "Missed"]]
    for kind in (*dict.fromkeys(fault.kind for fault in faults), "all"):
        own = [fault for fault in faults if kind in (fault.kind, "all")]
        harmless, not_caught = sum(map(is_harmless, own)), sum(fault in missed for fault in own)
        rows.append([kind, *(f"{n:,}" for n in (len(own), harmless, len(own) - harmless - not_caught, not_caught))])
    return markdown(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="only these; without any, the manual's table is rewritten too")
    options = parser.parse_args()
    all_cases()
    every, missed = [], []
    for op in options.ops or sorted(OPS):
        start, faults = time.monotonic(), faults_of(op)
        every += faults
        faults = [fault for fault in faults if not is_harmless(fault)]
        left = survivors(op, faults)
        print(f"{op}: {len(faults) - len(left)} of {len(faults)} caught, {time.monotonic() - start:.0f} s", flush=True)
        for fault in left:
            print(f"  MISSED {op} {fault.name}", flush=True)
        missed += left
    if not options.ops:
        print(counts := table(every, missed))
        PAGE.write_text(re.sub(r"(?s)(?<=<!-- power -->\n).*?(?=<!-- end -->)", f"{counts}\n", PAGE.read_text()))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
