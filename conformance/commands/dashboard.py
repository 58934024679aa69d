"""Build a static site from conformance reports and benchmark results."""

import argparse
import sys
from pathlib import Path

from ..errors import require
from ..reports.files import check_writable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILES", help="JSON files, or folders to search for them")
    parser.add_argument("--out", required=True, metavar="DIR", help="where index.html and the other pages go")


def run(options: argparse.Namespace) -> int:
    require("jinja2")
    from ..dashboard.collect import collect
    from ..dashboard.site import write_site

    check_writable(Path(options.out, "index.html"))
    backends, others = collect(options.files)
    for path in others:
        print(f"Left out {path}: it is neither a conformance report nor a benchmark result.", file=sys.stderr)
    reports, results = sum(len(b.reports) for b in backends), sum(len(b.benchmarks) for b in backends)
    print(
        f"Wrote {write_site(backends, options.out)} (backends: {len(backends)}, reports: {reports}, results: {results})"
    )
    return 0
