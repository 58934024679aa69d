import dataclasses
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from bench_helpers import spread

from portable_sampling_conformance.bench import measuring, runner, targets
from portable_sampling_conformance.bench.results import read_benchmark, write_benchmark
from portable_sampling_conformance.cli import main
from portable_sampling_conformance.reports.files import FileError

SAMPLE = Path(__file__).with_name("samples") / "result-v1.json"
SMALL = [
    "bench",
    "--quick",
    "--backend=eager",
    "--device=cpu",
    "--op=entropy",
    "--vocab=1024",
    "--batch=2",
    "--no-peers",
]


def test_a_result_is_written_and_serves_as_a_baseline(tmp_path, capsys):
    path, logits = tmp_path / "result.json", tmp_path / "logits.pt"
    torch.save(torch.randn(3, 700).bfloat16(), logits)
    command = [*SMALL, f"--logits={logits}"]
    assert main([*command, f"--json={path}", "--commit=abc"]) == 0
    result = read_benchmark(path)
    (m,) = result.measurements
    assert (result.commit, result.environment.libraries["torch"], m.case.source) == ("abc", torch.__version__, "model")

    for mean, status in ((1e9, 0), (1e-3, 1)):
        old = dataclasses.replace(m, ours=dataclasses.replace(m.ours, time=spread(mean)), floor=None)
        write_benchmark(path, dataclasses.replace(result, measurements=(old,)))
        capsys.readouterr()
        if status == 0:
            assert main([*command, f"--baseline={path}"]) == 0
            continue
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("portable_sampling_conformance.bench.clocks._wall", lambda call: 50.0)
            assert main([*command, f"--baseline={path}"]) == 1
        assert (
            "entropy: typical (model logits, V = 1,024, float32, batch 2) is 50000.00 times" in capsys.readouterr().out
        )

    assert main([*SMALL, f"--baseline={path}"]) == 2
    assert "has none of this run's cases" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--op=nothing"], "there is no op 'nothing'"),
        (["--setting=top-p"], "no case has one of the given ops with one of the given settings"),
        (["--backend=eagre"], "Did you mean 'eager'"),
        ([f"--baseline={SAMPLE}"], "it was measured on Chip A"),
        ([f"--logits={SAMPLE}"], "is not a tensor written by torch.save"),
        (["--logits=absent.pt"], "cannot be read"),
        (["--json=."], "it is a folder"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(capsys, extra, message):
    assert main([*SMALL, *extra]) == 2
    out, err = capsys.readouterr()
    assert message in err and not out


@pytest.mark.parametrize("saved", [torch.zeros(5), torch.zeros(2, 5).long(), {"a": 1}, torch.full((2, 5), torch.nan)])
def test_unusable_logits_are_refused(tmp_path, saved):
    torch.save(saved, tmp_path / "logits.pt")
    assert main([*SMALL, f"--logits={tmp_path / 'logits.pt'}"]) == 2


def test_version_1_opens():
    result = read_benchmark(SAMPLE)
    assert (result.hardware, result.commit, result.measurements[0].speedup()) == ("Chip A", "0123456789", 4)


def test_version_1_names_numpy_truly_and_keeps_its_warm_up():
    greedy = read_benchmark(SAMPLE.with_name("result-v1-cpu.json")).measurements[0]
    assert [(peer.who, peer.route) for peer in greedy.peers][:2] == [("torch", "no sort"), ("numpy", "NumPy's argmax")]
    old = dataclasses.replace(read_benchmark(SAMPLE), warm_up_cold=61.0, warm_up_cached=4.0)
    assert [(v.group, v.status) for v in targets.verdicts(old)[-2:]] == [
        ("warm_up, seconds", "missed"),
        ("warm_up, seconds", "met"),
    ]


def test_version_2_opens():
    result = read_benchmark(SAMPLE.with_name("result-v2.json"))
    assert (result.start_up_cold.cpu_seconds, result.measurements[0].case.threads) == (21.5, 2)


def test_a_run_that_is_stopped_leaves_what_it_measured(tmp_path, monkeypatch):
    def measure(ops, workload, *rest):
        if workload.batch == 3:
            raise KeyboardInterrupt
        return measuring.measure(ops, workload, *rest)

    monkeypatch.setattr(runner, "measure", measure)
    assert main([*SMALL, "--batch=3", "--seconds=600", f"--json={tmp_path / 'part.json'}"]) == 130
    result = read_benchmark(tmp_path / "part.json")
    assert [m.case.batch for m in result.measurements if m.ours.time] == [2]
    assert result.missing == {str(result.measurements[0].case.resized(3)): "the run was stopped first"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=3), "upgrade"),
        (lambda d: d.update(evidence="interpreted"), "only device evidence has timings"),
        (lambda d: d["measurements"][0]["ours"].update(outcome="failed"), "cannot have a timing"),
        (lambda d: d["measurements"][0]["ours"]["time"].update(mean=0), "time.mean must be from"),
        (lambda d: d["measurements"][0]["floor"].update(p99="nan"), "p99 must be from"),
        (lambda d: d["measurements"].append(d["measurements"][0]), "appears twice"),
    ],
)
def test_an_impossible_result_is_refused(tmp_path, change, message):
    document = json.loads(SAMPLE.read_text())
    change(document)
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(FileError, match=message):
        read_benchmark(tmp_path / "bad.json")


@pytest.mark.slow
def test_the_gpu_script_runs_the_project_without_an_installation(tmp_path):
    pytest.importorskip("tomllib")
    runpy.run_path(str(Path(__file__).parents[3] / "tools/bench_gpu.py"))["link_project"](tmp_path)
    module = "portable_sampling_conformance.bench.start_up"
    code = f"import {module} as s; print(s.__file__, s.cold_and_cached('eager', 'cpu', 64, 300)[1].cpu_seconds)"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    file, seconds = subprocess.check_output(
        [sys.executable, "-c", code], env=environment, cwd=tmp_path, text=True
    ).split()
    assert Path(file).is_relative_to(tmp_path) and float(seconds) > 0
