"""Temperature, and the cuts: min-p, top-k and top-p."""

import math

import torch
from torch import Tensor

from . import tensors as t
from .catalog import op
from .rows import BANNED, LARGEST, MAX_TEMPERATURE, clean, is_greedy, live_rows, pack_bits, scores


def surviving(logits: Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    """Which tokens of one row survive min-p, then top-k, then top-p."""
    # Rank the logits themselves: beside a huge best one, distinct logits get equal scores.
    values, row_scores = clean(logits), scores(logits, temperature)
    keep = values > BANNED
    if top_k == 1:
        return keep & (torch.arange(len(keep)) == values.argmax())
    if min_p > 0:
        keep &= row_scores >= math.log(min(min_p, 1.0))
    if 0 < top_k < len(keep):
        keep &= values >= values.topk(top_k).values[-1]
    if top_p < 1 and keep.any():
        ranked, order = values[keep].sort(descending=True)
        mass = row_scores[keep][order].exp().cumsum(dim=0)
        keep &= values >= ranked[(mass < top_p * mass[-1]).sum()]
    return keep


def _settings(slot: int, top_k: Tensor | None, top_p: Tensor | None, min_p: Tensor | None) -> tuple[int, float, float]:
    return (
        0 if top_k is None else int(top_k[slot]),
        1.0 if top_p is None else float(top_p[slot]),
        0.0 if min_p is None else float(min_p[slot]),
    )


def largest_quotient(dtype: torch.dtype) -> float:
    """The dtype's largest value, less room for a division that is a few units of float32 off."""
    return min(torch.finfo(dtype).max, LARGEST - 16 * 2.0**104)


def overflow_shift(best: Tensor, temperature: Tensor, dtype: torch.dtype) -> Tensor:
    """What to subtract from rows with these best logits before dividing them. All are float32, so backends agree."""
    overflows = (best.abs() > temperature * largest_quotient(dtype)) & (best > BANNED)
    return best.masked_fill(~overflows, 0)


@op(writes=("logits",))
def apply_temperature(logits: t.Logits, slots: t.RowIndex, temperature: t.SlotFloat) -> None:
    """Divide each row by its temperature, in place. Greedy rows and rows at temperature 1 are left alone.

    If a row's best logit would leave the dtype's range, at either end, it is first subtracted from the whole row. So
    give it whole rows, not slices of a vocabulary.
    """
    for row, slot in live_rows(slots, temperature):
        if not is_greedy(float(temperature[slot])) and temperature[slot] != 1:
            values, row_temperature = clean(logits[row]), temperature[slot].clamp(max=MAX_TEMPERATURE)
            shift = overflow_shift(values.max(), row_temperature, logits.dtype)
            logits[row] = ((values.double() - shift) / row_temperature).float()


@op(writes=("logits",))
def apply_min_p(logits: t.Logits, slots: t.RowIndex, temperature: t.SlotFloat, min_p: t.SlotFloat) -> None:
    """Ban the tokens less than `min_p` times as likely as the best one at this temperature, in place.

    It only writes -inf. Greedy rows are left alone. `min_p <= 0` is off, and values above 1 count as 1.
    """
    for row, slot in live_rows(slots, temperature):
        row_temperature = float(temperature[slot])
        if not is_greedy(row_temperature) and min_p[slot] > 0:
            logits[row, ~surviving(logits[row], row_temperature, min_p=float(min_p[slot]))] = BANNED


@op(writes=("logits",))
def apply_top_k_top_p(
    logits: t.Logits,
    slots: t.RowIndex,
    temperature: t.SlotFloat,
    top_k: t.SlotIndex | None = None,
    top_p: t.SlotFloat | None = None,
) -> None:
    """Keep the k best tokens, then the fewest of those whose share at this temperature reaches p, in place.

    It only writes -inf. Tokens equal to the last kept one stay, except that `top_k == 1` keeps only the lowest id among
    the best. The best token always stays. Greedy rows are left alone.
    `top_k <= 0`, `top_k >= V` and `top_p >= 1` are off.
    """
    for row, slot in live_rows(slots, temperature):
        row_temperature, (k, p, _) = float(temperature[slot]), _settings(slot, top_k, top_p, None)
        if not is_greedy(row_temperature) and (0 < k < logits.shape[1] or p < 1):
            logits[row, ~surviving(logits[row], row_temperature, k, p)] = BANNED


@op()
def sampling_mask(
    logits: t.Logits,
    slots: t.RowIndex,
    temperature: t.SlotFloat,
    top_k: t.SlotIndex | None = None,
    top_p: t.SlotFloat | None = None,
    min_p: t.SlotFloat | None = None,
) -> Tensor:
    """The tokens that a draw could have given after the cuts. Returns int32 [N, W], in the layout `bitmask` takes.

    A greedy row has one bit set; a padding row has none.
    """
    keep = torch.zeros(logits.shape, dtype=torch.bool)
    for row, slot in live_rows(slots, temperature):
        row_temperature = float(temperature[slot])
        if is_greedy(row_temperature):
            keep[row] = surviving(logits[row], 1.0, top_k=1)
        else:
            keep[row] = surviving(logits[row], row_temperature, *_settings(slot, top_k, top_p, min_p))
    return pack_bits(keep)
