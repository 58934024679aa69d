"""The pages' tables say what the stored reports say."""

import dataclasses
import runpy
from pathlib import Path

import pytest

from portable_sampling_conformance.reports.environment import Environment
from portable_sampling_conformance.reports.report import CaseResult, CompileResult, Report

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "tools" / "backend_table.py"))

SIMULATED = Report(
    backend="xpu",
    evidence="simulated",
    level="full",
    created="2026-01-01T00:00:00+00:00",
    environment=Environment(device="cpu", device_name="a CPU", system="Linux"),
    providers={"sample": "xpu", "bitmask": "xpu", "entropy": "xpu", "bincount": "eager"},
    cases=(CaseResult(id="sample/hard/a", outcome="passed"), CaseResult(id="bitmask/hard/a", outcome="passed")),
    compiled=(
        CompileResult(kernel="a", variant="", chip="dg2", outcome="failed", ops=("bitmask",)),
        CompileResult(kernel="b", variant="", chip="dg2", outcome="passed", ops=("entropy",)),
    ),
)


def test_a_cell_claims_only_what_its_report_shows():
    cells = [SCRIPT["cell"]([SIMULATED], op) for op in ("sample", "bitmask", "entropy", "bincount", "post_update")]
    assert cells == ["simulated", "**failed** (compiled)", "compiled", "uses `eager`", "not checked"]


def test_the_table_says_that_no_chip_ran_until_one_has():
    environment = dataclasses.replace(SIMULATED.environment, device="xpu:0")
    on_device = dataclasses.replace(SIMULATED, evidence="device", environment=environment)
    assert "No Intel GPU has run this code" in SCRIPT["ops_table"]([SIMULATED])
    assert "has run this code" not in SCRIPT["ops_table"]([SIMULATED, on_device])


@pytest.mark.parametrize("page", SCRIPT["PAGES"], ids=lambda page: page.name)
def test_the_pages_are_up_to_date(page):
    assert SCRIPT["filled"](page.read_text(), SCRIPT["stored"]()) == page.read_text(), "run tools/backend_table.py"
