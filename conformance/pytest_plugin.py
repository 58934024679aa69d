"""Runs the conformance cases as pytest tests, with `pytest --portable-sampling`.

pytest loads this module wherever the package is installed, so until then it imports nothing and does nothing.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

_FLAG = "--portable-sampling"


def pytest_addoption(parser: "pytest.Parser") -> None:
    add = parser.getgroup("portable-sampling", "the portable-sampling conformance suite").addoption
    add(_FLAG, action="store_true", help="add the conformance cases to this run; choose among them with -k")
    add(f"{_FLAG}-backend", metavar="B", help="default: the best available")
    add(f"{_FLAG}-device", metavar="D", help="default: the accelerator, if any")
    add(f"{_FLAG}-quick", action="store_true", help="a few cases for each op")
    add(f"{_FLAG}-own-stream", action="store_true", help="the backend draws from a random stream of its own")
    add(f"{_FLAG}-save", metavar="FOLDER", help="keep the inputs of each wrong result as a file")
    add(f"{_FLAG}-json", metavar="FILE", help="write the report")
    add(f"{_FLAG}-known-failures", metavar="FILE", help="lines of `pattern: reason`")
    add(f"{_FLAG}-timeout", type=float, metavar="SECONDS", help="for one case")


def pytest_configure(config: "pytest.Config") -> None:
    if not config.getoption(_FLAG) or config.getoption("help"):
        return
    import pytest

    from .execution.pytest_items import Conformance
    from .harness.settings import Settings

    if config.getoption("numprocesses", None):
        raise pytest.UsageError(f"{_FLAG} makes one report from one worker, so it cannot run under xdist: pass -n 0")
    names = ("backend", "device", "quick", "own_stream", "save", "known_failures", "timeout")
    given = {name: value for name in names if (value := config.getoption(f"portable_sampling_{name}")) is not None}
    config.pluginmanager.register(Conformance(Settings(**given), config.getoption(f"{_FLAG}-json")))
