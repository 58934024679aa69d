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
    #: These are banned like `bad_words`, but may also start in the prompt, as transformers' `bad_words_ids` may.
    banned_sequences: Sequence[Sequence[int]] = setting((), values.token_sequences)


class BadWords(BaseStage[BadWordsParams]):
    name = "bad_words"
    reference = bans.apply_bad_words
    settings = BadWordsParams

    def check(self, params: BadWordsParams, limits: Limits) -> None:
        name = " with ".join(name for name in self._neutral if getattr(params, name))
        check_ids(name, list(chain(*params.banned_sequences, *params.bad_words)), limits, "max_bad_word_tokens")

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        tokens = limits.max_bad_word_tokens
        return {"num_bad_words": None, "bad_word_ids": tokens, "bad_word_offsets": tokens + 1} if tokens else {}

    def entries(self, params: BadWordsParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        words = *params.banned_sequences, *params.bad_words  # `BannedSequences` relies on this order.
        return {
            "num_bad_words": len(words),
            "bad_word_ids": list(chain(*words)),
            "bad_word_offsets": list(accumulate(map(len, words), initial=0)),
        }


class BannedSequences(BaseStage[BadWordsParams]):
    """Bans the sequences that start in the prompt. `BadWords` bans those that lie wholly in the output.

    It runs the op of `BadWords` again, on the first words of that stage's tables, as if the prompt were output. No
    backend fuses it, so a request uses it only if its prompt ends with the start of one of its sequences.
    """

    name = "banned_sequences"
    reference = bans.apply_bad_words

    def __init__(self) -> None:
        super().__init__()
        self.own = dict.fromkeys(("num_banned_sequences", "first_matched"), self.own["num_bad_words"])
        self._neutral = {"banned_sequences": ()}

    def is_needed(self, params: BadWordsParams, prompt: tuple[int, ...]) -> bool:
        return any(
            word[size - 1] == prompt[-1] and word[:size] == prompt[-size:]
            for word in params.banned_sequences
            for size in range(1, min(len(word), len(prompt) + 1))
        )

    def can_run(self, limits: Limits) -> bool:
        return limits.max_bad_word_tokens > 0

    def entries(self, params: BadWordsParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        return {"num_banned_sequences": len(params.banned_sequences), "first_matched": 0}

    def arguments(self, call: SampleCall) -> Arguments:
        count, first = (call.argument(self.name, name) for name in self.own)
        return super().arguments(call) | {"num_bad_words": count, "prompt_lengths": first}


class ForcedTokens(BaseStage[object]):
    name = "forced_tokens"
    phase = "override"
    reference = bans.apply_forced_tokens

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        return {}  # `begin_step` finds the forced tokens anew in each step.
