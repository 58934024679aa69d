"""Build a static site from conformance reports, benchmark results, costs and audits."""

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
    from ..dashboard.collect import NOT_OURS, collect
    from ..dashboard.site import write_site

    check_writable(Path(options.out, "index.html"))
    backends, audits, others = collect(options.files)
    for path in others:
        print(f"Left out {path}: it {NOT_OURS}.", file=sys.stderr)
    reports, results = sum(len(b.reports) for b in backends), sum(len(b.benchmarks) for b in backends)
    counts = f"backends: {len(backends)}, reports: {reports}, results: {results}"
    if costs := sum(len(b.costs) for b in backends):
        counts += f", costs: {costs}"
    if audits:
        counts += f", audits: {len(audits)}"
    print(f"Wrote {write_site(backends, audits, options.out)} ({counts})")
    return 0
