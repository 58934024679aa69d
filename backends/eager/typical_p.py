"""Typical-p. Masses are whole numbers, as for top-p, so the order of a sum never shows."""

from torch import Tensor

from portable_sampling.batched.slots import setting
from portable_sampling.ops.rows import BANNED

from ..collect import implements
from .host_or_device import row_by_row
from .mass import MASSLESS_SCORE, cutoff_of, droppable, masses_of, running_masses, total_of
from .row_cuts import cut_rows
from .tables import pick
from .tiles import row_sums, scores_of, weights_of


@implements
def apply_typical_p(logits: Tensor, slots: Tensor, temperature: Tensor, typical_p: Tensor) -> None:
    p = setting(typical_p, slots, 1.0)
    cut_rows(logits, slots, temperature, p.nan_to_num(1.0).clamp(0, 1), p < 1, _atypical)


def _atypical(values: Tensor, temperature: Tensor, p: Tensor) -> Tensor:
    scores = scores_of(values, temperature)
    weights, masses = weights_of(scores), masses_of(scores)
    # The entropy is the surprise of a token with the mean score. The best token weighs 1, if any is left.
    mean = row_sums(weights * scores.nan_to_num(neginf=0.0)) / row_sums(weights).clamp(min=1)
    closeness = (scores - mean).abs_().neg_()
    if row_by_row(values):
        return closeness < closeness.new_tensor([[_cutoff(*row)] for row in zip(closeness, masses, p, strict=True)])
    rising, order = closeness.sort(1)
    below = running_masses(masses.gather(1, order))
    return closeness < pick(rising, (below <= droppable(below[:, -1:], p)).sum(1, keepdim=True))


def _cutoff(closeness: Tensor, masses: Tensor, p: Tensor) -> float:
    """On a CPU: the same for one row, without a sort."""
    if (total := total_of(masses)) == 0:
        return BANNED
    return cutoff_of(closeness, masses, int(droppable(total, p)), MASSLESS_SCORE)
