"""The vLLM plugin. vLLM calls `register` in every process, so this module imports nothing from vLLM.

Start reading at `attach.py`, which says what runs in each of vLLM's processes.
"""

import os

SWITCH = "PORTABLE_SAMPLING_VLLM"
HEAD_SWITCH = "PORTABLE_SAMPLING_VLLM_HEAD"


def is_on(switch: str) -> bool:
    """Read one of the plugin's environment variables."""
    if (setting := os.environ.get(switch, "").strip().lower()) not in ("1", "true", "", "0", "false"):
        raise ValueError(f"{switch} must be 1 or 0, not {os.environ[switch]!r}")
    return setting in ("1", "true")


def register() -> None:
    """Take over vLLM's sampling if `PORTABLE_SAMPLING_VLLM=1`. Calling it again changes nothing."""
    if is_on(HEAD_SWITCH) and not is_on(SWITCH):
        raise ValueError(f"{HEAD_SWITCH}=1 also needs {SWITCH}=1")
    if is_on(SWITCH):
        from .attach import attach

        attach(is_on(HEAD_SWITCH))
