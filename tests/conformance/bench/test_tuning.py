import dataclasses
import json
from pathlib import Path

import pytest
import torch
from bench_helpers import CPU, Altered, case, workload

import portable_sampling as ps
from portable_sampling.registry import discovery
from portable_sampling.registry.tuning import TABLE_VARIABLE, read_table
from portable_sampling_backends.cuda import Cuda, runtime
from portable_sampling_conformance.bench import clocks, tuner
from portable_sampling_conformance.cli import main

SAMPLE = Path(__file__).with_name("samples") / "launch-shapes-v1.json"


class Tunable(Altered):
    """Its time is `block * warps`, but the three smallest blocks each have a fault."""

    def __init__(self, label="device"):
        super().__init__(label)
        self.cost = None

    def tuning(self, device):
        choices = {"block": (8, 4, 3, 2, 1), "warps": (2, 1)}
        known = {"backend": self.name, "architecture": "chip-a", "defaults": {"block": 8, "warps": 2}}
        return ps.Tuning(**known, choices=choices, implementations=self._functions)

    def _functions(self, shape):
        def sample(real, **arguments):
            if shape["block"] == 1:
                raise RuntimeError("out of shared memory")
            result = real(**arguments)
            if shape["block"] == 2 and len(result.tokens) > 5:  # A row that the reference is not asked about.
                result.tokens[4] += 1
            return result

        def entropy(real, **arguments):
            return real(**arguments) + (shape["block"] == 3)

        self.cost = float(shape["block"] * shape["warps"])
        return Altered(sample=sample, entropy=entropy).implementations(CPU)


@pytest.fixture
def backend(monkeypatch):
    backend = Tunable()
    monkeypatch.delenv(TABLE_VARIABLE, raising=False)
    monkeypatch.setattr(clocks, "_wall", lambda call: backend.cost)
    return backend


def test_the_fastest_shape_that_is_right_wins(backend):
    attempts, timed, checked = [], [case()], [case("entropy", "typical")]
    search = tuner.Tuner(backend, backend.tuning(CPU), CPU, workload, clocks.HostClock(), timed, checked)
    best = search.search(attempts.append)
    assert (best.shape, best.microseconds) == ({"block": 4, "warps": 1}, pytest.approx(4))
    problems = {attempt.shape["block"]: attempt.problem for attempt in attempts if attempt.problem}
    assert "out of shared memory" in problems[1] and "other tokens" in problems[2] and "entropy" in problems[3]


def test_a_case_that_is_not_timed_must_keep_its_tokens_too(backend):
    attempts, timed, checked = [], [case(batch=2)], [case(), case("entropy", "typical")]
    tuning = dataclasses.replace(backend.tuning(CPU), choices={"block": (8, 2)})
    best = tuner.Tuner(backend, tuning, CPU, workload, clocks.HostClock(), timed, checked).search(attempts.append)
    assert best.shape["block"] == 8 and "other tokens" in attempts[-1].problem


@pytest.mark.parametrize("label", ["device", "simulated"])
def test_the_command_writes_the_table_that_the_backend_reads(backend, monkeypatch, tmp_path, label):
    backend._label, table = label, tmp_path / "shapes.json"
    table.write_text(SAMPLE.read_text())
    installed = discovery.discover() | {"altered": backend}
    monkeypatch.setattr(discovery, "discover", lambda: dict(installed))
    assert main(["tune", "--backend=altered", "--device=cpu", f"--out={table}", "--vocab=1024", "--batch=8"]) == 0
    monkeypatch.setenv(TABLE_VARIABLE, str(table))
    assert backend.tuning(CPU).shape() == ({"block": 4, "warps": 1} if label == "device" else {"block": 8, "warps": 2})
    assert read_table(table)["cuda"] == read_table(SAMPLE)["cuda"]


def test_a_backend_without_shapes_says_so(tmp_path, capsys):
    assert main(["tune", "--backend=eager", "--device=cpu", f"--out={tmp_path / 'shapes.json'}"]) == 2
    assert "no launch shapes" in capsys.readouterr().err


def test_the_cuda_plan_takes_its_architectures_entry(monkeypatch):
    monkeypatch.setattr(runtime, "interpreting", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("", (), {"major": 9, "minor": 0}))
    monkeypatch.delenv(TABLE_VARIABLE, raising=False)
    shipped = Cuda().tuning(torch.device("cuda:0")).shape()
    monkeypatch.setenv(TABLE_VARIABLE, str(SAMPLE))
    tuned = Cuda().tuning(torch.device("cuda:0")).shape()
    assert (tuned["block_tiles"], tuned["row_warps"]) == (128, shipped["row_warps"]) and shipped["block_tiles"] != 128


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"format": "other"}, "format"),
        ({"backends": {"altered": {"chip-a": 4}}}, 'objects with a "shape"'),
        ({"backends": {"altered": {"chip-a": {"shape": {"blok": 4}}}}}, "has no 'blok'"),
        ({"backends": {"altered": {"chip-a": {"shape": {"block": 5}}}}}, "block must be one of"),
        ({"backends": {"altered": {"chip-a": {"shape": {"block": True}}}}}, "block must be one of"),
    ],
)
def test_a_bad_table_is_reported_and_not_ignored(backend, monkeypatch, tmp_path, change, message):
    (tmp_path / "bad.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    monkeypatch.setenv(TABLE_VARIABLE, str(tmp_path / "bad.json"))
    with pytest.raises(ValueError, match=message):
        backend.tuning(CPU).shape()
