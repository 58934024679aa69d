"""The stages, in the one order in which they run. Everything that deals with stages reads this table."""

from dataclasses import dataclass

from .bans import BadWords, BadWordsParams, BannedSequences, ForcedTokens, Mask, MinTokens, MinTokensParams
from .base import Stages
from .bias import LogitBias, LogitBiasParams
from .cuts import MinP, MinPParams, TopKTopP, TopKTopPParams
from .dry import Dry, DryParams, apply_dry
from .no_repeat_ngram import NoRepeatNgram, NoRepeatNgramParams, apply_no_repeat_ngram
from .penalties import Penalties, PenaltiesParams
from .penalty_window import PenaltyWindow, apply_penalty_window
from .repetition_stop import RepetitionStop, RepetitionStopParams, find_repetitions
from .soft_cap import SoftCap, apply_soft_cap
from .temperature_last import TemperatureLast, TemperatureLastParams
from .top_n_sigma import TopNSigma, TopNSigmaParams, apply_top_n_sigma
from .top_p_over import TopPOver, TopPOverParams
from .typical_p import TypicalP, TypicalPParams, apply_typical_p
from .watermark import Marking, WatermarkParams, mark_rows
from .xtc import Xtc, XtcParams, apply_xtc

#: A model turns this stage on for all of its requests.
SOFT_CAP = SoftCap()
STAGES: Stages = (
    SOFT_CAP,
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
    TopPOver(),
    MinP(),
    TopKTopP(),
    TypicalP(),
    Xtc(),
    # A user's cuts run here.
    TemperatureLast(),
)
#: This stage runs before the draw, and gives `sample` its `marks`.
MARKING = Marking()
#: This stage runs after the draw, so `sample` never sees it.
REPETITION_STOP = RepetitionStop()
#: Only a `Sampler` runs this stage, after the other built-in edits. `sample` does not take its tables.
BANNED_SEQUENCES = BannedSequences()


@dataclass(frozen=True, kw_only=True)
class StageParams(
    LogitBiasParams,
    MinTokensParams,
    PenaltiesParams,
    DryParams,
    BadWordsParams,
    NoRepeatNgramParams,
    TopNSigmaParams,
    TopPOverParams,
    MinPParams,
    TopKTopPParams,
    TypicalPParams,
    XtcParams,
    TemperatureLastParams,
    WatermarkParams,
    RepetitionStopParams,
):
    """The stages' fields of `SamplingParams`. They are listed again because type checkers cannot read the table."""


class StageOps:
    """The rules' ops as attributes of `Ops`, again for type checkers."""

    apply_soft_cap = staticmethod(apply_soft_cap)
    apply_penalty_window = staticmethod(apply_penalty_window)
    apply_dry = staticmethod(apply_dry)
    apply_no_repeat_ngram = staticmethod(apply_no_repeat_ngram)
    apply_top_n_sigma = staticmethod(apply_top_n_sigma)
    apply_typical_p = staticmethod(apply_typical_p)
    apply_xtc = staticmethod(apply_xtc)
    mark_rows = staticmethod(mark_rows)
    find_repetitions = staticmethod(find_repetitions)


STAGES_BY_NAME = {stage.name: stage for stage in STAGES}

#: Every backend's `sample` is taken to fuse these unless it says otherwise, and every `Sampler` warms them up.
#: A new stage never joins them, so that no existing backend can skip it by accident.
STANDARD = ("mask", "logit_bias", "min_tokens", "penalties", "bad_words", "forced_tokens", "min_p", "top_k_top_p")
#: The stages whose tables are in `SlotState.stages`.
NOT_STANDARD = tuple(stage for stage in STAGES if stage.name not in STANDARD)
#: Those of them that a request turns on, such as DRY. A `Sampler` sets one up when it is named in `stages=` or
#: first used.
RULES = tuple(stage for stage in NOT_STANDARD if stage is not SOFT_CAP)
