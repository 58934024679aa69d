"""Tests that need more than the development environment run only when `-m` names their marker, and then never skip."""

import importlib.util
import re

import pytest
from vendor_toolchains import python_of

#: pyproject.toml says what each needs, and which target runs it.
OPT_IN = ("toolchain", "engine", "peers", "interpreter", "long")


def opt_in_markers(item):
    return [marker for marker in item.iter_markers() if marker.name in OPT_IN]


def pytest_collection_modifyitems(config, items):
    named = set(re.findall(r"\w+", config.getoption("markexpr")))
    chosen, left_out = [], []
    for item in items:
        was_asked_for = all(marker.name in named for marker in opt_in_markers(item))
        (chosen if was_asked_for else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = chosen


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in opt_in_markers(item):
        for need in marker.args:
            if marker.name == "toolchain" and not python_of(need).exists():
                pytest.fail(f"the {need} toolchain is missing: run `make toolchain-{need}`", pytrace=False)
            if marker.name != "toolchain" and importlib.util.find_spec(need) is None:
                pytest.fail(f"{need} is not installed: `pytest --markers` names the target for this", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and opt_in_markers(item):
        report.outcome = "failed"
        report.longrepr = f"this test was asked for by its marker, so it may not skip: {call.excinfo.value}"
    return report
