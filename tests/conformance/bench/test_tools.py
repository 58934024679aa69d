"""The scripts in tools/ that measure and publish."""

import os
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from bench_helpers import Altered, measurement, result

import portable_sampling as ps
from portable_sampling_conformance.bench import suites
from portable_sampling_conformance.bench.results import write_benchmark
from portable_sampling_conformance.bench.verdict import Verdict
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.harness.settings import Listed, Settings
from portable_sampling_conformance.reports.report import read_report

ROOT = Path(__file__).parents[3]


def tool(name, root=ROOT):
    return runpy.run_path(str(root / f"tools/{name}.py"))


def test_generation_is_timed_on_each_route_and_ours_agree():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, initializer_range=1.0, **sizes))
    ids = torch.tensor([[0, 0, 5], [3, 4, 5]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    speeds = tool("bench_generate")["measure"](model.eval(), inputs, 4, 2, ps.select("cpu", backend="eager"))
    assert [(speed.batch, len(speed.rounds)) for speed in speeds] == [(2, 2)] * 3


def test_the_page_and_the_chart_show_cpu_before_eager_and_name_its_peers(tmp_path):
    for name in ("tools/bench_figures.py", "docs/benchmarks.md", "results/benchmarks/eager-cpu.json"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, tmp_path / name)
    shutil.copy(Path(__file__).with_name("samples") / "generation-v1.json", tmp_path / "results/benchmarks")
    cases = suites.build("targets", on_cpu=True, has_model=True, backend="cpu").cases
    timed = (measurement(case, 1000, {"torch": 9000, "numpy": 5000}, who="cpu") for case in cases)
    made = result(*timed, backend="cpu", threads=1, suite="targets", missing={"llama.cpp": "absent"})
    write_benchmark(tmp_path / "results/benchmarks/cpu.json", made)
    assert tool("bench_figures", tmp_path)["main"]() == 0

    page = (tmp_path / "docs/benchmarks.md").read_text()
    assert page.index("| 30.0 (1.50\u00d7) |") < page.index("### `cpu` on Chip A") < page.index("### `eager` on")
    assert "llama.cpp did not run" in page
    assert page.count("| `sample`: greedy | **1,000 \u00b5s**, 5.00\u00d7 faster than NumPy |") == 1
    labels = [element.text for element in ElementTree.parse(tmp_path / "docs/headline.svg").iter()]
    assert "portable-sampling (cpu)" in labels and labels.count("5.00 ms, NumPy") == 7


def test_a_loss_is_called_slower_and_a_narrow_miss_differs_from_its_goal():
    script = tool("bench_figures")
    assert script["comparison"](0.5, "NumPy") == "2.00\u00d7 slower than NumPy"
    assert script["shortfall"](Verdict("speed-up", "sample", 4, True, 3.9971)) == "sample (3.997, goal 4)"


def test_the_gpu_command_begins_with_cases_that_exist():
    script = tool("bench_gpu_cases")
    ranks = {script["urgency"](Listed(case.id, case.quick))[0] for case in all_cases().values()}
    assert ranks == set(range(len(script["ESSENTIAL"]) + 2))


@pytest.mark.slow
def test_workers_share_the_cases_and_one_report(tmp_path):
    settings = Settings(backend="eager", device="cpu", patterns=("sample/seeded/v2053", "entropy/hard/*"))
    _, unchecked = tool("bench_gpu_cases")["check"](settings, tmp_path / "report.json", 300, 2)
    report = read_report(tmp_path / "report.json")
    assert report.ok and not unchecked and {case.op for case in report.cases} == {"sample", "entropy"}


@pytest.mark.slow
def test_essential_cases_that_had_no_time_are_named(tmp_path):
    settings = Settings(backend="eager", device="cpu", patterns=("sample/seeded/*", "entropy/hard/*"))
    report, unchecked = tool("bench_gpu_cases")["check"](settings, tmp_path / "report.json", 0, 1)
    assert not report.ok and unchecked == [f"sample/seeded/v{vocab}" for vocab in (151936, 2053, 32000, "32000-flat")]


def test_a_stopped_runs_result_is_printed_with_its_verdicts(monkeypatch, capsys):
    pytest.importorskip("tomllib")
    monkeypatch.setattr(sys, "argv", ["-c", str(Path(__file__).with_name("samples") / "result-v1.json")])
    exec(tool("bench_gpu")["SHOW"], {})
    assert capsys.readouterr().out.rstrip().endswith("not measured.")


def test_the_time_limit_ends_a_phase_and_all_that_it_started(tmp_path):
    pytest.importorskip("tomllib")
    os.mkfifo(pipe := tmp_path / "pipe")
    sleeper = f"import os, time; held = open({str(pipe)!r}, 'w'); os.fork(); time.sleep(600)"
    reader = subprocess.Popen([sys.executable, "-c", f"open({str(pipe)!r}).read()"])  # Ends once both have gone.
    assert tool("bench_gpu")["run_until"](time.monotonic() + 2, ["-c", sleeper], dict(os.environ)) is None
    assert reader.wait(60) == 0


def test_the_token_check_tells_a_wrong_backend_from_a_right_one(capsys):
    script, rows = tool("model_tokens"), 3 * torch.randn(96, 500, generator=torch.Generator().manual_seed(0))
    wanted = script["decode"](ps.select("cpu", backend="reference"), rows)
    assert script["agrees"](wanted, script["decode"](ps.select("cpu", backend="eager"), rows))
    assert "eager (device): the same 84 tokens" in capsys.readouterr().out

    hotter = Altered(sample=lambda real, logits, *rest, **more: real(logits / 2, *rest, **more)).ops()
    assert not script["agrees"](wanted, script["decode"](hotter, rows))
    assert "DIFFERENT" in (shown := capsys.readouterr().out) and "temperature:" in shown and "greedy:" not in shown
