"""Typical-p."""

import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED, clean
from portable_sampling.stages.typical_p import surprises

from ..harness import matchers
from ..harness.dimensions import vary
from ..harness.margins import MASS_MARGIN, SCORE_MARGIN, is_between
from ..harness.matching import allow, for_each_row
from ..harness.small_vocab import SmallVocab, hard
from ..harness.standard import cover
from ..inputs.batches import INF, NAN
from ..inputs.exact import logs


def _may_keep(given: Arguments, row: int, keep: Tensor) -> bool:
    """Rounding moves the entropy, and so reorders tokens that are about as typical as the last kept one."""
    values = clean(given["logits"][row])
    values, keep = values[values > BANNED], keep[values > BANNED]
    temperature, p = (float(for_each_row(given, name)[row]) for name in ("temperature", "typical_p"))
    if not p < 1 or not keep.any() or torch.isin(values[~keep], values[keep]).any():
        return False
    probabilities, excess = surprises(values, temperature)
    ranked, order = excess.abs().sort()
    mass = probabilities[order].cumsum(dim=0)
    nearest, furthest = (ranked[(mass[:-1] < p + slack * MASS_MARGIN).sum()] for slack in (-1, 1))
    surely_kept, maybe_kept = excess.abs() < nearest - SCORE_MARGIN, excess.abs() <= furthest + SCORE_MARGIN
    return is_between(keep, surely_kept, maybe_kept) and bool(probabilities[keep].sum() >= p - MASS_MARGIN)


allow("apply_typical_p", left_alone=matchers.greedy_rows, matcher=matchers.cut(_may_keep))
vary("typical_p", slight=(0.99995, 0.995), strong=(1e-4, 0.011))
cover(
    "apply_typical_p",
    lambda batch: {"typical_p": batch.by_slot("p", (0.9, 1.0, 0.5, 0.2, 0.003, 0.999), NAN, 0.0, -1.0, INF)},
)


@hard("the-best-token-may-go", 7, "apply_typical_p", quick=True)
def _(small: SmallVocab) -> None:
    """The entropy is 1.75. The six tied tokens are 0.55 from it and stay together, and the best is 0.83 from it."""
    got = small.run(logits=small.rows([logs([0.4, *[0.1] * 6])] * 3), typical_p=[0.3, 0.0, 0.7])
    small.expect_kept(got, [[*range(1, 7)], [*range(1, 7)], [*range(7)]])


@hard("at-the-temperature", 7, "apply_typical_p")
def _(small: SmallVocab) -> None:
    """At 0.5 the best token has 0.73, and is the most typical."""
    got = small.run(logits=small.rows([logs([0.4, *[0.1] * 6])] * 2), typical_p=[0.3] * 2, temperature=[0.5, 0.0])
    small.expect_kept(got, [[0], [*range(7)]])
