"""Top-n-sigma."""

import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import BANNED
from portable_sampling.stages.top_n_sigma import within_sigmas

from ..harness import matchers
from ..harness.dimensions import vary
from ..harness.margins import is_cut_between
from ..harness.matching import allow, for_each_row
from ..harness.small_vocab import SmallVocab, hard
from ..harness.standard import cover
from ..inputs.batches import INF, NAN

_DEVIATION_MARGIN = 1e-5  # Relative: two float32 sums of up to 2^20 terms, added in blocks.


def _may_keep(given: Arguments, row: int, keep: Tensor) -> bool:
    logits, n = given["logits"][row], float(for_each_row(given, "top_n_sigma")[row])
    surely_kept, maybe_kept = (within_sigmas(logits, n * (1 + slack * _DEVIATION_MARGIN)) for slack in (-1, 1))
    return is_cut_between(logits, keep, surely_kept, maybe_kept)


allow("apply_top_n_sigma", left_alone=matchers.greedy_rows, matcher=matchers.cut(_may_keep))
vary("top_n_sigma", slight=(5e-5, 0.005), strong=(4.1, 11.0))
cover(
    "apply_top_n_sigma",
    lambda batch: {"top_n_sigma": batch.by_slot("n", (1.0, 0.0, 1.5, 0.003, 3.0, 7.0), NAN, -1.0, INF)},
)


@hard("population-of-the-finite", 6, "apply_top_n_sigma", quick=True)
def _(small: SmallVocab) -> None:
    """The deviation is 2.24. A sample's would be 2.58, and keep a third token at n = 1.7."""
    got = small.run(logits=small.rows([[4, 2, 0, -2, BANNED, NAN]] * 3), top_n_sigma=[1.7, 2.0, 0.1])
    small.expect_kept(got, [[0, 1], [0, 1, 2], [0]])


@hard("far-from-zero", 4, "apply_top_n_sigma")
def _(small: SmallVocab) -> None:
    """Sums of squares would cancel in the first row, overflow in the second and vanish in the third."""
    rows = [[offset + scale * x for x in (4, 2, 0, -2)] for offset, scale in ((1e6, 1), (0, 1e30), (0, 1e-30))]
    got = small.run(logits=small.rows([*rows, [7] * 4]), top_n_sigma=[1.7] * 4)
    small.expect_kept(got, [*[[0, 1]] * 3, [0, 1, 2, 3]])


@hard("a-models-own-mask", 9, "apply_top_n_sigma", quick=True)
def _(small: SmallVocab) -> None:
    """The deviation is 3.04 without the last logit. A row that has only masks keeps its best ones."""
    masks = [BANNED, *(torch.finfo(dtype).min for dtype in (torch.float32, torch.bfloat16, torch.float16))]
    rows = [[6, 5, 2, 1, 0, -1, -2, -3, mask] for mask in masks]
    got = small.run(logits=small.rows([*rows, [*masks, *masks, BANNED]]), top_n_sigma=[1.0] * 5)
    small.expect_kept(got, [*[[0, 1]] * 4, [3, 7]])


@hard("a-float16-models-own-mask", 9, "sample")
def _(small: SmallVocab) -> None:
    """A backend that does not fuse the rule applies it to a float32 copy."""
    logits = small.rows([[6, 5, 2, 1, 0, -1, -2, -3, torch.finfo(torch.float16).min]] * 8).half()
    stages = {"top_n_sigma": {"top_n_sigma": torch.full((8,), 0.1)}}
    small.expect_kept(small.run(logits=logits, temperature=[50.0] * 8, stages=stages), [[0]] * 8)
