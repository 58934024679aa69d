"""XTC."""

import math

import torch
from torch import Tensor

from portable_sampling.ops.catalog import Arguments
from portable_sampling.ops.rows import clean
from portable_sampling.stages.xtc import coin, without_top_choices

from ..harness import matchers
from ..harness.dimensions import vary
from ..harness.margins import SCORE_MARGIN, is_cut_between
from ..harness.matching import allow, for_each_row
from ..harness.small_vocab import SmallVocab, hard
from ..harness.standard import cover
from ..inputs.batches import INF, NAN, Batch
from ..inputs.exact import logs


def _may_keep(given: Arguments, row: int, keep: Tensor) -> bool:
    """The coin has no margin. A higher threshold keeps more, and what stays is the lower part of the row."""
    names = ("seeds", "temperature", "xtc_probability", "xtc_threshold")
    seed, temperature, probability, threshold = (for_each_row(given, name)[row].item() for name in names)
    logits, is_cut = given["logits"][row], coin(int(seed), int(given["positions"][row])) < probability
    kept = (without_top_choices(logits, temperature, threshold * math.exp(sign * SCORE_MARGIN)) for sign in (-1, 1))
    return is_cut and is_cut_between(-clean(logits), keep, *kept)


def _tables(batch: Batch) -> Arguments:
    return {
        "xtc_probability": batch.by_slot("probability", (1.0, 1.0, 0.5, 0.0, 0.9), NAN, -1.0, INF),
        "xtc_threshold": batch.by_slot("threshold", (0.1, 0.01, 0.003, 1e-5, 0.0, 0.6), NAN, -1.0, INF),
    }


allow("apply_xtc", left_alone=matchers.greedy_rows, matcher=matchers.cut(_may_keep))
vary("xtc_threshold", slight=(5e-6, 5e-5))
cover("apply_xtc", _tables)

_ROW = logs([0.4, 0.25, 0.25, 0.06, 0.04])


@hard("the-last-top-choice-stays", 5, "apply_xtc", quick=True)
def _(small: SmallVocab) -> None:
    """With its tie; and alone, if it is the only one."""
    got = small.run(logits=small.rows([_ROW] * 4), xtc_probability=[1.0] * 4, xtc_threshold=[0.1, 0.05, 0.3, 0.0])
    small.expect_kept(got, [[1, 2, 3, 4], [3, 4], [0, 1, 2, 3, 4], [4]])


@hard("a-coin-for-each-seed-and-position", 5, "apply_xtc")
def _(small: SmallVocab) -> None:
    rows = {"slots": [0, 1] * 16, "positions": list(range(32)), "seeds": [3, 2**40 + 3]}
    small.run(logits=small.rows([_ROW] * 32), xtc_probability=[0.5, 0.3], xtc_threshold=[0.1] * 2, **rows)


@hard("xtc-sees-what-top-k-left", 5, "sample")
def _(small: SmallVocab) -> None:
    """The second token reaches the threshold only among the best two."""
    stages = {"xtc": {"xtc_probability": torch.ones(6), "xtc_threshold": torch.full((6,), 0.3)}}
    got = small.run(logits=small.rows([logs([0.4, 0.24, 0.12, 0.12, 0.12])] * 6), top_k=[2] * 6, stages=stages)
    small.expect_kept(got, [[1]] * 6)
