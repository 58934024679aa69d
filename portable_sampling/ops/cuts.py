"""Temperature, and the cuts: min-p, top-k and top-p."""

import math

import torch
from torch import Tensor

from . import tensors as t
from .catalog import Arguments, op
from .rows import BANNED, LARGEST, MAX_TEMPERATURE, clean, is_greedy, live_rows, pack_bits, scores

#: The entries of `top_p_over`. Top-p is a share of what min-p and top-k left, of what top-k left, or of the whole row.
OVER_KEPT, OVER_TOP_K, OVER_ALL = 0, 1, 2


def surviving(
    logits: Tensor,
    temperature: float,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    top_p_over: int = OVER_KEPT,
) -> Tensor:
    """Return which tokens of one row are kept by min-p, top-k and top-p."""
    # Rank the logits and not their scores: subtracting a huge best logit can make different logits equal.
    values, row_scores = clean(logits), scores(logits, temperature)
    unbanned = in_top_k = values > BANNED
    if top_k == 1:
        return unbanned & (torch.arange(len(values)) == values.argmax())
    if 0 < top_k < len(values):
        in_top_k = unbanned & (values >= values.topk(top_k).values[-1])
    keep = in_top_k & (row_scores >= math.log(min(min_p, 1.0))) if min_p > 0 else in_top_k
    if top_p < 1 and keep.any():
        total = {OVER_TOP_K: in_top_k, OVER_ALL: unbanned}.get(top_p_over, keep)
        ranked, order = values[total].sort(descending=True)
        mass = row_scores[total][order].exp().cumsum(dim=0)
        keep = keep & (values >= ranked[(mass < top_p * mass[-1]).sum()])
    return keep


def _settings(
    slot: int, top_k: Tensor | None, top_p: Tensor | None, min_p: Tensor | None, top_p_over: Tensor | None
) -> tuple[int, float, float, int]:
    return (
        0 if top_k is None else int(top_k[slot]),
        1.0 if top_p is None else float(top_p[slot]),
        0.0 if min_p is None else float(min_p[slot]),
        OVER_KEPT if top_p_over is None else int(top_p_over[slot]),
    )


def largest_quotient(dtype: torch.dtype) -> float:
    """The dtype's largest value, less a margin for a division that is off by a few units in the last place."""
    return min(torch.finfo(dtype).max, LARGEST - 16 * 2.0**104)


def overflow_shift(best: Tensor, temperature: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what to subtract from each row before dividing it, given the row's best logit.

    It is the best logit if the quotient would overflow, and 0 otherwise. The test is made in float32, so that every
    backend decides alike.
    """
    overflows = (best.abs() > temperature * largest_quotient(dtype)) & (best > BANNED)
    return best.masked_fill(~overflows, 0)


@op(writes=("logits",))
def apply_temperature(logits: t.Logits, slots: t.RowIndex, temperature: t.SlotFloat) -> None:
    """Divide each row by its temperature, in place.

    Greedy rows and rows at temperature 1 are left unchanged. If dividing would take a row's best logit outside the
    dtype's range, in either direction, that logit is first subtracted from the whole row. For that reason the op needs
    whole rows, and must not be given slices of a vocabulary.

    The test is `abs(best) > temperature * m` in float32, where m is the dtype's largest value. For float32 logits, m is
    16 units in the last place below that.
    """
    for row, slot in live_rows(slots, temperature):
        if not is_greedy(float(temperature[slot])) and temperature[slot] != 1:
            values, row_temperature = clean(logits[row]), temperature[slot].clamp(max=MAX_TEMPERATURE)
            shift = overflow_shift(values.max(), row_temperature, logits.dtype)
            logits[row] = ((values.double() - shift) / row_temperature).float()


@op(writes=("logits",))
def apply_min_p(logits: t.Logits, slots: t.RowIndex, temperature: t.SlotFloat, min_p: t.SlotFloat) -> None:
    """Ban the tokens that are less than `min_p` times as likely as the best token, in place.

    Probabilities are taken at the row's temperature, but the op writes only -inf. Greedy rows are left unchanged.
    `min_p <= 0` turns the cut off, and a value above 1 counts as 1.
    """
    for row, slot in live_rows(slots, temperature):
        row_temperature = float(temperature[slot])
        if not is_greedy(row_temperature) and min_p[slot] > 0:
            logits[row, ~surviving(logits[row], row_temperature, min_p=float(min_p[slot]))] = BANNED


def _cuts_example(vocab_size: int) -> Arguments:
    """Top-k decides slot 1, because its top-p is a share of the whole row. Min-p or top-p decides slot 2."""
    return {
        "top_k": torch.tensor([3, 4, 20, 0]),
        "top_p": torch.tensor([0.5, 0.6, 0.9, 0.8], dtype=torch.float32),
        "min_p": torch.tensor([0.0, 0.0, 0.3, 0.0], dtype=torch.float32),
        "top_p_over": torch.tensor([OVER_KEPT, OVER_ALL, OVER_KEPT, OVER_TOP_K], dtype=torch.int32),
    }


@op(writes=("logits",), example=_cuts_example)
def apply_top_k_top_p(
    logits: t.Logits,
    slots: t.RowIndex,
    temperature: t.SlotFloat,
    top_k: t.SlotIndex | None = None,
    top_p: t.SlotFloat | None = None,
    min_p: t.SlotFloat | None = None,
    top_p_over: t.SlotInt | None = None,
) -> None:
    """Apply top-k and then top-p, in place.

    Top-k keeps the k best tokens. Of those, top-p keeps the fewest best tokens whose share of the probability reaches
    p. Probabilities are taken at the row's temperature, but the op writes only -inf.

    The best token is always kept, and so is every token that ties with the last kept one. The exception is `top_k ==
    1`, which keeps only the lowest id among the best tokens. Greedy rows are left unchanged. `top_k <= 0` and `top_k >=
    V` turn top-k off, and `top_p >= 1` turns top-p off.

    With `min_p`, the op also applies [min-p](#apply_min_p). `top_p_over` says which total top-p takes its share of. At
    1 the total is what top-k left, before min-p, and at 2 it is the whole row. At any other value, or without the
    argument, it is what min-p and top-k left. A token stays only if all three cuts keep it.
    """
    for row, slot in live_rows(slots, temperature):
        row_temperature, (k, p, least, over) = (
            float(temperature[slot]),
            _settings(slot, top_k, top_p, min_p, top_p_over),
        )
        if not is_greedy(row_temperature) and (0 < k < logits.shape[1] or p < 1 or least > 0):
            logits[row, ~surviving(logits[row], row_temperature, k, p, least, over)] = BANNED


@op(example=_cuts_example)
def sampling_mask(
    logits: t.Logits,
    slots: t.RowIndex,
    temperature: t.SlotFloat,
    top_k: t.SlotIndex | None = None,
    top_p: t.SlotFloat | None = None,
    min_p: t.SlotFloat | None = None,
    top_p_over: t.SlotInt | None = None,
) -> Tensor:
    """Return the tokens that a draw could give after the cuts, as a mask.

    The result is int32 [N, W], in the layout that `bitmask` takes. A greedy row has one bit set, and a padding row has
    none. The settings have the meanings that they have in `apply_top_k_top_p`.
    """
    keep = torch.zeros(logits.shape, dtype=torch.bool)
    for row, slot in live_rows(slots, temperature):
        row_temperature = float(temperature[slot])
        if is_greedy(row_temperature):
            keep[row] = surviving(logits[row], 1.0, top_k=1)
        else:
            keep[row] = surviving(logits[row], row_temperature, *_settings(slot, top_k, top_p, min_p, top_p_over))
    return pack_bits(keep)
