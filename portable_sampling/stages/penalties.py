"""The stage of the repetition, frequency and presence penalties."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import values
from ..ops.penalties import apply_penalties
from ..ops.state import PENALTY_FIELDS
from .base import BaseStage, Limits, setting

_MOST_REPETITION = 1e30  # Its reciprocal is a normal float32 too.
_repetition = functools.partial(values.real, least=1 / _MOST_REPETITION, most=_MOST_REPETITION)


@dataclass(frozen=True, kw_only=True)
class PenaltiesParams:
    #: Applies to the tokens of the prompt and the output. The next two count the output only.
    repetition_penalty: float = setting(1.0, _repetition)
    frequency_penalty: float = setting(0.0, values.real)
    presence_penalty: float = setting(0.0, values.real)


class Penalties(BaseStage[PenaltiesParams]):
    name = "penalties"
    reference = apply_penalties
    settings = PenaltiesParams
    fields = PENALTY_FIELDS

    def check(self, params: PenaltiesParams, limits: Limits) -> None:
        if not limits.penalties:
            raise self.refusal(params, "penalties=True")

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        """`seen` and `counts` come with the history."""
        return dict.fromkeys(("repetition", "frequency", "presence")) if limits.penalties else {}

    def entries(self, params: PenaltiesParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        return {
            "repetition": params.repetition_penalty,
            "frequency": params.frequency_penalty,
            "presence": params.presence_penalty,
        }
