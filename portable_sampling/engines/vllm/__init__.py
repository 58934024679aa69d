"""The vLLM plugin. vLLM calls `register` in every process, so this module imports nothing of vLLM's."""

import logging
import os

SWITCH = "PORTABLE_SAMPLING_VLLM"

logger = logging.getLogger("vllm.portable_sampling")  # A child of vLLM's logger, to share its level and format.


def register() -> None:
    """Take over vLLM's sampling if `PORTABLE_SAMPLING_VLLM=1`. Calling it again changes nothing."""
    setting = os.environ.get(SWITCH, "").strip().lower()
    if setting in ("1", "true"):
        from .takeover import take_over_later

        take_over_later()
    elif setting not in ("", "0", "false"):
        logger.warning("portable-sampling is off: %s must be 1 or 0, not %r", SWITCH, os.environ[SWITCH])
