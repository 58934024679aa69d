"""Top-p in whole numbers. Integer sums are exact, so every route and every order of addition finds the same cutoff."""

import torch
from torch import Tensor

from portable_sampling.batched.integers import running_sums
from portable_sampling.ops.rows import BANNED, LARGEST

from .tables import pick
from .tiles import scores_of, weights_of

_MASS_BITS = 43
_UNIT = 2.0 ** (_MASS_BITS - 1)  # The best token's mass. 2^20 of them fit an int64.
MASSLESS_SCORE = -31.0  # From here down, a mass rounds to 0.

_BLOCK = 2**15  # Widened to int64 at a time, which keeps scratch small and in the cache.
_BUCKETS = 1024
_SORTED_UP_TO = 2048


def masses_of(scores: Tensor) -> Tensor:
    """Whole numbers, still as float32. Add them only as int64."""
    return weights_of(scores).mul_(_UNIT).round_()


def running_masses(masses: Tensor) -> Tensor:
    """The running sums of each row's masses, as int64."""
    return running_sums(masses.long(), _MASS_BITS)


def total_of(masses: Tensor) -> Tensor:
    """On a CPU: the sum of one list of masses."""
    if masses.shape[0] <= _BLOCK:
        return masses.sum(dtype=torch.int64)
    return torch.stack([block.sum(dtype=torch.int64) for block in masses.split(_BLOCK)]).sum()


def droppable(total: Tensor, top_p: Tensor | float) -> Tensor:
    """The mass that top-p may cut: always less than the total, so that the best token stays."""
    return (total.float() * (1 - top_p)).long().minimum(total - 1)


def nucleus_cutoff(rising: Tensor, temperature: Tensor, top_p: Tensor) -> Tensor:
    """The lowest value that top-p keeps in each sorted row, as [N, 1]; -inf where it is off."""
    below = running_masses(masses_of(scores_of(rising, temperature)))
    dropped = (below <= droppable(below[:, -1:], top_p.nan_to_num(1.0).clamp(0, 1))).sum(1, keepdim=True)
    return pick(rising, dropped).masked_fill(~(top_p < 1), BANNED)


def cutoff_of(values: Tensor, masses: Tensor, spare: int, massless: float) -> float:
    """On a CPU: the lowest value that outweighs `spare` together with all below it. Up to `massless`, none has mass.

    Histograms narrow a long list down to one bucket, so the time is linear.
    """
    while values.shape[0] > _SORTED_UP_TO:
        lowest, high = float(values.amin()), float(values.amax())
        low = max(lowest, massless, -LARGEST)
        if low == high:
            return high
        if high - low < 1e-30:  # Too narrow to divide by.
            break
        buckets = values.clamp(min=low).sub_(low).mul_((_BUCKETS - 1) / (high - low)).short()
        below = masses.new_zeros(_BUCKETS + 1, dtype=torch.int64)
        for index, block in zip(buckets.split(_BLOCK), masses.split(_BLOCK), strict=True):
            below[1:].scatter_add_(0, index.long(), block.long())
        bucket = int((below.cumsum_(0) <= spare).sum()) - 1
        spare -= int(below[bucket])
        inside = (buckets == bucket).nonzero().view(-1)
        values, masses = values.index_select(0, inside), masses.index_select(0, inside)
    rising, order = values.sort()
    return float(rising[int((masses.index_select(0, order).long().cumsum_(0) <= spare).sum())])
