"""Test the sampler of a running OpenAI-compatible server, as a client.

If the server needs an API key, put it in the environment variable PORTABLE_SAMPLING_API_KEY.
"""

import argparse
import contextlib
import os
import sys

from ..bench.options import whole_number
from ..errors import require
from ..reports.files import check_writable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", required=True, help="the API's base, such as http://localhost:8000/v1; nothing else is contacted")
    add("--model", required=True, metavar="NAME", help="the model's name on that server")
    add("--endpoint", choices=("completions", "chat"), help="default: completions, if the server has it")
    add("--check", action="append", default=[], metavar="NAME", help="only this check, such as min-p; may be repeated")
    for name, lowest, highest, default, meaning in (
        ("draws", 256, 65_536, 4096, "the tokens that each check of the draws asks for"),
        ("concurrency", 1, 256, 8, "the most requests at a time"),
        ("timeout", 1, 86_400, 120, "the seconds that one request may wait"),
    ):
        kind = whole_number(lowest, highest)
        add(f"--{name}", type=kind, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")
    add("--json", metavar="FILE", help="write the report")


def run(options: argparse.Namespace) -> int:
    require("msgspec", "numpy", "openai", "tqdm")
    from tqdm import tqdm

    from ..audit.connection import KEY_VARIABLE, MOST_RETRIES, Connection
    from ..audit.report import render, write_audit
    from ..audit.runner import chosen_checks, most_requests, run_audit
    from ..audit.server import NEGOTIATION_REQUESTS, Server

    checks = chosen_checks(options.check)
    if options.json:
        check_writable(options.json)
    connection = Connection(options.url, os.environ.get(KEY_VARIABLE, ""), options.timeout)
    most, chat = most_requests(checks, options.draws), options.endpoint and options.endpoint == "chat"
    retries = f"One that gets HTTP 429 is retried up to {MOST_RETRIES} times."
    print(f"Sending at most {most:,} requests to {connection.redacted(connection.url)}. {retries}", file=sys.stderr)
    interval = 0.1 if sys.stderr.isatty() else 10
    with contextlib.closing(connection), tqdm(total=most, unit="request", leave=False, mininterval=interval) as bar:

        def begin(number: int) -> None:
            """Most checks send fewer requests than they may, so the total shrinks."""
            bar.total = server.requests + most_requests(checks[number:], options.draws) - NEGOTIATION_REQUESTS
            bar.set_description(checks[number].name, refresh=False)

        server = Server(connection, options.model.strip(), chat, options.concurrency, most, bar.update)
        audit = run_audit(server, connection.url, checks, options.draws, begin)
    if options.json:
        write_audit(options.json, audit)
    print(render(audit))
    return 0 if audit.ok else 1
