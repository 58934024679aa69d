"""XTC."""

from torch import Tensor

from portable_sampling.batched.noise import uniforms
from portable_sampling.batched.slots import rows_of, setting
from portable_sampling.ops.rows import BANNED, LARGEST
from portable_sampling.stages.xtc import XTC_STREAM

from ..collect import implements
from .row_cuts import cut_rows
from .tiles import row_sums, scores_of, weights_of


@implements
def apply_xtc(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    xtc_probability: Tensor,
    xtc_threshold: Tensor,
) -> None:
    is_cut = uniforms(rows_of(seeds, slots), positions, XTC_STREAM, 1) < setting(xtc_probability, slots, 0.0)
    cut_rows(logits, slots, temperature, setting(xtc_threshold, slots, 1.0), is_cut, _top_choices_but_the_last)


def _top_choices_but_the_last(values: Tensor, temperature: Tensor, threshold: Tensor) -> Tensor:
    scores = scores_of(values, temperature)
    least = threshold.clamp(min=0).log() + row_sums(weights_of(scores)).log()
    top_choices = (scores >= least) & (values > BANNED)
    return values > values.masked_fill(~top_choices, LARGEST).amin(1, keepdim=True)
