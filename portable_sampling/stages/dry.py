"""DRY ("don't repeat yourself"): a penalty that grows exponentially with the repeat that a token would extend."""

import functools
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import values
from ..ops import tensors as t
from ..ops.catalog import Arguments, op
from ..ops.rows import BANNED, LARGEST, clean, earlier_drafts, example_ids, in_vocabulary, live_rows, unpack_bits
from .base import BaseStage, Limits, setting
from .history_window import example_histories, last_n, reach_of, repeat_lengths, window_entry, window_of

_OVERFLOW_NATS = 100  # float32 ends at e^88.7. The rest allows for the rounding of a power.
_not_negative = functools.partial(values.real, least=0)


@dataclass(frozen=True, kw_only=True)
class DryParams:
    #: A token that would extend a repeat of n tokens loses `multiplier * base^(n - allowed_length)`, if n reaches the
    #: allowed length. 0 is off.
    dry_multiplier: float = setting(0.0, _not_negative)
    #: How steeply the penalty grows with the length of the repeat. It must be at least 1.
    dry_base: float = setting(1.75, _not_negative)
    #: Repeats that are shorter than this are not penalized.
    dry_allowed_length: int = setting(2, values.count)
    #: How many of the last tokens are searched. None and -1 are the whole history, and 0 is off.
    dry_last_n: int | None = setting(None, last_n)
    #: Token ids that no repeat includes, and that are never penalized.
    dry_sequence_breakers: Sequence[int] = setting((), values.token_set)


def _example(vocab_size: int) -> Arguments:
    breakers = torch.zeros((4, t.words_for(vocab_size)), dtype=torch.int32)
    breakers[0, int(example_ids(vocab_size, 4)) // 32] = -1
    return example_histories(vocab_size) | {
        "dry_multiplier": torch.tensor([0.8, 0.0, 1.5, 0.5], dtype=torch.float32),
        "dry_base": torch.tensor([1.75, 1.75, 2.0, 1.25], dtype=torch.float32),
        "dry_allowed_length": torch.tensor([1, 2, 1, 0], dtype=torch.int32),
        "dry_last_n": torch.tensor([-1, -1, 5, -1], dtype=torch.int32),
        "dry_breakers": breakers,
        "reach": 6,
        "longest": 4,
    }


def _power(base: Tensor, exponents: Tensor) -> Tensor:
    power, square = torch.ones(len(exponents), dtype=torch.float32), base
    while exponents.any():
        power = torch.where(exponents % 2 == 1, power * square, power)
        exponents, square = exponents // 2, square * square
    return power


@op(writes=("logits",), together=(("drafts", "row_starts"),), example=_example, optional=True)
def apply_dry(
    logits: t.Logits,
    slots: t.RowIndex,
    dry_multiplier: t.SlotFloat,
    dry_base: t.SlotFloat,
    dry_allowed_length: t.SlotInt,
    dry_last_n: t.SlotInt,
    dry_breakers: t.Seen,
    history: t.History,
    lengths: t.SlotInt,
    drafts: t.Drafts | None = None,
    row_starts: t.RowStarts | None = None,
    parents: t.Parents | None = None,
    reach: int | None = None,
    longest: int | None = None,
) -> None:
    """Penalize each token that would extend a repeated sequence, in place.

    A row's text is `history[:length]`, followed by the drafts before the row. The window is the last `dry_last_n`
    tokens of that text, or the whole text if `dry_last_n` is negative. The rule is off unless `multiplier > 0` and
    `base >= 1`.

    Suppose that the window's last n tokens also occur earlier in the window, and that none of them has its bit set in
    `dry_breakers`. The token that follows that earlier occurrence would extend a repeat of length n. Each token is
    judged by its longest repeat. If n is at least the allowed length, `multiplier * base^(n - allowed_length)` is
    subtracted from the token's logit. A breaker is never penalized, and a banned token stays banned. A negative allowed
    length counts as 0. At 0, every token of the window but its first extends a repeat of at least 0 tokens.

    Every backend must round alike, so each operation rounds to float32. The power is the product of `base`, `base^2`,
    `base^4` and so on, for the set bits of the exponent, starting with the lowest bit. The penalty and the logit are
    clamped to the finite range of float32.

    Two arguments bound the work on an accelerator. A positive `reach` limits the size of every window, and a positive
    `longest` limits n.
    """
    earlier, vocab_size = earlier_drafts(logits, drafts, row_starts, parents), logits.shape[1]
    for row, slot in live_rows(slots, dry_multiplier):
        if not (dry_multiplier[slot] > 0 and dry_base[slot] >= 1):
            continue
        window = window_of(history, lengths, slot, earlier[row], int(dry_last_n[slot]), reach)
        is_breaker = torch.isin(window, unpack_bits(dry_breakers[slot], vocab_size).nonzero())
        unbroken = int((~is_breaker).flip(0).cumprod(0).sum())
        excess = repeat_lengths(window, longest).clamp(max=unbroken) - max(int(dry_allowed_length[slot]), 0)
        extends = (excess >= 0) & ~is_breaker & in_vocabulary(window, vocab_size)
        extends[:1] = False  # The first token follows nothing.
        ids, which = window[extends].unique(return_inverse=True)
        exponents = torch.zeros_like(ids).scatter_reduce(0, which, excess[extends], "amax")
        penalties = (dry_multiplier[slot] * _power(dry_base[slot], exponents)).clamp(max=LARGEST)
        before = clean(logits[row, ids])
        after = (before - penalties).clamp(min=-LARGEST)
        logits[row, ids[before > BANNED]] = after[before > BANNED].to(logits.dtype)


class Dry(BaseStage[DryParams]):
    name = "dry"
    reference = apply_dry
    settings = DryParams

    def is_used(self, params: DryParams) -> bool:
        return params.dry_multiplier > 0 and params.dry_last_n != 0

    def check(self, params: DryParams, limits: Limits) -> None:
        if params.dry_base < 1:
            raise ValueError(f"dry_base must be at least 1, not {params.dry_base}: dry_multiplier=0 turns DRY off")
        values.check_vocabulary("dry_sequence_breakers", params.dry_sequence_breakers, limits.vocab_size)

    def widths(self, limits: Limits) -> Mapping[str, int | None]:
        return {**super().widths(limits), "dry_breakers": t.words_for(limits.vocab_size)}

    def entries(self, params: DryParams, prompt_length: int, limits: Limits) -> Mapping[str, Any]:
        is_used = self.is_used(params)
        return {
            "dry_multiplier": params.dry_multiplier if is_used else 0.0,
            "dry_base": params.dry_base,
            "dry_allowed_length": min(params.dry_allowed_length, limits.max_len),
            "dry_last_n": window_entry(params.dry_last_n, limits),
            "dry_breakers": _bitset(params.dry_sequence_breakers, limits.vocab_size) if is_used else (),
        }

    def sizes(self, params: DryParams, max_length: int) -> Mapping[str, int]:
        """The op need not follow a repeat beyond the length at which the penalty overflows float32."""
        reach, growth = reach_of(params.dry_last_n, max_length), math.log(values.as_float32(params.dry_base))
        exponent = math.ceil(_OVERFLOW_NATS / growth) if growth > 0 else 0
        return {"reach": reach, "longest": min(params.dry_allowed_length + exponent, reach)}


def _bitset(ids: Sequence[int], vocab_size: int) -> Sequence[int]:
    words = array("I", [0]) * t.words_for(vocab_size)
    for token in ids:
        words[token // 32] |= 1 << token % 32
    return array("i", words.tobytes())
