"""What pip's resolver makes of each extra, beside a vendor's torch. Every package here is only its metadata."""

import json
import subprocess
import sys
import venv
import zipfile
from importlib import metadata

import pytest

pytestmark = pytest.mark.slow

#: What is installed: each package's version, and the requirements that it pins.
MACHINES = {
    "torch 2.6": {"torch": ("2.6.0", "triton==3.2.0"), "triton": ("3.2.0",)},
    "torch 2.9": {"torch": ("2.9.1", "triton==3.5.1"), "triton": ("3.5.1",)},
    "ROCm": {"torch": ("2.9.1+rocm6.4", "pytorch-triton-rocm==3.5.1"), "pytorch-triton-rocm": ("3.5.1",)},
    "XPU": {"torch": ("2.9.1+xpu", "pytorch-triton-xpu==3.5.0"), "pytorch-triton-xpu": ("3.5.0",)},
    "Ascend, before torch_npu": {"torch": ("2.7.1+cpu",)},
    "Ascend": {"torch": ("2.7.1+cpu",), "torch_npu": ("2.7.1", "torch==2.7.1"), "triton-ascend": ("3.2.0",)},
}
INDEX = {
    "torch": ("2.13.0", "triton==3.7.1"),
    "triton": ("3.7.1",),
    "torch_npu": ("2.13.0", "torch==2.13.0"),
    "intel_extension_for_pytorch": ("2.8.0",),
    "numpy": ("2.3.0",),
    "numba": ("0.65.0", "numpy"),
}


def files_of(name, version, *requirements, extras=()):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [*(f"Provides-Extra: {extra}" for extra in extras), *(f"Requires-Dist: {each}" for each in requirements)]
    stem = f"{name.replace('-', '_')}-{version}"
    texts = {"METADATA": "\n".join(lines), "WHEEL": "Wheel-Version: 1.0\nTag: py3-none-any", "RECORD": ""}
    return stem, {f"{stem}.dist-info/{file}": f"{text}\n" for file, text in texts.items()}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder, ours = tmp_path_factory.mktemp("index"), metadata.metadata("portable-sampling")
    project = files_of("portable-sampling", "1", *ours.get_all("Requires-Dist"), extras=ours.get_all("Provides-Extra"))
    for stem, files in (project, *(files_of(name, *facts) for name, facts in INDEX.items())):
        with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)
    return folder


def would_install(machine, index, folder, *requirements):
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for name, facts in MACHINES[machine].items():
        for path, text in files_of(name, *facts)[1].items():
            (packages / path).parent.mkdir(exist_ok=True)
            (packages / path).write_text(text)
    pip = (
        sys.executable,
        "-m",
        "pip",
        "--isolated",
        "--python",
        folder / "bin/python",
        "install",
        "--dry-run",
        "--quiet",
    )
    report = subprocess.check_output([*pip, "--no-index", "--find-links", index, "--report", "-", *requirements])
    return {each["metadata"]["name"] for each in json.loads(report)["install"]}


@pytest.mark.parametrize("machine", MACHINES)
def test_no_extra_touches_torch_triton_or_a_vendors_extension(machine, index, tmp_path):
    added = would_install(machine, index, tmp_path, "portable-sampling[cuda,ascend,xpu,cpu]")
    assert added == {"portable-sampling", "numpy", "numba"}


@pytest.mark.parametrize(
    ("machine", "requirement", "harm"),
    [
        ("torch 2.6", "triton>=3.6", "torch"),
        ("ROCm", "triton>=3.6", "triton"),
        ("Ascend, before torch_npu", "torch_npu", "torch"),
    ],
)
def test_naming_those_would_do_harm(machine, requirement, harm, index, tmp_path):
    assert harm in would_install(machine, index, tmp_path, "portable-sampling", requirement)
