"""The exact cutoffs of top-k and top-p, found by radix selection across all ranks.

Each rank sorts its logits once, as integer keys. In each round, every rank reports how many tokens, or how much mass,
it has at or above each of some evenly spaced keys. The sums show which interval holds the cutoff, and the next round
splits that interval. The last intervals are one key wide, so ties, flat rows and a large k cost nothing extra.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...batched.integers import bit_field, running_sums, sort_integers
from ...ops.rows import BANNED
from ...ops.tensors import MAX_VOCAB
from .link import Link
from .sort_keys import MASS_BITS, keys_of, masses_of, scores_of, values_of

# These map the bits of a key to (intervals in a round, rounds), where intervals ** rounds >= 2 ** bits. They are the
# fewest rounds for which the two searches send less than a twentieth of the bytes in 150,000 bfloat16 logits.
_BY_COUNT = {16: (256, 2), 32: (256, 4)}
_BY_MASS = {16: (256, 2), 32: (85, 5)}

_COUNT_BITS = MAX_VOCAB.bit_length()
_COUNTS_PER_WORD = 63 // _COUNT_BITS


def below_cutoff(
    link: Link,
    x: Tensor,
    dtype: torch.dtype,
    best: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
) -> Tensor:
    """Return which of this rank's logits, `x`, are dropped by top-k and then top-p.

    `dtype` must hold every value of `x` exactly. The other tensors are [N, 1].
    """
    keys, bits = keys_of(x, dtype), torch.finfo(dtype).bits
    rising = sort_integers(keys, bits - 1)[0].contiguous()
    cutoff = keys_of(torch.full_like(best, BANNED), dtype).long()

    def count_below(thresholds: Tensor) -> Tensor:
        return torch.searchsorted(rising, thresholds.clamp(max=2**31 - 1).int())

    if top_k is not None:
        k = top_k.long().masked_fill(top_k <= 0, 2**_COUNT_BITS)
        cutoff = _search(
            cutoff, lambda at: _sum_counts(link, x.shape[1] - count_below(at)), lambda _: k, *_BY_COUNT[bits]
        )
    if top_p is not None:
        running = running_sums(masses_of(scores_of(values_of(rising, dtype), best, temperature)), MASS_BITS)
        running = torch.nn.functional.pad(running, (1, 0))

        def mass_from(thresholds: Tensor) -> Tensor:
            return link.sum(running[:, -1:] - running.gather(1, count_below(thresholds)))

        def needed(total: Tensor) -> Tensor:
            droppable = (total.float() * (1 - top_p.nan_to_num(1.0).clamp(0, 1))).long()
            return (total - droppable).clamp(min=1)

        cutoff = torch.where(top_p < 1, _search(cutoff, mass_from, needed, *_BY_MASS[bits]), cutoff)
    return keys < cutoff


def _search(
    low: Tensor, weight_from: Callable[[Tensor], Tensor], needed: Callable[[Tensor], Tensor], ways: int, rounds: int
) -> Tensor:
    """Find the highest key for which the weight at or above it reaches a goal. Returns `low` if there is none.

    `weight_from` gives the weight of all ranks at or above each key. `needed` turns the weight at or above `low` into
    the goal.
    """
    offsets, goal = torch.arange(ways, device=low.device), None
    for gap in (ways**power for power in reversed(range(rounds))):
        weights = weight_from(low + offsets * gap)
        goal = needed(weights[:, :1]) if goal is None else goal
        low = low + (weights[:, 1:] >= goal).sum(1, keepdim=True) * gap
    return low


def _sum_counts(link: Link, counts: Tensor) -> Tensor:
    """Add up the ranks' counts. Several are packed in each int64, in fields that no sum can overflow."""
    ways = counts.shape[1]
    padded = torch.nn.functional.pad(counts, (0, -ways % _COUNTS_PER_WORD))
    words = padded[:, ::_COUNTS_PER_WORD]
    for field in range(1, _COUNTS_PER_WORD):
        words = words + padded[:, field::_COUNTS_PER_WORD] * 2 ** (field * _COUNT_BITS)
    words = link.sum(words)
    sums = [bit_field(words, field * _COUNT_BITS, _COUNT_BITS) for field in range(_COUNTS_PER_WORD)]
    return torch.stack(sums, dim=2).flatten(1)[:, :ways]
