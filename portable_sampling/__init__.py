"""Everything between an LLM's logits and its next input, on any accelerator.

The names exported here are the public interface. So is `engines.transformers.PortableSampling`; all else is internal.
"""

from .decode.delivery.output_queue import OutputQueue
from .decode.params import SamplingParams
from .decode.request import Delta, Request, TokenLogprobs
from .decode.sampler import Sampler
from .decode.sharded.shard import VocabShard
from .decode.step import StepOutput
from .decode.suffix_drafter import SuffixDrafter
from .ops.pipeline import SampleResult
from .ops.state import SlotState
from .ops.step import Finish
from .registry.backend import Backend
from .registry.errors import BackendError, FallbackWarning
from .registry.selected import Ops
from .registry.selection import select
from .registry.tuning import Tuning

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "BackendError",
    "Delta",
    "FallbackWarning",
    "Finish",
    "Ops",
    "OutputQueue",
    "Request",
    "SampleResult",
    "Sampler",
    "SamplingParams",
    "SlotState",
    "StepOutput",
    "SuffixDrafter",
    "TokenLogprobs",
    "Tuning",
    "VocabShard",
    "select",
]
