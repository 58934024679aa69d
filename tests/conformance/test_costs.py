"""`portable-sampling costs`: its file, its verdicts and its refusals. `make check-cuda` runs its measurements."""

import dataclasses
import json
import runpy
import shutil
from pathlib import Path

import pytest

from portable_sampling_conformance.cli import main
from portable_sampling_conformance.offline.costs import tables
from portable_sampling_conformance.offline.costs.results import HostCost, read_costs, write_costs
from portable_sampling_conformance.reports.files import FileError

SAMPLES = Path(__file__).with_name("samples")
SAMPLE = SAMPLES / "costs-1.json"
SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "backend_table.py"))


def test_version_1_opens_whole(tmp_path):
    write_costs(tmp_path / "again.json", read_costs(SAMPLE))
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(SAMPLE.read_text())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "upgrade portable-sampling"),
        ('"microseconds": 78.0', '"microseconds": 0', "must be above 0"),
        ('"longest": 1500', '"shortest": 1500', "no target for 'shortest'"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, cause):
    (tmp_path / "bad.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(FileError, match=cause):
        read_costs(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("vllm", "cells"),
    [(335, ["0.80", "0.8: met"]), (330, ["0.81", "0.8: MISSED"]), (None, ["", "0.8: not measured"])],
)
def test_host_time_is_judged_by_its_ratio(vllm, cells):
    costs = read_costs(SAMPLE)
    row = dataclasses.replace(costs.host_times[0], vllm=vllm and HostCost(microseconds=vllm, launches=2))
    assert tables.host_times(dataclasses.replace(costs, host_times=(row,)))[1][-2:] == cells


def test_every_figure_is_labelled_and_every_target_judged():
    page = SCRIPT["with_costs"]("before\n<!-- costs -->\nold\n<!-- end -->\nafter\n", read_costs(SAMPLE))
    assert page.startswith("before\n<!-- costs -->\n`cuda`") and page.endswith("\n<!-- end -->\nafter\n")
    for text in (page, tables.render(read_costs(SAMPLE))):
        for wanted in ("No figure is a GPU's time", "Host time", "Instruction counts", "CPU-seconds", "give --vllm"):
            assert wanted in text
        assert "longest path 1,500: MISSED; barriers 23: met" in text and "45: MISSED" in text


def test_the_page_is_up_to_date():
    page, stored = SCRIPT["COSTS_PAGE"].read_text(), SCRIPT["COSTS"]
    if stored.exists():
        assert SCRIPT["with_costs"](page, read_costs(stored)) == page, "run tools/backend_table.py"
    else:
        assert "No result is stored yet" in page


def test_the_dashboard_takes_the_file(tmp_path, capsys):
    for name in ("costs-1.json", "report-1.json"):
        shutil.copy(SAMPLES / name, tmp_path)
    assert main(["dashboard", str(tmp_path), "--out", str(tmp_path / "site")]) == 0
    assert "reports: 1, results: 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--logits", "absent.pt"], "absent.pt: cannot be read"),
        (["--peers", "."], "holds no pack of vLLM's kernels"),
        (["--vllm", "absent-python"], "absent-python is not a program"),
        (["--row", "absent*"], "no row matches 'absent*'"),
        (["--json", "."], "it is a folder"),
    ],
)
def test_bad_options_are_refused_before_anything_is_measured(arguments, cause, capsys):
    pytest.importorskip("triton")
    assert main(["costs", *arguments]) == 2
    said = capsys.readouterr().err
    assert cause in said and "Measuring" not in said
