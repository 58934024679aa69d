"""The stages, in their one order. The pipeline, a sampler's tables and refusals, export and the sharded loop follow.

A stage's settings and op are listed beside it for editors and type checkers, which cannot read them from the table.
"""

from dataclasses import dataclass

from .bans import BadWords, BadWordsParams, ForcedTokens, Mask, MinTokens, MinTokensParams
from .base import Stages
from .bias import LogitBias, LogitBiasParams
from .cuts import MinP, MinPParams, TopKTopP, TopKTopPParams
from .penalties import Penalties, PenaltiesParams
from .temperature_last import TemperatureLast, TemperatureLastParams

STAGES: Stages = (
    Mask(),
    LogitBias(),
    MinTokens(),
    Penalties(),
    BadWords(),
    # A user's edits run here.
    ForcedTokens(),
    MinP(),
    TopKTopP(),
    # A user's cuts run here.
    TemperatureLast(),
)


@dataclass(frozen=True, kw_only=True)
class StageParams(
    LogitBiasParams,
    MinTokensParams,
    PenaltiesParams,
    BadWordsParams,
    MinPParams,
    TopKTopPParams,
    TemperatureLastParams,
):
    """The stages' part of `SamplingParams`."""


class StageOps:
    """The opt-in stages' part of `Ops`, each as `apply_x = staticmethod(apply_x)`."""


STAGES_BY_NAME = {stage.name: stage for stage in STAGES}
