"""The stages that ban tokens: the grammar mask, the minimum length, bad words and forced tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from torch import Tensor

from .. import values
from ..ops import bans
from ..ops.state import BAD_WORD_FIELDS, HISTORY_FIELDS, MIN_TOKENS_FIELDS
from .base import BaseStage, Implementations, Limits, check_ids, setting
from .call import SampleCall


class Mask(BaseStage[object]):
    name = "mask"
    reference = bans.bitmask
    fields = ("mask", "mask_rows")

    def is_on(self, call: SampleCall) -> bool:
        return call.mask is not None

    def apply(self, ops: Implementations, logits: Tensor, call: SampleCall) -> None:
        ops["bitmask"](logits, call.mask, call.mask_rows)


@dataclass(frozen=True, kw_only=True)
class MinTokensParams:
    #: Stop tokens are banned, and stop sequences ignored, until the output has this many tokens.
    min_tokens: int = setting(0, values.count)


class MinTokens(BaseStage[MinTokensParams]):
    name = "min_tokens"
    reference = bans.apply_min_tokens
    settings = MinTokensParams
    fields = MIN_TOKENS_FIELDS

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        return {"min_lengths": None}  # The stop ids belong to the end of a step.

    def entries(self, params: MinTokensParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        return {"min_lengths": min(prompt_length + params.min_tokens, limits.max_len)}


@dataclass(frozen=True, kw_only=True)
class BadWordsParams:
    bad_words: Sequence[Sequence[int]] = setting((), values.token_sequences)


class BadWords(BaseStage[BadWordsParams]):
    name = "bad_words"
    reference = bans.apply_bad_words
    settings = BadWordsParams
    fields = BAD_WORD_FIELDS
    is_local = True

    def fields_used(self, params: BadWordsParams) -> tuple[str, ...]:
        return BAD_WORD_FIELDS + HISTORY_FIELDS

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
    fields = ("forced",)
