"""Running a script with Triton's interpreter, which must be turned on before Triton is imported."""

import subprocess
import sys
from pathlib import Path

from planting import environment_with
from triton_interpreter import require_interpreter


def in_interpreter(script, *arguments):
    """What the script prints."""
    require_interpreter()
    environment = environment_with({"TRITON_INTERPRET": "1", "PYTHONPATH": Path(__file__).parent})
    command = [sys.executable, script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    return done.stdout
