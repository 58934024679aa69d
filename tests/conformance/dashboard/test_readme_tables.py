"""The README's tables claim no more than the dashboard does."""

import runpy
from pathlib import Path

import pytest
from bench_helpers import report
from dashboard_files import cases, kernel

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "tools" / "backend_table.py"))


@pytest.mark.parametrize(
    ("passed", "skipped", "changes", "cell"),
    [
        (3, 0, {}, "device"),
        (3, 1, {}, "device"),
        (1, 3, {}, "device (most skipped)"),
        (0, 3, {}, "all skipped"),
        (0, 3, {"compiled": (kernel("sm_90"),)}, "compiled"),
        (3, 0, {"level": "quick"}, "device (quick level)"),
        (1, 0, {"only": ("sample/hard/ran-0",)}, "device (chosen cases)"),
        (3, 0, {"problems": ("too many tokens needed the margin",)}, "device (the run failed)"),
    ],
)
def test_a_cell_says_what_its_pass_leaves_out(passed, skipped, changes, cell):
    assert SCRIPT["cell"]([report({}, cases=cases("sample", passed, skipped), **changes)], "sample") == cell


def test_a_cell_has_only_the_strongest_evidence_and_skips_are_counted_below():
    full = report({}, cases=cases("sample", 5, 2), evidence="simulated")
    others = [report({"sample": "passed"}, evidence=label, level="quick") for label in ("interpreted", "simulated")]
    assert SCRIPT["cell"]([*others, full], "sample") == "simulated"
    assert "| Cases passed | 5 |\n| Cases skipped | 2 |" in SCRIPT["ops_table"]([*others, full])


def test_a_device_that_skipped_everything_has_not_run_the_code():
    assert "has run this code" in SCRIPT["ops_table"]([report({"sample": "skipped"})])


@pytest.mark.parametrize("table", ["ops_table", "cases_table"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_stream_of_its_own_is_not_portable(table, own_stream):
    assert ("not portable" in SCRIPT[table]([report({"sample": "passed"}, own_stream=own_stream)])) == own_stream
