"""Running the command in a vendor's toolchain, on the real backends or on a copy with faults planted in it."""

import subprocess
import sys
from pathlib import Path

from planting import copy_backends, environment_with, swap
from triton_interpreter import require_interpreter

ROOT = Path(__file__).parents[2]

#: For `plant`: an op whose kernel no Triton can compile.
DOES_NOT_COMPILE = """
    import triton

    @triton.jit
    def _unknown(x):
        tl.store(x, tl.no_such_function(tl.load(x)))

    @implements
    def apply_forced_tokens(runtime, logits, forced):
        _unknown[(1,)](logits)
"""


def python_of(vendor):
    return ROOT / ".venvs" / vendor / "bin/python"


def run(python, *arguments, **env):
    """The exit status, and all that was printed."""
    done = subprocess.run(
        [python, *map(str, arguments)],
        env=environment_with(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
    )
    return done.returncode, done.stdout


def command(python, *arguments, **env):
    return run(python, "-m", "portable_sampling_conformance.cli", *arguments, **env)


def offline(vendor, *arguments, **env):
    return command(python_of(vendor), "offline", vendor, *arguments, **env)


def interpreted(vendor, op, **env):
    require_interpreter()
    arguments = "check", "--backend", vendor, "--device", "cpu", "--op", op, "--quick"
    return command(sys.executable, *arguments, TRITON_INTERPRET=1, **env)


def plant(folder, *replacements):
    """Copy the backends, and `swap` these into the shared kernels. Put the folder on PYTHONPATH to use them."""
    package = copy_backends(folder)
    for replacement in replacements:
        swap(package / "kernels", replacement)
    return folder


def selection(vendor, **env):
    """What a default `select` warns of on the mock driver, followed by its explanation."""
    code = (
        f"from portable_sampling_conformance.offline import vendors; vendors.{vendor}()\n"
        f"import portable_sampling as ps; print(ps.select('cpu', backend={vendor!r}).explain())"
    )
    status, output = run(python_of(vendor), "-c", code, **env)
    assert status == 0, output
    return output


def script(folder, body, launch):
    """A file with one kernel, `faulty(x, n, TILES)`, and one launch of it."""
    lines = "\n".join(f"    {line}" for line in body)
    path = folder / "faulty.py"
    path.write_text(
        "import torch, triton, triton.language as tl\n"
        f"@triton.jit\ndef faulty(x, n, TILES: tl.constexpr):\n    i = tl.arange(0, TILES * 128)\n{lines}\n{launch}\n"
    )
    return path
