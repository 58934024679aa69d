"""Typical-p: keep the tokens whose surprise is nearest to the row's entropy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import values
from ..ops import tensors as t
from ..ops.catalog import Arguments, op
from ..ops.rows import BANNED, clean, is_greedy, live_rows, scores
from .base import BaseStage, setting


@dataclass(frozen=True, kw_only=True)
class TypicalPParams:
    #: Keeps the tokens whose negative log-probability is closest to the entropy, until their probabilities add up to
    #: this. 1 is off, and 0 keeps only the closest token and any that tie with it.
    typical_p: float = setting(1.0, values.share)


def surprises(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each token's probability, and how far its surprise is above the entropy. No token may be banned."""
    row_scores = scores(logits, temperature)
    probabilities = row_scores.softmax(dim=0)
    return probabilities, (probabilities * row_scores).sum() - row_scores


def _example(vocab_size: int) -> Arguments:
    return {"typical_p": torch.tensor([0.5, 1.0, 0.6, 0.3], dtype=torch.float32)}


@op(writes=("logits",), example=_example, optional=True)
def apply_typical_p(logits: t.Logits, slots: t.RowIndex, temperature: t.SlotFloat, typical_p: t.SlotFloat) -> None:
    """Keep the most typical tokens, until their total probability reaches p, in place.

    The most typical token is the one whose `-log(probability)` is closest to the row's entropy. Probabilities are taken
    at the row's temperature, but the op writes only -inf.

    The most typical token is always kept, and so is every token that is exactly as typical as the last kept one. The
    most likely token may be banned. Greedy rows are left unchanged, and `typical_p >= 1` turns the cut off.
    """
    for row, slot in live_rows(slots, temperature):
        keep = clean(logits[row]) > BANNED
        if not is_greedy(float(temperature[slot])) and typical_p[slot] < 1 and keep.any():
            probabilities, excess = surprises(logits[row, keep], float(temperature[slot]))
            ranked, order = excess.abs().sort()
            mass = probabilities[order].cumsum(dim=0)
            keep[keep.clone()] = excess.abs() <= ranked[(mass < float(typical_p[slot]) * mass[-1]).sum()]
            logits[row, ~keep] = BANNED


class TypicalP(BaseStage[TypicalPParams]):
    name = "typical_p"
    phase = "cut"
    reference = apply_typical_p
    settings = TypicalPParams
