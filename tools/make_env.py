"""Make a virtual environment and install the project in it, editable: `python3 tools/make_env.py VENV EXTRAS`.

A torch that this Python already has is kept, with its Triton: a vendor's build cannot be had from PyPI.
An existing environment is updated; delete it to start again from another Python.
"""

import argparse
import json
import os
import platform
import site
import subprocess
import sys
import tempfile
import venv
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PINNED_TORCH = "torch==2.13.0"
STOCK_TRITON = "triton>=3.6"

# Looks without importing: a vendor's torch may take long to load, or need its chip.
_SURVEY = """
import importlib.metadata, importlib.util, json, sysconfig
facts = {"site": sysconfig.get_path("purelib")}
for name in ("torch", "triton", "portable_sampling"):
    facts[name] = getattr(importlib.util.find_spec(name), "origin", None)
facts["torch_version"] = next((d.version for d in importlib.metadata.distributions(name="torch")), None)
print(json.dumps(facts))
"""


def survey(python: Path) -> dict[str, str]:
    """Where an environment finds the packages that matter."""
    with tempfile.TemporaryDirectory() as elsewhere:
        return json.loads(subprocess.check_output([python, "-c", _SURVEY], cwd=elsewhere, text=True).splitlines()[-1])


def create(folder: Path) -> Path:
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if python.exists() and (folder / "pyvenv.cfg").exists():
        return python
    try:
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        if find_spec("torch"):
            inherit_packages(Path(survey(python)["site"]))
    except BaseException:
        (folder / "pyvenv.cfg").unlink(missing_ok=True)  # So that the next run does not trust a half-made one.
        raise
    return python


def inherit_packages(site_packages: Path) -> None:
    """Put this Python's packages after the environment's own. `--system-site-packages` would skip a parent venv's."""
    folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    lines = (f"import site; site.addsitedir({folder!a})\n" for folder in folders)
    (site_packages / "zz_inherited_packages.pth").write_text("".join(lines), encoding="ascii")


def has_triton_wheels() -> bool:
    return sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")


def requirements(extras: list[str], has_triton: bool) -> list[str]:
    """What to ask pip for, once torch is there."""
    others = [STOCK_TRITON] if not has_triton and has_triton_wheels() else []
    return [*others, "--editable", f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)]


def pip_install(python: Path, *arguments: str) -> None:
    print("pip install", *arguments, flush=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def install(python: Path, extras: list[str]) -> None:
    if (facts := survey(python))["torch"]:
        print(f"Keeping torch {facts['torch_version']} in {Path(facts['torch']).parent}", flush=True)
    else:
        pip_install(python, PINNED_TORCH)
        facts = survey(python)
    with tempfile.TemporaryDirectory() as scratch:
        # With this, pip reports a conflict instead of replacing torch.
        constraints = Path(scratch, "constraints.txt")
        constraints.write_text(f"torch==={facts['torch_version']}\n" if facts["torch_version"] else "")
        pip_install(python, "--constraint", str(constraints), *requirements(extras, bool(facts["triton"])))
    if ROOT not in (found := Path(survey(python)["portable_sampling"]).resolve()).parents:
        sys.exit(f"make_env: the copy in {found.parent} hides this checkout. Uninstall it, and run this again.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path, help="the environment's folder")
    parser.add_argument("extras", nargs="?", default="", help="the project's extras, separated by commas")
    options = parser.parse_args()
    if sys.version_info < (3, 10):  # noqa: UP036 - this runs before anything has checked.
        sys.exit(f"make_env: Python 3.10 or newer is needed, not {platform.python_version()}. Try `make PYTHON=...`.")
    try:
        install(create(options.venv.absolute()), [extra for extra in options.extras.split(",") if extra])
    except subprocess.CalledProcessError as error:
        hint = " On Debian and Ubuntu, install python3-venv." if "ensurepip" in error.cmd else ""
        sys.exit(f"make_env: {error}{hint}")


if __name__ == "__main__":
    main()
