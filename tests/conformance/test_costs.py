"""`portable-sampling costs`: its file, its verdicts and its refusals. `make check-cuda` runs its measurements."""

import dataclasses
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from portable_sampling.registry.devices import may_be_recorded
from portable_sampling_conformance.cli import main
from portable_sampling_conformance.offline.costs import tables
from portable_sampling_conformance.offline.costs.results import VERSION, HostCost, read_costs, write_costs
from portable_sampling_conformance.offline.costs.torch_calls import TorchCalls
from portable_sampling_conformance.reports.files import FileError

SAMPLES = Path(__file__).with_name("samples")
SAMPLE = SAMPLES / "costs-1.json"
SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "backend_table.py"))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_opens_whole(tmp_path, version):
    sample = SAMPLES / f"costs-{version}.json"
    write_costs(tmp_path / "again.json", read_costs(sample))
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(sample.read_text()) | {"version": VERSION}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 99', "upgrade portable-sampling"),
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


def test_counts_are_judged_against_upper_limits_and_programs_against_a_lower_one():
    text = tables.render(read_costs(SAMPLES / "costs-2.json"))
    assert "chain 200: MISSED; all loads 684: MISSED; traffic 1.7: MISSED; launches 8: met" in text
    assert "programs 2: MISSED" in text and "calls 25: MISSED" in text and "first 10: met" in text


@pytest.mark.parametrize(
    ("registers", "warps", "shared", "programs"),
    [
        (54, 4, 128, 9),
        (87, 4, 128, 5),
        (174, 8, 8192, 1),
        (128, 8, 8192, 2),
        (32, 4, 0, 16),
        (16, 1, 0, 32),
        (32, 4, 2**16, 3),
    ],
)
def test_the_programs_that_fit_a_multiprocessor(registers, warps, shared, programs):
    sass = pytest.importorskip("portable_sampling_conformance.offline.cuda.sass")
    assert sass.resident_programs(registers, warps, shared) == programs


def test_torch_calls_are_counted_without_making_a_step_look_captured():
    values, calls = torch.ones(2, 3), TorchCalls()
    with calls:
        assert not may_be_recorded("cpu")
        torch.empty(100)
        values[0].add_(1).sum()
    assert (calls.count, calls.largest) == (2, 3)


def test_the_page_is_up_to_date():
    page = SCRIPT["COSTS_PAGE"].read_text()
    assert SCRIPT["with_costs"](page, *SCRIPT["stored_costs"]()) == page, "run tools/backend_table.py"


def test_each_backends_page_shows_its_own_counts_and_calls_them_counts(tmp_path):
    assert main(["dashboard", str(SAMPLES / "costs-2.json"), "--out", str(tmp_path)]) == 0
    pages = {name: (tmp_path / f"backend-{name}.html").read_text() for name in ("cuda", "ascend", "xpu")}
    for name, page in pages.items():
        assert [other for other in pages if f"{other}, top-k and top-p" in page] == [name]
        assert "a count, not a time" in page
        assert ("Library calls" in page) == (name == "ascend")
        assert ("SASS" in page) == ("A new batch size" in page) == (name == "cuda")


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
        (["--ascend", "absent-python"], "--ascend: absent-python is not a program"),
        (["--row", "absent*"], "no row matches 'absent*'"),
        (["--json", "."], "it is a folder"),
    ],
)
def test_bad_options_are_refused_before_anything_is_measured(arguments, cause, capsys):
    pytest.importorskip("triton")
    assert main(["costs", *arguments]) == 2
    said = capsys.readouterr().err
    assert cause in said and "Measuring" not in said
