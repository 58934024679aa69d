"""The vLLM plugin. vLLM calls `register` in every process, so this module imports nothing from vLLM.

Start reading at `attach.py`, which says what runs in each of vLLM's processes.
"""

import os

SWITCH = "PORTABLE_SAMPLING_VLLM"


def register() -> None:
    """Take over vLLM's sampling if `PORTABLE_SAMPLING_VLLM=1`. Calling it again changes nothing."""
    setting = os.environ.get(SWITCH, "").strip().lower()
    if setting in ("1", "true"):
        from .attach import attach

        attach()
    elif setting not in ("", "0", "false"):
        raise ValueError(f"{SWITCH} must be 1 or 0, not {os.environ[SWITCH]!r}")
