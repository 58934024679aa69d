"""The ways to install the project. Each borrows this environment's torch."""

import importlib.util
import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PACKAGES = ("portable_sampling", "backends", "conformance")

PROBE = """
import importlib.util, json, torch, portable_sampling as ps, portable_sampling_backends, portable_sampling_conformance
ops, one = ps.select("cpu"), torch.arange(1)
state = ps.SlotState(temperature=torch.zeros(1), seeds=one)
print(json.dumps({
    "token": ops.sample(torch.tensor([[0.0, 3.0, 1.0]]), one, one, state).tokens.item(),
    "explained": ops.explain(),
    "files": [module.__file__ for module in (ps, portable_sampling_backends, portable_sampling_conformance)],
    "torch": torch.__file__,
    "triton": getattr(importlib.util.find_spec("triton"), "origin", None),
}))
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A copy, so that building leaves nothing in the real one."""
    copy = tmp_path / "checkout"
    for folder in (*PACKAGES, "tools"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    return copy


def assert_works(environment, home):
    facts = json.loads(run(environment / "bin/python", "-c", PROBE, cwd=environment).splitlines()[-1])
    assert facts["token"] == 1
    assert "failed to import" not in facts["explained"]
    assert all(home in Path(file).parents for file in facts["files"])
    assert Path(facts["torch"]).samefile(torch.__file__)
    assert "eager" in run(environment / "bin/portable-sampling", "info", cwd=environment)
    return facts


def install_and_use(requirement, checkout):
    environment = checkout.with_name("environment")
    venv.create(environment, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", environment / "bin/python"
    run(*pip, "install", "--no-deps", "--no-compile", requirement, cwd=environment)
    shutil.rmtree(checkout)
    # A plain path runs none of that folder's own .pth files, so the editable install stays out of sight.
    borrowed = dict.fromkeys((sysconfig.get_path("purelib"), str(Path(torch.__file__).parents[1])))
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(borrowed))
    assert_works(environment, environment)


@pytest.mark.slow
def test_a_wheel_built_from_the_source_archive(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout, cwd=tmp_path)
    install_and_use(next((tmp_path / "dist").glob("*.whl")), checkout)


@pytest.mark.slow
def test_a_git_url(checkout):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Everything")):
        run("git", *command, cwd=checkout)
    install_and_use(f"git+{checkout.as_uri()}", checkout)


@pytest.mark.long
def test_make_env_keeps_the_torch_and_triton_of_the_python_that_runs_it(checkout):
    printed = run(sys.executable, "tools/make_env.py", ".venv", "", cwd=checkout)
    assert "Keeping torch" in printed
    facts = assert_works(checkout / ".venv", checkout)
    if triton := importlib.util.find_spec("triton"):
        assert Path(facts["triton"]).samefile(triton.origin)


@pytest.fixture
def make_env():
    spec = importlib.util.spec_from_file_location("make_env", ROOT / "tools/make_env.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("torch_version", "triton", "wheels", "extras", "wanted"),
    [
        (None, False, True, "dev", ["torch==2.13.0", "triton>=3.6", "[dev]"]),
        (None, False, False, "dev", ["torch==2.13.0", "[dev]"]),
        ("2.7.1+vendor", True, True, "dev", ["[dev]"]),
        ("2.7.1+vendor", True, True, "cuda,dev", ["[cuda,dev]"]),
        ("2.7.1+vendor", False, True, "dev", ["triton>=3.6", "[dev]"]),
    ],
)
def test_what_make_env_asks_pip_for(make_env, torch_version, triton, wheels, extras, wanted):
    facts = {"torch": torch_version, "torch_version": torch_version, "triton": triton}
    asked, constraints = [], []

    def pip_install(_, *arguments):
        if arguments[0] == "--constraint":
            constraints.append(Path(arguments[1]).read_text().strip())
            arguments = arguments[2:]
        else:
            facts.update(torch="somewhere", torch_version="2.13.0")
        asked.extend(argument.removeprefix(str(make_env.ROOT)) for argument in arguments if argument != "--editable")

    make_env.pip_install, make_env.has_triton_wheels = pip_install, lambda: wheels
    make_env.survey = lambda _: facts | {"portable_sampling": ROOT / "portable_sampling/__init__.py"}
    make_env.install(Path("python"), extras.split(","))
    assert asked == wanted
    assert constraints == [f"torch==={torch_version or '2.13.0'}"]
