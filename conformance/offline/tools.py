"""Running compilers, and remembering what they made."""

import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

#: The toolchain's own environment, where its tools and everything it compiles are kept.
HOME = Path(sys.prefix)
CACHE = HOME / "compiled" if os.access(HOME, os.W_OK) else Path.home() / ".cache" / "portable-sampling"
_TIMEOUT = 600


class ToolError(RuntimeError):
    """A compiler refused its input, or is missing."""


def run(*command: object, cwd: Path, env: Mapping[str, str] | None = None, check: bool = True) -> str:
    """What a tool printed."""
    name = Path(str(command[0])).name
    try:
        done = subprocess.run(
            list(map(str, command)),
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(f"{name} did not run: {error}") from error
    if check and done.returncode:
        raise ToolError(f"{name} exited with {done.returncode}: {done.stdout.strip()[:2000]}")
    return done.stdout


def cached(name: str, make: Callable[[Path], object], *inputs: str | bytes) -> Path:
    """The file `name` that `make` leaves in an empty folder. It is made once for each content of `inputs`."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    path = CACHE / f"{digest}-{name}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder))
            Path(folder, name).replace(path)
    return path


def native(source: Path, name: str, *flags: str) -> Path:
    """One of our C or C++ files, compiled for this CPU by `CC` or `CXX`."""
    compiler = os.environ.get("CXX", "c++") if source.suffix == ".cpp" else os.environ.get("CC", "cc")
    command = *shlex.split(compiler), "-O3", "-march=native", "-fPIC"
    # The predefined macros name the compiler and the CPU's features, so a cache that moves to another CPU stays right.
    macros = sorted(run(*command, "-dM", "-E", "-xc", os.devnull, cwd=source.parent).splitlines())

    def build(folder: Path) -> None:
        run(*command, *flags, source, "-o", name, cwd=folder)

    return cached(name, build, source.read_bytes(), *macros, *flags)
