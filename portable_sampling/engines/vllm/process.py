"""The state that the adapter's modules share within one vLLM process."""

import logging
from dataclasses import dataclass

logger = logging.getLogger("vllm.portable_sampling")  # It is a child of vLLM's logger, to share its level and format.


@dataclass
class Process:
    #: The most drafts that a request may have in one step.
    max_drafts: int = 0
    #: False under rules such as block verification, which look at the drafts after the first rejected one. A position
    #: that is drafted again then needs new noise.
    standard_verification: bool = True


process = Process()
