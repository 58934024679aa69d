"""Check the audit's two promises on a simulated server, and rewrite the table in docs/audit.md.

Each check runs against a correct server, and against one whose fault has exactly the size that the check claims to
notice. A false alarm of one in a million cannot be counted, so the correct server is tested at a far higher rate.
"""

import argparse
import gc
import re
import sys
from pathlib import Path

from scipy.stats import binom

from portable_sampling_conformance.audit.runner import CHECKS
from portable_sampling_conformance.reports.report import POWER

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests/support"))

from simulated_server import FAULTS, ORDERS, Simulated, finding  # noqa: E402

FALSE_ALARM, DRAWS, FEWER_DRAWS = 0.05, 4096, 512


def measure(name: str, runs: int) -> tuple[str, bool]:
    """A row of the table, and whether both promises held."""
    orders = list(ORDERS)
    servers = (Simulated(run, order=orders[run % len(orders)]) for run in range(runs))
    alarms = sum(finding(name, server, FEWER_DRAWS, FALSE_ALARM).outcome == "failed" for server in servers)
    claim = finding(name, Simulated(), DRAWS)
    servers = (Simulated(run, fault=FAULTS[name], share=claim.detectable or 1) for run in range(runs))
    caught = sum(finding(name, server, DRAWS).outcome == "failed" for server in servers)
    held = alarms <= binom.ppf(0.999, runs, FALSE_ALARM) and caught >= binom.ppf(0.001, runs, POWER)
    size = claim.sensitivity or f"all of {claim.trials:,}"
    return f"| `{name}` | {size} | {caught} of {runs} | {alarms} of {runs} |", held and claim.outcome == "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="for each check and each promise")
    runs = parser.parse_args().runs
    gc.set_threshold(1_000_000)  # A run holds many small tuples, which the collector need not keep scanning.
    rows = [
        f"| Check | Claims to notice a fault in | Caught | False alarms at a rate of {FALSE_ALARM} |",
        "|---|---|---|---|",
    ]
    all_held = True
    for name in CHECKS:
        row, held = measure(name, runs)
        print(row, "" if held else "A promise did not hold.", flush=True)
        rows.append(row)
        all_held &= held
    page, table = ROOT / "docs/audit.md", "\n".join(rows)
    page.write_text(re.sub(r"(<!-- power -->\n).*?(<!-- end -->)", rf"\1{table}\n\2", page.read_text(), flags=re.S))
    return 0 if all_held else 1


if __name__ == "__main__":
    sys.exit(main())
