"""The stages, in their one order. The pipeline, a sampler's tables and refusals, export and the sharded loop follow.

A stage's settings and op are listed beside it for editors and type checkers, which cannot read them from the table.
"""

from dataclasses import dataclass

from .bans import BadWords, BadWordsParams, ForcedTokens, Mask, MinTokens, MinTokensParams
from .base import Stages
from .bias import LogitBias, LogitBiasParams
from .cuts import MinP, MinPParams, TopKTopP, TopKTopPParams
from .dry import Dry, DryParams, apply_dry
from .no_repeat_ngram import NoRepeatNgram, NoRepeatNgramParams, apply_no_repeat_ngram
from .penalties import Penalties, PenaltiesParams
from .penalty_window import PenaltyWindow, apply_penalty_window
from .temperature_last import TemperatureLast, TemperatureLastParams
from .top_n_sigma import TopNSigma, TopNSigmaParams, apply_top_n_sigma
from .typical_p import TypicalP, TypicalPParams, apply_typical_p
from .xtc import Xtc, XtcParams, apply_xtc

STAGES: Stages = (
    Mask(),
    LogitBias(),
    MinTokens(),
    Penalties(),
    PenaltyWindow(),
    Dry(),
    BadWords(),
    NoRepeatNgram(),
    # A user's edits run here.
    ForcedTokens(),
    TopNSigma(),
    MinP(),
    TopKTopP(),
    TypicalP(),
    Xtc(),
    # A user's cuts run here.
    TemperatureLast(),
)


@dataclass(frozen=True, kw_only=True)
class StageParams(
    LogitBiasParams,
    MinTokensParams,
    PenaltiesParams,
    DryParams,
    BadWordsParams,
    NoRepeatNgramParams,
    TopNSigmaParams,
    MinPParams,
    TopKTopPParams,
    TypicalPParams,
    XtcParams,
    TemperatureLastParams,
):
    """The stages' part of `SamplingParams`."""


class StageOps:
    """The opt-in stages' part of `Ops`."""

    apply_penalty_window = staticmethod(apply_penalty_window)
    apply_dry = staticmethod(apply_dry)
    apply_no_repeat_ngram = staticmethod(apply_no_repeat_ngram)
    apply_top_n_sigma = staticmethod(apply_top_n_sigma)
    apply_typical_p = staticmethod(apply_typical_p)
    apply_xtc = staticmethod(apply_xtc)


STAGES_BY_NAME = {stage.name: stage for stage in STAGES}
