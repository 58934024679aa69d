"""The stages that ban tokens: the grammar mask, the minimum length, bad words and forced tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from .. import values
from ..ops import bans
from ..ops.catalog import Arguments
from .base import BaseStage, Limits, check_ids, setting
from .call import SampleCall


class Mask(BaseStage[object]):
    name = "mask"
    reference = bans.bitmask

    def __init__(self) -> None:
        super().__init__()
        self.own["mask_rows"] = self.own.pop("rows")  # `sample` and `bitmask` name this argument differently.

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        return {}  # The mask comes with each step.

    def arguments(self, call: SampleCall) -> Arguments:
        return {"logits": call.logits, "mask": call.mask, "rows": call.mask_rows}


@dataclass(frozen=True, kw_only=True)
class MinTokensParams:
    #: Stop tokens are banned, and stop sequences are ignored, until the output has this many tokens.
    min_tokens: int = setting(0, values.count)


class MinTokens(BaseStage[MinTokensParams]):
    name = "min_tokens"
    reference = bans.apply_min_tokens
    settings = MinTokensParams

    def can_run(self, limits: Limits) -> bool:
        return limits.max_stop_token_ids > 0

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        return {"min_lengths": None}  # The sampler keeps the stop ids itself, since `end_step` reads them too.

    def entries(self, params: MinTokensParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        return {"min_lengths": min(prompt_length + params.min_tokens, limits.max_len) if params.min_tokens else 0}


@dataclass(frozen=True, kw_only=True)
class BadWordsParams:
    #: Sequences of token ids that the output never holds. A sequence's last token is banned whenever the output ends
    #: with the rest of that sequence.
    bad_words: Sequence[Sequence[int]] = setting((), values.token_sequences)


class BadWords(BaseStage[BadWordsParams]):
    name = "bad_words"
    reference = bans.apply_bad_words
    settings = BadWordsParams

    def check(self, params: BadWordsParams, limits: Limits) -> None:
        check_ids("bad_words", list(chain(*params.bad_words)), limits, "max_bad_word_tokens")

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        tokens = limits.max_bad_word_tokens
        return {"num_bad_words": None, "bad_word_ids": tokens, "bad_word_offsets": tokens + 1} if tokens else {}

    def entries(self, params: BadWordsParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        return {
            "num_bad_words": len(params.bad_words),
            "bad_word_ids": list(chain(*params.bad_words)),
            "bad_word_offsets": list(accumulate(map(len, params.bad_words), initial=0)),
        }


class ForcedTokens(BaseStage[object]):
    name = "forced_tokens"
    phase = "override"
    reference = bans.apply_forced_tokens

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        return {}  # `begin_step` finds the forced tokens anew in each step.
