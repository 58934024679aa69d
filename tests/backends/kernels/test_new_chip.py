"""The public interface for a new chip, and its example package used as a vendor would."""

import dataclasses
import json
import os
import re
import shutil
import sys
import types

import pytest
import torch
from triton_interpreter import require_interpreter
from vendor_machines import Device, Machine
from vendor_toolchains import ROOT, command, run

from portable_sampling.registry.tuning import FORMAT, VERSION
from portable_sampling_backends import Chip, TritonBackend
from portable_sampling_backends.kernels.common.launch import Runtime

CPU, NOVA = torch.device("cpu"), Device("nova", 1)


class Nova(TritonBackend):
    name = device_type = triton_compiler = "nova"
    triton_package = "triton-nova"


def nova(**members):
    return type("Nova", (Nova,), members)()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Has one such chip, and its compiler."""
    module = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 1)
    monkeypatch.setattr(torch, "nova", module, raising=False)
    machine = Machine(monkeypatch, tmp_path)
    machine.triton("nova")
    return machine


@pytest.mark.slow
def test_the_example_installs_and_passes_in_the_interpreter(tmp_path):
    require_interpreter()
    source, site = shutil.copytree(ROOT / "docs/examples/new_chip", tmp_path / "source"), tmp_path / "site"
    install = "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, source
    status, output = run(sys.executable, *install)
    assert status == 0, output
    ops = "sample", "apply_forced_tokens", "rejection_sample"
    cases = [f"--case={op}/differential/v1000" for op in ops]
    path = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
    status, output = command(
        sys.executable, "check", "--backend=nova", "--device=cpu", *cases, TRITON_INTERPRET=1, PYTHONPATH=path
    )
    assert status == 0, output
    assert re.search(r"^sample .* passed \(interpreted\)", output, re.MULTILINE), output
    assert re.search(r"^apply_forced_tokens .* passed \(interpreted\)", output, re.MULTILINE), output
    assert re.search(r"^rejection_sample .* fall", output, re.MULTILINE), output


def test_detection_names_what_is_missing(machine, monkeypatch):
    assert (Nova().unavailable(NOVA), Nova().evidence(NOVA)) == (None, "device")
    assert Nova().unavailable(CPU) == "it needs a device of type nova, not cpu"
    machine.triton("nvidia")
    assert Nova().unavailable(NOVA).endswith("not for nova: uninstall it, then pip install 'triton-nova>=3.2'")
    torch.nova.is_available = lambda: False
    assert Nova().unavailable(NOVA) == "torch.nova finds no device"
    torch.nova.is_available = lambda: 1 / 0
    assert "torch.nova is broken (ZeroDivisionError" in Nova().unavailable(NOVA)
    monkeypatch.delattr(torch, "nova")
    assert "there is no torch.nova" in Nova().unavailable(NOVA)
    assert nova(why_no_device=lambda self: "load nova.ko").unavailable(NOVA) == "load nova.ko"


def test_a_simulator_takes_the_cpu_and_needs_the_compiler_but_no_chip(machine, monkeypatch):
    monkeypatch.delattr(torch, "nova")
    simulated = nova(evidence=lambda self, device: "simulated")
    assert simulated.unavailable(CPU) is None
    machine.triton("nvidia")
    assert "not for nova" in simulated.unavailable(CPU)


def test_ops_run_with_their_own_device_current(machine):
    def device(index):
        raise LookupError(f"device {index}")

    torch.nova.device_count, torch.nova.device = lambda: 2, device
    with pytest.raises(LookupError, match="device 1"):
        Nova().implementations(NOVA)["entropy"](logits=torch.zeros(1, 8))


def test_overrides_replace_add_and_drop_ops_in_every_shape(machine):
    backend = nova(overrides=lambda self, device, shared: {"entropy": len, "an_op_of_its_own": abs, "sample": None})
    shared = Nova().implementations(NOVA)
    for functions in (backend.implementations(NOVA), backend.tuning(NOVA).implementations({"block_tiles": 8})):
        assert functions.keys() == shared.keys() - {"sample", "sample_and_score"} | {"an_op_of_its_own"}
        assert (functions["entropy"], functions["an_op_of_its_own"]) == (len, abs)
    with pytest.raises(ValueError, match="drops 'sampel', which is not a shared op"):
        nova(overrides=lambda self, device, shared: {"sampel": None}).implementations(NOVA)


def test_a_shipped_table_sets_the_launch_shape(machine, monkeypatch, tmp_path):
    entries = {"nova": {"nova-2": {"shape": {"row_tiles": 8}}}}
    (table := tmp_path / "shapes.json").write_text(
        json.dumps({"format": FORMAT, "version": VERSION, "backends": entries})
    )
    monkeypatch.setattr(Runtime, "implementations", lambda runtime: {"row_tiles": runtime.row_tiles})
    for architecture, row_tiles in (("nova-1", 16), ("nova-2", 8)):
        chip = Chip(architecture=architecture, row_tiles=16, choices={"row_tiles": (8, 16)})
        backend = nova(launch_shapes=str(table), chip=lambda self, device, chip=chip: chip)
        assert backend.implementations(NOVA) == {"row_tiles": row_tiles}


def test_an_incomplete_backend_is_refused(machine):
    with pytest.raises(TypeError, match="Half must set triton_compiler"):
        type("Half", (TritonBackend,), {"device_type": "nova"})()
    with pytest.raises(TypeError, match=r"chip\(\) must return a Chip, not \{\}"):
        nova(chip=lambda self, device: {}).implementations(NOVA)


@pytest.mark.parametrize(
    ("traits", "message"),
    [
        ({"architecture": ""}, "architecture must be"),
        ({"block_tiles": 24}, "block_tiles must be .* power of two, at least 4, not 24"),
        ({"block_tiles": 2}, "at least 4, not 2"),
        ({"row_warps": -4}, "row_warps must be"),
        ({"summary_chunk": 1024.0}, "summary_chunk must be an int"),
        ({"max_programs": 0}, "max_programs must be"),
        ({"choices": {"row_tiles": (8, 12)}}, "row_tiles must be .* not 12"),
        ({"choices": {"simt": (0, 1)}}, "'simt' cannot be tuned"),
        ({"simt": "no"}, "simt must be True or False"),
    ],
)
def test_impossible_traits_are_refused(traits, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Chip(**{"architecture": "nova-1"} | traits)


def test_the_guide_describes_every_field():
    cells = [
        line.split("|")[1] for line in (ROOT / "docs/writing-a-backend.md").read_text().splitlines() if line[:1] == "|"
    ]
    assert {field.name for field in dataclasses.fields(Chip)} <= set(re.findall(r"`(\w+)`", " ".join(cells)))
