"""Print which backend serves each op, and why."""

import argparse

from ..execution.selecting import select
from ..reports.environment import capture
from . import add_selection


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)


def run(options: argparse.Namespace) -> int:
    ops = select(options.device, options.backend)
    environment = capture(ops.device)
    print("Versions:", ", ".join(f"{name} {version}" for name, version in environment.libraries.items()))
    print(f"Hardware: {environment.device_name}" + (f", driver {environment.driver}" if environment.driver else ""))
    print(ops.explain())
    return 0
