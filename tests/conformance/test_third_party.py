"""A vendor's view: the example backend in an environment of its own, and the pytest plugin in its repository."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from portable_sampling_conformance.reports.report import read_report

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs/examples/backend"
ROUNDED_TO_16_BITS = """
exact = apply_temperature

def apply_temperature(logits, slots, temperature):
    exact(logits, slots, temperature)
    logits.copy_(logits.bfloat16())
"""


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_example_is_short():
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLE.glob("*.*") if path.is_file()) < 60


@pytest.mark.slow
def test_the_example_installs_is_selected_and_passes(tmp_path):
    """The new environment borrows torch and the like, and has its own copy of this project, not the checkout."""
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    (packages,) = (tmp_path / "env/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    for name in ("portable_sampling", "backends", "conformance", "docs/examples/backend"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    install = ["-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, *install, "./source", "./source/docs/examples/backend", cwd=tmp_path)
    shutil.rmtree(tmp_path / "source")

    command = tmp_path / "env/bin/portable-sampling"
    assert "Backend: acme (the best available)" in run(command, "info", "--device", "cpu", cwd=tmp_path)
    run(command, "check", "--device", "cpu", "--op", "apply_temperature", "--json", "full.json", cwd=tmp_path)
    assert read_report(tmp_path / "full.json").counts()["passed"] > 30
    run(command, "check", "--device", "cpu", "--quick", "--json", "quick.json", cwd=tmp_path)
    report = read_report(tmp_path / "quick.json")
    assert report.environment.libraries["acme-sampling"] == "1.0"
    assert [op for op in report.providers if report.standing(op).verdict != "fallback"] == ["apply_temperature"]


@pytest.fixture
def repository(tmp_path):
    """A vendor's checkout, whose backend is the example with its results cut to 16 bits."""
    source = (EXAMPLE / "acme_sampling.py").read_text()
    (tmp_path / "acme_sampling.py").write_text(source + ROUNDED_TO_16_BITS)
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[portable_sampling.backends]\nacme=acme_sampling:Acme")
    (tmp_path / "conftest.py").write_text("import os\nos.environ['PYTHONPATH'] = os.path.dirname(__file__)")
    (tmp_path / "test_own.py").write_text("import sys\ndef test_own():\n    assert 'torch' not in sys.modules")
    return tmp_path


def test_the_plugin_is_inert_until_asked(repository):
    assert "1 passed" in run(sys.executable, "-m", "pytest", "-q", cwd=repository)


@pytest.mark.slow
def test_the_plugin_runs_the_same_cases(repository):
    cases = "apply_temperature/differential and (v1000 or v129 or empty-batch) or entropy/differential/v1000"
    command = [sys.executable, "-m", "pytest", "-k", f"test_own or {cases}"]
    command += [f"--portable-sampling{option}" for option in ("", "-quick", "-device=cpu", "-json=r.json")]
    output = run(*command, cwd=repository, status=1)
    assert "1 failed, 3 passed, 1 skipped" in output
    assert "Repeat: portable-sampling check --backend acme --device cpu --case apply_temperature/" in output
    assert read_report(repository / "r.json").counts() == {"passed": 2, "failed": 1, "fallback": 1}
    assert read_report(repository / "r.json").extent == "quick, in part"

    command.append("--portable-sampling-known-failures=known.txt")
    (repository / "known.txt").write_text("apply_temperature/*/v1000: 16 bits inside")
    assert "1 xfailed" in run(*command, cwd=repository)
    (repository / "known.txt").write_text("apply_temperature/*: 16 bits inside")
    assert "now passes" in run(*command, cwd=repository, status=1)
