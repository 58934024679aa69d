"""Check `cuda` on a GPU and then time it, from a checkout, with no network and no installation, in under 9 minutes.

It needs what `make bench-pack` leaves in build/bench, and Python 3.11+ with torch, Triton, NumPy and SciPy. Both files
are rewritten as it goes, so it may be stopped at any moment. Arguments that are not listed here go to `bench`.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[1]
PACK = ROOT / "build/bench"
EMULATOR_SETUP = "portable_sampling_conformance.offline.vendors:cuda"
#: Shares of the time limit: the conformance cases', and what is kept back for a phase to start and to end in.
CHECKS, SLACK = 0.35, 0.08
#: The share for steps from hidden states.
HEAD = 0.12
#: Prints a result that `bench` was stopped before it could.
SHOW = """
import sys
from portable_sampling_conformance.bench import results, targets, text
result = results.read_benchmark(sys.argv[1])
print(text.render(result), text.render_verdicts(targets.verdicts(result)) if result.evidence == "device" else "")
"""


def link_project(site: Path) -> None:
    """What an installation amounts to: the packages under their names, and the backends' entry points."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for name, folder in settings["tool"]["setuptools"]["package-dir"].items():
        (site / name).symlink_to(ROOT / folder)
    project, group = settings["project"], "portable_sampling.backends"
    (version,) = re.findall(r'__version__ = "(.+)"', (ROOT / "portable_sampling/__init__.py").read_text())
    record = site / f"portable_sampling-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {version}\n")
    entries = "".join(f"{name} = {target}\n" for name, target in project["entry-points"][group].items())
    (record / "entry_points.txt").write_text(f"[{group}]\n{entries}")


def run_until(deadline: float, command: list[object], environment: dict[str, str]) -> int | None:
    """The exit status, or None if the time ran out. No process that the command started outlives this call."""
    process = subprocess.Popen([sys.executable, "-u", *map(str, command)], env=environment, start_new_session=True)
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        print("Stopped at the time limit. Its file holds what was done by then.", flush=True)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def written(path: str) -> float | None:
    return os.path.getmtime(path) if os.path.exists(path) else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--report", default=ROOT / "build/gpu/report.json", metavar="FILE", help="default: build/gpu/report.json")
    add("--json", default=ROOT / "build/gpu/timings.json", metavar="FILE", help="default: build/gpu/timings.json")
    add(
        "--head-json", default=ROOT / "build/gpu/output-layer.json", metavar="FILE", help="for steps from hidden states"
    )
    add("--seconds", type=int, default=530, metavar="N", help="the hard limit for it all (default: %(default)s)")
    add("--case", action="append", default=[], metavar="PATTERN", help="only these conformance cases")
    add("--rehearse", action="store_true", help="on the PTX emulator, with no GPU, no peers and no timings")
    options, for_bench = parser.parse_known_args()
    if options.seconds < 10:
        parser.error(f"--seconds must be at least 10, not {options.seconds}")
    began, slack = time.monotonic(), SLACK * options.seconds
    needed = ("logits.pt",) if options.rehearse else ("peers.tgz", "logits.pt", "layer.pt")
    if absent := [name for name in needed if not (PACK / name).is_file()]:
        sys.exit(f"{PACK} lacks {' and '.join(absent)}: run `make bench-pack` where there is a network")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))

    with tempfile.TemporaryDirectory() as site:
        if not options.rehearse:
            subprocess.run(["tar", "-xzf", PACK / "peers.tgz", "-C", site], check=True)
        link_project(Path(site))
        environment = {
            "OMP_NUM_THREADS": "2",  # For the reference, which several workers run at once.
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH")))),
            "FLASHINFER_DISABLE_JIT": "1",
            "FLASHINFER_WORKSPACE_BASE": site,
        }
        if subprocess.run([sys.executable, "-c", "import msgspec"], env=environment, capture_output=True).returncode:
            version = sysconfig.get_python_version()
            remedy = f'delete {PACK}/peers.tgz and run `make bench-pack PACK_ARGS="--python {version}"`'
            sys.exit(f"there is no msgspec for Python {version}, here or in the pack: {remedy}")
        place = ["--device=cpu", f"--setup={EMULATOR_SETUP}"] if options.rehearse else ["--device=cuda"]

        share = CHECKS * options.seconds
        cases = [ROOT / "tools/bench_gpu_cases.py", *place, f"--json={options.report}", f"--seconds={share}"]
        cases += [f"--case={pattern}" for pattern in options.case]
        checked = run_until(time.monotonic() + share + slack, cases, environment)
        if checked == 2:  # The backend cannot be started, or no case matches.
            return checked

        screened = 0
        if not options.rehearse:  # It keeps what it has measured if its time runs out.
            steps = [ROOT / "tools/bench_head.py", "steps", options.head_json, f"--layer={PACK / 'layer.pt'}", *place]
            screened = run_until(time.monotonic() + HEAD * options.seconds, steps, environment) or 0

        deadline, earlier = began + options.seconds, written(options.json)
        bench = ["-m", "portable_sampling_conformance.cli", "bench", "--backend=cuda", *place, "--targets"]
        bench += [f"--logits={PACK / 'logits.pt'}", f"--json={options.json}"]
        bench += [f"--seconds={max(int(deadline - time.monotonic() - 1.5 * slack), 1)}", *for_bench]
        timed = run_until(deadline - slack / 3, bench, environment)
        if timed is None and written(options.json) != earlier:
            run_until(deadline, ["-c", SHOW, options.json], environment)
    print(f"{time.monotonic() - began:.0f} seconds in all. The files are {options.report} and {options.json}.")
    return 0 if checked == screened == timed == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
