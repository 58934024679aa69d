"""Runs a measurement in another Python environment, such as one that has vLLM or Ascend's compiler."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from ...reports.records import decode, encode
from ..tools import run

Row = TypeVar("Row")


def rows_from(
    python: str, module: str, names: Sequence[str], row: type[Row], env: Mapping[str, str] | None = None
) -> tuple[Row, ...]:
    """Runs a module that calls `serve`, and returns the rows that it measured."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.json")
        run(os.path.abspath(shutil.which(python) or python), "-m", module, path, *names, cwd=path.parent, env=env)
        return tuple(decode(row, each) for each in json.loads(path.read_text()))


def serve(measure: Callable[[Sequence[str]], Sequence[object]]) -> None:
    """Measures the rows that the command line names, and writes them to the file that is its first argument."""
    Path(sys.argv[1]).write_text(json.dumps(encode(measure(sys.argv[2:]))))
