"""Show reports side by side, and where their seeded tokens disagree."""

import argparse
from pathlib import Path

from ..reports.comparison import agree, render
from ..reports.files import FileError, format_of, json_files
from ..reports.report import FORMAT, SUMMARY_FORMAT, read_report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="a file from `check --json`, or a folder of them")


def run(options: argparse.Namespace) -> int:
    reports = {path: read_report(path) for given in options.reports for path in _reports_at(given)}
    print(render(reports))
    return 0 if agree(reports) else 1


def _reports_at(path: str) -> list[str]:
    """A folder may hold other results too, as the dashboard's does."""
    if not Path(path).is_dir():
        return [path]
    if found := [str(file) for file in json_files(path) if format_of(file) in (FORMAT, SUMMARY_FORMAT)]:
        return found
    raise FileError(path, "holds no conformance report: `check --json` writes them")
