"""Write the summaries of full reports or benchmark results to a folder of results/, each under its own file name."""

import argparse
import sys
from pathlib import Path

from portable_sampling_conformance.bench import summary as benchmark_summary
from portable_sampling_conformance.bench.results import FORMAT, read_benchmark
from portable_sampling_conformance.errors import UsageError
from portable_sampling_conformance.reports import summary as report_summary
from portable_sampling_conformance.reports.files import format_of
from portable_sampling_conformance.reports.report import read_report

RESULTS = Path(__file__).resolve().parents[1] / "results"


def store(path: Path, results: Path) -> None:
    if format_of(path) == FORMAT:
        benchmark_summary.write_summary(results / "benchmarks" / path.name, read_benchmark(path))
    else:
        report_summary.write_summary(results / "reports" / path.name, read_report(path))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="from `check --json` or `bench --json`")
    try:
        for file in parser.parse_args().files:
            store(file, RESULTS)
    except UsageError as error:
        sys.exit(f"store_results: {error}")
