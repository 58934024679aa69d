"""The cuts' settings, and the interval of logits that they come down to.

A row keeps the tokens whose logit x has `low < x <= high`, so ties are never split. Only typical-p and XTC set `high`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from portable_sampling.ops import cuts

from ..common.launch import optional_index
from ..common.scalars import LARGEST, just_below, larger, read_index, smaller

# A row that keeps only one token is described by that token's id. Other rows have one of these two marks: the row's
# interval decides what it keeps, or the row is left alone.
BY_THRESHOLD = constexpr(-1)
UNCUT = constexpr(-2)

OVER_KEPT = constexpr(cuts.OVER_KEPT)
OVER_TOP_K = constexpr(cuts.OVER_TOP_K)
OVER_ALL = constexpr(cuts.OVER_ALL)

#: Even 2^20 tokens this many nats below the best hold less than the smallest 1 - p that float32 can express.
WEIGHTLESS_DEPTH = constexpr(32.0)

# The bits of `CutTables.cuts`.
_HAS_TOP_P = constexpr(1)
_HAS_MIN_P = constexpr(2)
_HAS_TOP_P_OVER = constexpr(4)


class CutTables(NamedTuple):
    """The settings of top-k, top-p and min-p as kernel arguments. An absent table is a dummy, which is never read."""

    top_k: Tensor
    top_k_step: int
    top_p: Tensor
    min_p: Tensor
    top_p_over: Tensor
    cuts: int  # Which of the last three tables the call has.

    @classmethod
    def of(
        cls,
        floats: Tensor,
        words: Tensor,
        top_k: Tensor | None = None,
        top_p: Tensor | None = None,
        min_p: Tensor | None = None,
        top_p_over: Tensor | None = None,
    ) -> "CutTables":
        """`floats` and `words` are any float32 and int32 tensors."""
        return cls(
            *optional_index(top_k, words),
            floats if top_p is None else top_p,
            floats if min_p is None else min_p,
            words if top_p_over is None else top_p_over,
            bits_of({_HAS_TOP_P.value: top_p, _HAS_MIN_P.value: min_p, _HAS_TOP_P_OVER.value: top_p_over}),
        )

    @property
    def active(self) -> bool:
        return bool(self.top_k_step or self.cuts)

    @property
    def has_top_p(self) -> bool:
        return bool(self.cuts & _HAS_TOP_P.value)

    @property
    def has_top_p_over(self) -> bool:
        return bool(self.cuts & _HAS_TOP_P_OVER.value)


def bits_of(tables: Mapping[int, Tensor | None]) -> int:
    """The sum of the bits whose tables are present."""
    return sum(bit for bit, table in tables.items() if table is not None)


@triton.jit
def read_cuts(
    slot: tensor,
    vocab: tensor,
    top_k: tensor,
    top_k_step: tensor,
    top_p: tensor,
    min_p: tensor,
    top_p_over: tensor,
    cuts: tensor,
) -> tuple[tensor, tensor, tensor, tensor]:
    """k, p and min-p, which are 0, 1 and 0 when off, and what p is a share of."""
    k, p, row_min_p, over = 0, 1.0, 0.0, tl.full((), OVER_KEPT, tl.int32)
    if top_k_step > 0:
        k = read_index(top_k, top_k_step, slot)
    if (cuts & _HAS_TOP_P) != 0:
        p = tl.load(top_p + slot)
    if (cuts & _HAS_MIN_P) != 0:
        row_min_p = tl.load(min_p + slot)
    if (cuts & _HAS_TOP_P_OVER) != 0:
        over = tl.load(top_p_over + slot)
    return (
        tl.where((k > 0) & (k < vocab), k, 0),
        tl.where(p < 1, p, 1.0),
        tl.where(row_min_p > 0, smaller(row_min_p, 1.0), 0.0),
        tl.where((p < 1) & ((over == OVER_TOP_K) | (over == OVER_ALL)), over, OVER_KEPT),
    )


@triton.jit
def is_kept(x: tensor, token: tensor, low: tensor, high: tensor, only: tensor) -> tensor:
    """Which tokens a row keeps, given their clean logits, and the row's interval and only token."""
    return ((only == BY_THRESHOLD) & (x > low) & (x <= high)) | (token == only)


@triton.jit
def threshold_at_depth(best: tensor, depth: tensor) -> tensor:
    """The threshold that keeps `best - x <= depth`, exactly, even where logits are large and the depth is not."""
    edge = best - depth
    return tl.where(best - edge <= depth, just_below(edge), edge)


@triton.jit
def min_p_threshold(best: tensor, temperature: tensor, min_p: tensor) -> tensor:
    return threshold_at_depth(best, -tl.log(min_p) * temperature)


@triton.jit
def weightless_threshold(best: tensor, temperature: tensor) -> tensor:
    return threshold_at_depth(best, WEIGHTLESS_DEPTH * temperature)


@triton.jit
def between(low: tensor, high: tensor, fraction: tensor) -> tensor:
    """A point of [low, high], with no overflow on the way."""
    low = larger(low, -LARGEST)
    return smaller(low + (high * 0.5 - low * 0.5) * (2.0 * fraction), high)
