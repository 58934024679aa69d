"""Everything between an LLM's logits and its next input, on any accelerator.

The names exported here are the public interface. So are the documented ones of `engines`; all else is internal.
"""

from .decode.delivery.output_queue import OutputQueue
from .decode.draft_vocabulary import DraftVocabulary
from .decode.kept_ids import KeptIds
from .decode.output import StepOutput
from .decode.output_layer import OutputLayer
from .decode.params import SamplingParams
from .decode.request import Delta, Request
from .decode.request_output import TokenLogprobs
from .decode.sampler import Sampler
from .decode.sharded.shard import VocabShard
from .decode.suffix_drafter import SuffixDrafter
from .decode.training.replay import replay_logprobs
from .decode.training.rollouts import Rollouts, pad_requests
from .engines.logits_processor import LogitsProcessorStage
from .ops.state import SlotState
from .ops.step import Finish
from .registry.api import Ops, select
from .registry.backend import Backend, Preparable
from .registry.errors import BackendError, FallbackWarning
from .registry.limits import accepts
from .registry.tuning import Tuning
from .seeds import derive_seed
from .stages.pipeline import SampleResult
from .stages.user import Stage, StageRows
from .stages.watermark import Watermark

__version__ = "0.2.0"

__all__ = [
    "Backend",
    "BackendError",
    "Delta",
    "DraftVocabulary",
    "FallbackWarning",
    "Finish",
    "KeptIds",
    "LogitsProcessorStage",
    "Ops",
    "OutputLayer",
    "OutputQueue",
    "Preparable",
    "Request",
    "Rollouts",
    "SampleResult",
    "Sampler",
    "SamplingParams",
    "SlotState",
    "Stage",
    "StageRows",
    "StepOutput",
    "SuffixDrafter",
    "TokenLogprobs",
    "Tuning",
    "VocabShard",
    "Watermark",
    "accepts",
    "derive_seed",
    "pad_requests",
    "replay_logprobs",
    "select",
]
