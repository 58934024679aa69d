"""The example in C, built and run both ways as its page says, with and without a planted fault."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from portable_sampling_conformance.cli import main
from portable_sampling_conformance.reports.report import read_report

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "docs/examples/c_backend"
KEEPS_TOKENS_BEYOND_THE_MASK = ("token / 32] : 0;", "token / 32] : ~0u;")
NINE_ROUNDS = ("round < 10", "round < 9")
WITHOUT_THE_CUSTOM_OP = ("@torch.library.custom_op", "# ")


def copy_with(folder, *changes):
    source = Path(shutil.copytree(EXAMPLE, folder / "source", ignore=shutil.ignore_patterns("build", "*.egg-info")))
    for old, new in changes:
        (path,) = (path for path in source.glob("*.*") if old in path.read_text())
        path.write_text(path.read_text().replace(old, new))
    return source


def check(folder, *options):
    status = main(["check", *options, "--json", str(folder / "report.json")])
    report = read_report(folder / "report.json")
    assert status == (0 if report.ok else 1)
    return report


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    assert main(["vectors", str(folder), "--op", "bitmask", "--megabytes", "30"]) == 0
    return folder


def from_the_vectors(vectors, folder, *changes):
    source, flags = copy_with(folder, *changes), ["-std=c99", "-O2", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, "-o", "run_vectors", "run_vectors.c", "kernels.c"], cwd=source, check=True)
    subprocess.run([source / "run_vectors", vectors], check=True)
    return check(folder, "--results", str(vectors))


def as_a_backend(monkeypatch, folder, changes, *options):
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, copy_with(folder, *changes)], check=True)
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
    return check(folder, "--backend", "acme-c", "--device", "cpu", "--op", "bitmask", *options)


def test_it_passes_from_the_vectors(vectors, tmp_path):
    report = from_the_vectors(vectors, tmp_path)
    assert report.ok and report.counts("philox") == {"passed": 1} and report.counts("bitmask")["passed"] > 30


def test_planted_faults_fail_from_the_vectors(vectors, tmp_path):
    report = from_the_vectors(vectors, tmp_path, KEEPS_TOKENS_BEYOND_THE_MASK, NINE_ROUNDS)
    failures = {case.op: case.message for case in report.cases if case.outcome == "failed"}
    assert "but the reference has -inf" in failures["bitmask"] and "result[0, 0] is" in failures["philox"]


@pytest.mark.parametrize("level", [["--quick"], pytest.param([], marks=pytest.mark.long)], ids=["quick", "full"])
def test_it_passes_as_a_backend(monkeypatch, tmp_path, level):
    report = as_a_backend(monkeypatch, tmp_path, [], *level, "--case=*", "--case=bitmask/serving/graph-replay")
    assert report.ok and report.counts()["passed"] > 10
    assert {case.id for case in report.cases if case.outcome != "passed"} <= {"bitmask/serving/no-late-compile"}


def test_bare_ctypes_passes_and_is_told_what_to_add(monkeypatch, tmp_path):
    report = as_a_backend(monkeypatch, tmp_path, [WITHOUT_THE_CUSTOM_OP], "--case", "*/serving/*")
    (replay,) = (case for case in report.cases if case.id == "bitmask/serving/graph-replay")
    assert report.ok and replay.outcome == "skipped" and "torch.library.custom_op" in replay.message


def test_a_planted_fault_fails_as_a_backend(monkeypatch, tmp_path):
    report = as_a_backend(monkeypatch, tmp_path, [KEEPS_TOKENS_BEYOND_THE_MASK], "--case", "*/hard/narrow-*")
    assert any("but the reference has -inf" in case.message for case in report.cases if case.unexpected)
