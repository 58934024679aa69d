"""Measure the GPU targets from a checkout, with no network and no installation. Arguments go to `bench`.

It needs what `make bench-pack` leaves in build/bench, and Python 3.11+ with torch, Triton and numpy.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[1]
PACK = ROOT / "build/bench"


def link_project(site: Path) -> None:
    """What an installation amounts to: the packages under their names, and the backends' entry points."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for name, folder in settings["tool"]["setuptools"]["package-dir"].items():
        (site / name).symlink_to(ROOT / folder)
    project, group = settings["project"], "portable_sampling.backends"
    record = site / f"portable_sampling-{project['version']}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    entries = "".join(f"{name} = {target}\n" for name, target in project["entry-points"][group].items())
    (record / "entry_points.txt").write_text(f"[{group}]\n{entries}")


def main() -> int:
    if absent := [name for name in ("peers.tgz", "logits.pt") if not (PACK / name).is_file()]:
        sys.exit(f"{PACK} lacks {' and '.join(absent)}: run `make bench-pack` where there is a network")
    with tempfile.TemporaryDirectory() as site:
        subprocess.run(["tar", "-xzf", PACK / "peers.tgz", "-C", site], check=True)
        link_project(Path(site))
        path = os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))
        environment = {
            **os.environ,
            "PYTHONPATH": path,
            "FLASHINFER_DISABLE_JIT": "1",
            "FLASHINFER_WORKSPACE_BASE": site,
        }
        command = [
            sys.executable,
            "-m",
            "portable_sampling_conformance.cli",
            "bench",
            "--backend=cuda",
            "--device=cuda",
        ]
        return subprocess.call([*command, "--targets", "--logits", PACK / "logits.pt", *sys.argv[1:]], env=environment)


if __name__ == "__main__":
    sys.exit(main())
