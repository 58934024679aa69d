"""Make one vendor's offline toolchain: `python tools/make_toolchain.py NAME FOLDER`.

Every vendor's Triton takes the import name `triton`, so each gets an environment of its own. That environment sees the
packages of the one running this script behind its own, so torch and the project are not installed again.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

# Installed without their dependencies, which would bring a second torch or a second Triton.
PACKAGES = {
    "ascend": ["triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11==3.1.0"],
    "xpu": [
        *("triton-xpu==3.3.0b1", "pyopencl==2026.1.5", "pytools", "platformdirs", "siphash24"),
        *("intel-opencl-rt==2026.2.1", "intel-cmplr-lib-rt==2026.2.1", "tbb", "tcmlib"),
    ],
    "cuda": ["triton==3.9.0"],
    "cuda-oldest": ["triton==3.6.0", "numpy==2.3.5"],  # Its interpreter fails with later ones.
}
TORCH_NPU = "torch-npu==2.13.0"
MLIR = "mlir=19.1.7"


def run(*command: object, cwd: object = None) -> str:
    if not shutil.which(str(command[0])):
        sys.exit(f"this toolchain needs {command[0]}, which is not on PATH")
    return subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def pip(folder: Path, verb: str, *arguments: object) -> None:
    run(folder / "bin/python", "-m", "pip", verb, "--quiet", "--no-deps", "--disable-pip-version-check", *arguments)


def add_ascend_tools(folder: Path) -> None:
    """MLIR runs the compiler's output. torch_npu is only read, for its schemas: without CANN it breaks torch."""
    run("cc", "--version")
    run("micromamba", "create", "-qy", "--prefix", folder / "mlir", "--override-channels", "-c", "conda-forge", MLIR)
    pip(folder, "download", "--dest", folder / "wheels", TORCH_NPU)


def add_ocloc(folder: Path) -> None:
    """Unpack Intel's GPU compiler from Debian's packages. Installing them would register a driver system-wide."""
    if shutil.which("ocloc"):
        return
    if os.geteuid() == 0:
        run("apt-get", "update", "-qq")
    plan = run("apt-get", "install", "--simulate", "--no-install-recommends", "intel-opencl-icd").splitlines()
    with tempfile.TemporaryDirectory() as downloads:
        os.chmod(downloads, 0o777)  # apt downloads as a user of its own.
        run(
            "apt-get", "download", "-qq", *(line.split()[1] for line in plan if line.startswith("Inst ")), cwd=downloads
        )
        for package in Path(downloads).iterdir():
            run("dpkg-deb", "--extract", package, folder / "ocloc")


def main(name: str, folder: Path) -> None:
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "project.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    pip(folder, "install", "--ignore-installed", "--no-compile", *PACKAGES[name])
    if name == "ascend":
        add_ascend_tools(folder)
    if name == "xpu":
        add_ocloc(folder)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in PACKAGES:
        sys.exit(f"usage: {sys.argv[0]} {{{','.join(PACKAGES)}}} FOLDER")
    main(sys.argv[1], Path(sys.argv[2]).resolve())
