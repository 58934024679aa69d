"""The stage of the repetition, frequency and presence penalties."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import values
from ..ops.penalties import apply_penalties
from .base import BaseStage, Limits, setting
from .history_window import last_n

_MOST_REPETITION = 1e30  # Its reciprocal is a normal float32 too.
_repetition = functools.partial(values.real, least=1 / _MOST_REPETITION, most=_MOST_REPETITION)


@dataclass(frozen=True, kw_only=True)
class PenaltiesParams:
    #: Makes the tokens of the prompt and the output less likely. 1 is off.
    repetition_penalty: float = setting(1.0, _repetition)
    #: Subtracted from a token's logit once for each time that the output holds the token.
    frequency_penalty: float = setting(0.0, values.real)
    #: Subtracted from a token's logit if the output holds the token.
    presence_penalty: float = setting(0.0, values.real)
    #: The penalties see only this many of the last tokens. None and -1 are the whole history, and 0 turns them off.
    penalty_last_n: int | None = setting(None, last_n)


_NO_PENALTIES = PenaltiesParams()


def has_penalties(params: PenaltiesParams) -> bool:
    return params.repetition_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0


class Penalties(BaseStage[PenaltiesParams]):
    name = "penalties"
    reference = apply_penalties
    settings = PenaltiesParams

    def is_used(self, params: PenaltiesParams) -> bool:
        return has_penalties(params) and params.penalty_last_n is None

    def check(self, params: PenaltiesParams, limits: Limits) -> None:
        if not limits.penalties:
            raise self.refusal(params, "penalties=True")

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        """The sampler keeps `seen` and `counts` itself, since they follow from the history."""
        return dict.fromkeys(("repetition", "frequency", "presence")) if limits.penalties else {}

    def entries(self, params: PenaltiesParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        if not self.is_used(params):
            params = _NO_PENALTIES
        return {
            "repetition": params.repetition_penalty,
            "frequency": params.frequency_penalty,
            "presence": params.presence_penalty,
        }
