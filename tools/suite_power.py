"""Tries every generated fault against the full level, and fails if one that can change a result is not caught.

Each case runs once. Whenever it compares a call with the reference, the call is repeated with each uncaught fault.
"""

import argparse
import contextlib
import fnmatch
import functools
import json
import sys
import time
from collections import Counter
from pathlib import Path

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
                except Failure:
                    self.uncaught.remove(fault)
        finally:
            self.backend.wrapper = None
        return got


def survivors(op, faults):
    """Cases with values outside their ranges are left out: a fault must show on legal input."""
    backend, uncaught = Faulty(op), list(faults)
    ops = ps.select("cpu", backend=backend, verify=False)
    cases = (case for case in all_cases().values() if case.op == op and case.kind in ("hard", "differential"))
    cheap_first = sorted(cases, key=lambda case: (case.name.startswith("pairs"), not case.quick))
    for case in cheap_first:
        if uncaught and "garbage" not in case.name and not case.name.startswith("with-scores"):
            with contextlib.suppress(Skip):
                case.check(Trial(case, ops, backend, uncaught))
    return uncaught


def is_harmless(fault):
    return any(fnmatch.fnmatchcase(f"{fault.op} {fault.name}", pattern) for pattern in HARMLESS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=sorted(OPS))
    parser.add_argument("--json", type=Path, help="write the counts by kind")
    parser.add_argument("--harmless", action="store_true", help="try the faults listed as harmless: none may be caught")
    options = parser.parse_args()
    all_cases()
    tried, harmless, wrong = Counter(), Counter(), []
    for op in options.ops:
        start, every = time.monotonic(), faults_of(op)
        faults = [fault for fault in every if is_harmless(fault) == options.harmless]
        left = survivors(op, faults)
        tried.update(fault.kind for fault in faults)
        harmless.update(fault.kind for fault in every if is_harmless(fault))
        print(f"{op}: {len(faults) - len(left)} of {len(faults)} caught, {time.monotonic() - start:.0f} s", flush=True)
        for fault in (fault for fault in faults if (fault in left) != options.harmless):
            wrong.append(fault)
            print(f"  {'NOT HARMLESS' if options.harmless else 'MISSED'} {op} {fault.name}", flush=True)
    counts = {
        kind: {"tried": count, "caught": count - sum(fault.kind == kind for fault in wrong), "harmless": harmless[kind]}
        for kind, count in tried.items()
    }
    if options.json:
        options.json.write_text(json.dumps(counts, indent=1) + "\n")
    print(f"{tried.total()} faults tried, {len(wrong)} not as they should be")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
