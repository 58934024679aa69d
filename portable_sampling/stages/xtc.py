"""XTC ("exclude top choices"): now and then, ban all the likely tokens but the least likely of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import values
from ..ops import tensors as t
from ..ops.catalog import Arguments, op
from ..ops.rows import BANNED, clean, is_greedy, live_rows, scores
from ..ops.stream import uniform
from .base import BaseStage, setting

#: The random stream whose first number decides whether a row is cut.
XTC_STREAM = 7


@dataclass(frozen=True, kw_only=True)
class XtcParams:
    #: The chance that a step bans all tokens that reach `xtc_threshold`, except the least likely of them. 0 is off.
    xtc_probability: float = setting(0.0, values.share)
    #: XTC bans only tokens whose probability is at least this. Above 0.5 nothing is ever banned.
    xtc_threshold: float = setting(0.1, values.share)


def coin(seed: int, position: int) -> float:
    return float(uniform(seed, position, XTC_STREAM, torch.tensor(0)))


def without_top_choices(logits: Tensor, temperature: float, threshold: float) -> Tensor:
    """Which tokens of one row stay when it is cut."""
    row = clean(logits)
    keep = row > BANNED
    least = BANNED if threshold <= 0 else math.log(threshold)
    top_choices = keep & (scores(logits, temperature).log_softmax(dim=0) >= least)
    return keep & (row <= row[top_choices].min()) if top_choices.any() else keep


def _example(vocab_size: int) -> Arguments:
    return {
        "xtc_probability": torch.tensor([1.0, 0.0, 0.5, 0.5], dtype=torch.float32),
        "xtc_threshold": torch.tensor([0.1, 0.1, 0.05, 0.02], dtype=torch.float32),
    }


@op(writes=("logits",), example=_example, optional=True)
def apply_xtc(
    logits: t.Logits,
    slots: t.RowIndex,
    temperature: t.SlotFloat,
    seeds: t.Seeds,
    positions: t.RowIndex,
    xtc_probability: t.SlotFloat,
    xtc_threshold: t.SlotFloat,
) -> None:
    """With probability `xtc_probability`, ban all of a row's top choices except the least likely one, in place.

    A top choice is a token whose probability at the row's temperature is at least `xtc_threshold`. Tokens that tie with
    the least likely top choice are kept too. At a threshold of 0 or less, every unbanned token is a top choice.

    A row is cut if the number `u(7, 0)` of its [random stream](#the-random-stream) is below `xtc_probability`. The op
    writes only -inf. Greedy rows are left unchanged.
    """
    for row, slot in live_rows(slots, temperature):
        row_temperature = float(temperature[slot])
        if (
            not is_greedy(row_temperature)
            and coin(int(seeds[slot]), int(positions[row])) < xtc_probability[slot].item()
        ):
            logits[row, ~without_top_choices(logits[row], row_temperature, float(xtc_threshold[slot]))] = BANNED


class Xtc(BaseStage[XtcParams]):
    name = "xtc"
    phase = "cut"
    reference = apply_xtc
    settings = XtcParams

    def is_used(self, params: XtcParams) -> bool:
        return params.xtc_probability > 0
