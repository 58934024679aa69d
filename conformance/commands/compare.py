"""Show reports side by side, and where their seeded tokens disagree."""

import argparse

from ..reports.comparison import agree, render
from ..reports.report import read_report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="a file written by `check --json`")


def run(options: argparse.Namespace) -> int:
    reports = {path: read_report(path) for path in options.reports}
    print(render(reports))
    return 0 if agree(reports) else 1
