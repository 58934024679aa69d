"""What to run, on what."""

import os
import shlex
from dataclasses import dataclass

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    backend: str | None = None
    device: str | None = None
    quick: bool = False
    #: Only these ops, and only the cases whose ids match these shell-style patterns.
    ops: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    #: Seconds for one case. The first call of a kernel compiles it, and `warm_up` compiles them all.
    timeout: float = DEFAULT_TIMEOUT
    known_failures: str | None = None
    #: Run the statistical cases as on a device, whatever the evidence label: for a simulator that is fast enough.
    full_power: bool = False
    #: "module:function", called in the worker before torch is imported. It may return the `Backend` to test.
    setup: str | None = None
    #: The backend draws from a random stream of its own, so a drawn token only has to be possible.
    own_stream: bool = False
    #: For a sampler that is not a backend of ours: the draws that it can afford.
    draws: int | None = None
    #: End the run at its first unexpected result.
    stop_at_first: bool = False
    #: A folder in which the inputs of each wrong result are saved.
    save: str | None = None
    #: Files that were saved in that way. They run in place of the suite's cases.
    saved_calls: tuple[str, ...] = ()

    def repeat(self, case_id: str, backend: str, device: str) -> str:
        """A shell command that runs just this case again."""
        command = ["portable-sampling", "check", "--backend", backend, "--device", device]
        command += [word for path in self.saved_calls for word in ("--replay", path)] + ["--case", case_id]
        command += ["--quick"] * self.quick + ["--full-power"] * self.full_power + ["--own-stream"] * self.own_stream
        command += ["--setup", self.setup] if self.setup else []
        command += ["--timeout", f"{self.timeout:g}"] if self.timeout != DEFAULT_TIMEOUT else []
        return "TRITON_INTERPRET=1 " * (os.environ.get("TRITON_INTERPRET") == "1") + shlex.join(command)


@dataclass(frozen=True)
class Listed:
    """A case, as far as the process that starts the worker knows it."""

    id: str
    quick: bool
