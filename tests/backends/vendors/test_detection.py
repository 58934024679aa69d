"""What each vendor backend says on machines that lack something, and what it leaves unimported."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import triton  # Before any test sets TRITON_INTERPRET, which would change it for the whole process.
import vendor_npu_ops
from vendor_machines import Device, Machine

import portable_sampling as ps
from portable_sampling.ops import OPS
from portable_sampling.registry import api
from portable_sampling_backends.ascend import Ascend
from portable_sampling_backends.cuda import Cuda
from portable_sampling_backends.xpu import Xpu

CPU, NPU, XPU = torch.device("cpu"), Device("npu"), torch.device("xpu", 0)
EXTENSION = "intel_extension_for_pytorch"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


def broken():
    raise RuntimeError("driver version mismatch")


def line_about(name):
    return next(line for line in ps.select("cpu").explain().splitlines() if line.strip().startswith(f"{name}:"))


def test_no_package(machine):
    assert "torch_npu is not installed: install CANN, then the torch_npu of" in line_about("ascend")
    assert "has no XPU support: install torch's xpu build" in line_about("xpu")
    with pytest.raises(ps.BackendError, match="torch_npu is not installed"):
        ps.select("cpu", backend="ascend")


def test_package_without_a_device(machine):
    machine.npu(is_available=lambda: False)
    machine.xpu(is_available=lambda: False)
    assert "torch_npu finds no device" in line_about("ascend")
    assert "torch.xpu finds no device" in line_about("xpu")


def test_broken_package(machine):
    machine.npu(is_available=broken)
    machine.xpu(is_available=broken)
    assert "torch_npu is broken (RuntimeError: driver version mismatch)" in line_about("ascend")
    assert "torch.xpu is broken (RuntimeError: driver version mismatch)" in line_about("xpu")
    assert ps.select("cpu").backend == "cpu"


@pytest.mark.parametrize(
    ("version", "cann", "reason"),
    [
        ("2.8.0.post2", False, "CANN is not set up"),
        ("2.8.0.post2", True, "is not loaded: import it first"),
        ("2.7.1", True, "torch_npu 2.7.1 is built for another torch than 2.8.0"),
    ],
)
def test_torch_npu_that_did_not_load_is_explained_without_importing_it(machine, monkeypatch, version, cann, reason):
    machine.torch_version("2.8.0+cpu")
    imported = machine.package("torch_npu", version)
    if cann:
        monkeypatch.setenv("ASCEND_HOME_PATH", "/opt/cann")
    assert reason in Ascend().unavailable(CPU)
    assert not imported.exists()


@pytest.mark.parametrize(
    ("install", "reason"),
    [
        (lambda machine: machine.triton("nvidia", "amd"), "this Triton compiles for amd, nvidia, not for"),
        (lambda machine: machine.triton("ascend", "intel", version="3.1.0"), "Triton 3.1.0 is too old"),
        (Machine.no_triton, "Triton is not installed: "),
        (Machine.broken_triton, "Triton fails to import (OSError: libtriton.so: undefined symbol)"),
    ],
)
def test_wrong_triton(machine, install, reason):
    machine.npu()
    machine.xpu()
    install(machine)
    assert reason in Xpu().unavailable(XPU)
    assert Ascend().unavailable(NPU) is None
    assert Ascend().implementations(NPU).keys() == OPS.keys()
    assert reason in Ascend().notes(NPU)["sample"]


@pytest.mark.parametrize("install", [Machine.no_triton, lambda machine: machine.triton("intel", version="3.1.0")])
def test_an_accelerator_that_falls_to_plain_torch_warns_once_with_the_cure(machine, monkeypatch, install):
    machine.xpu()
    install(machine)
    monkeypatch.setattr(api, "resolve_device", lambda device: XPU if device == "xpu" else CPU)
    api._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ps.select("cpu"), ps.select("xpu", backend="eager", verify=False)
        assert not caught
        assert ps.select("xpu", verify=False).backend == ps.select("xpu", verify=False).backend == "eager"
    (warning,) = caught
    assert warning.category is ps.FallbackWarning and warning.filename == __file__
    assert "install torch 2.7 or newer for this device" in str(warning.message)


@pytest.mark.parametrize("backend", [Ascend(), Xpu(), Cuda()], ids=lambda backend: backend.name)
def test_any_build_can_interpret_unless_numpy_is_too_new_for_it(machine, monkeypatch, backend):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    machine.versions["numpy"] = "2.4.0"
    machine.triton("nvidia", version="3.7.0")
    assert (backend.unavailable(CPU), backend.evidence(CPU)) == (None, "interpreted")
    machine.triton("nvidia", version="3.6.0")
    assert "pip install 'numpy<2.4'" in backend.unavailable(CPU)


def test_310p_gets_torch_ops_even_with_triton_ascend(machine):
    machine.npu("Ascend310P3")
    machine.triton("ascend")
    notes = Ascend().notes(NPU)
    assert notes["sample"] == "torch ops, because there is no Triton for Ascend310P3"
    assert notes["apply_bad_words"] == "torch ops, with npu_scatter_nd_update_"
    assert notes["apply_top_k_top_p"] == "torch ops"


@pytest.mark.parametrize(
    ("chip", "is_offered"), [("Ascend910B4", True), ("Ascend910_9391", True), ("Ascend999", False)]
)
def test_tune_may_try_the_native_cutoff_only_where_it_exists(machine, chip, is_offered):
    machine.npu(chip)
    assert not Ascend()._has_native_cutoff(NPU)
    with vendor_npu_ops.registered():
        assert Ascend()._has_native_cutoff(NPU) == is_offered
        assert not Ascend()._has_native_cutoff(CPU)


def test_two_vendors_in_one_process(machine):
    """One Triton is installed. Its vendor gets kernels, and nobody takes another's device."""
    machine.npu()
    machine.xpu()
    machine.triton("intel")
    assert Xpu().unavailable(XPU) is None
    assert "not for ascend" in Ascend().notes(NPU)["sample"]
    assert Xpu().unavailable(NPU) == "it needs a device of type xpu, not npu:0"
    assert Ascend().unavailable(XPU) == "it needs a device of type npu, not xpu:0"
    assert "not for nvidia" in Cuda().unavailable(torch.device("cuda", 0))
    assert ps.select("cpu").backend == "cpu"

    machine.triton("ascend")
    assert Ascend().notes(NPU) == {}
    assert "not for intel" in Xpu().unavailable(XPU)


@pytest.mark.parametrize(
    ("torch_version", "version", "note"),
    [
        ("2.13.0+xpu", "2.8.10+xpu", "built for another torch than 2.13.0+xpu: uninstall it"),
        ("2.7.1+xpu", "2.8.10+xpu", "built for another torch than 2.7.1+xpu: install the matching one"),
        ("2.8.0+xpu", "2.8.0", "is the build for CPUs"),
    ],
)
def test_an_extension_that_does_not_fit_is_reported_and_never_imported(machine, torch_version, version, note):
    machine.torch_version(torch_version)
    imported = machine.package(EXTENSION, version)
    assert note in Xpu().unavailable(CPU)
    machine.xpu()
    assert Xpu().notes(XPU)["sample"].startswith("native torch.xpu; ")
    assert note in Xpu().notes(XPU)["sample"]
    assert not imported.exists()


@pytest.mark.parametrize(
    ("source", "note"), [("", f"torch.xpu with {EXTENSION} 2.8.10+xpu"), ("raise SystemExit(127)", "fails to import")]
)
def test_a_matching_extension_is_imported_only_for_its_device(machine, source, note):
    machine.torch_version("2.8.0+xpu")
    imported = machine.package(EXTENSION, "2.8.10+xpu", source)
    machine.xpu()
    ps.select("cpu")
    assert not imported.exists()
    assert note in Xpu().notes(XPU)["sample"]
    assert imported.exists()


@pytest.mark.parametrize(("version", "card", "serves"), [("3.3.0b1", 0, True), ("3.3.1", 1, False), ("3.4.0", 1, True)])
def test_intels_triton_serves_a_second_card_only_if_it_builds_for_it(machine, version, card, serves):
    machine.xpu()
    machine.triton("intel", version=version)
    reason = Xpu().unavailable(torch.device("xpu", card))
    assert reason is None if serves else "builds kernels only for xpu:0: install torch 2.8" in reason


def test_intels_fast_math_is_refused(machine, monkeypatch):
    machine.xpu()
    machine.triton("intel", version="3.8.0")
    monkeypatch.setenv("TRITON_INTEL_FAST_MATH", "1")
    assert "set TRITON_INTEL_FAST_MATH=0" in Xpu().unavailable(XPU)
    monkeypatch.setenv("TRITON_INTEL_FAST_MATH", "0")
    assert Xpu().unavailable(XPU) is None
    monkeypatch.setattr(triton.knobs, "intel", SimpleNamespace(fast_math=True), raising=False)
    assert "fast math is on" in Xpu().unavailable(XPU)


def test_selecting_on_a_cpu_imports_no_triton():
    code = "import sys, portable_sampling as ps; ps.select('cpu'); assert 'triton' not in sys.modules"
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", code], check=True, env=env)
