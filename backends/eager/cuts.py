"""Temperature, and the cuts: min-p, top-k and top-p."""

import math

import torch
from torch import Tensor

from portable_sampling.batched.bits import pack_bits
from portable_sampling.batched.slots import is_live, setting, temperature_of
from portable_sampling.ops.cuts import OVER_ALL, OVER_KEPT, OVER_TOP_K, overflow_shift
from portable_sampling.ops.rows import BANNED, clean
from portable_sampling.ops.tensors import words_for

from ..collect import implements
from .host_or_device import chunks, idle, row_by_row
from .mass import nucleus_cutoff
from .settings import Cuts
from .summary import Summary
from .tables import pick
from .tiles import as_tiles, scores_of


def kept(values: Tensor, slots: Tensor, temperature: Tensor, cuts: Cuts) -> Tensor:
    """Which of the clean values survive the cuts. Cutoffs are logits: dividing could make distinct ones equal."""
    vocab_size, keep = values.shape[1], values > BANNED
    if cuts.min_p is not None:
        min_p = setting(cuts.min_p, slots, 0.0)
        keep &= ~(min_p > 0) | (scores_of(values, temperature) >= min_p.clamp(max=1).log())
    top_k = setting(cuts.top_k, slots, 0) if cuts.top_k is not None else None
    top_p = setting(cuts.top_p, slots, 1.0) if cuts.top_p is not None else None
    if (top_k is None or idle(top_k > 0)) and (top_p is None or idle(top_p < 1)):
        return keep
    in_total = keep
    if cuts.top_p_over is not None:
        over = setting(cuts.top_p_over, slots, OVER_KEPT)
        in_total = keep | (over == OVER_TOP_K) | (over == OVER_ALL)
    rising = values.masked_fill(~in_total, BANNED).sort(1).values
    if top_k is not None:
        cutoff = pick(rising, vocab_size - top_k.long()).masked_fill(top_k <= 0, BANNED)
        keep &= (values >= cutoff) & ((top_k != 1) | _only_best(values))
        if cuts.top_p_over is not None:
            cutoff = cutoff.masked_fill(over == OVER_ALL, BANNED)
        rising = rising.masked_fill(rising < cutoff, BANNED)
    if top_p is not None:
        keep &= values >= nucleus_cutoff(rising, temperature, top_p)
    return keep


def _cut_rows(logits: Tensor, slots: Tensor, temperature: Tensor, cuts: Cuts, active: Tensor) -> None:
    """On a CPU: the same cuts, in place and without a sort."""
    for row in active.view(-1).nonzero().view(-1).tolist():
        _cut_row(logits[row], float(temperature[row]), *cuts.of_slot(int(slots[row])))


def _cut_row(row: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, top_p_over: int) -> None:
    values = row.float().nan_to_num_(nan=BANNED, posinf=math.inf, neginf=BANNED)
    summary = Summary(as_tiles(values), temperature)
    if top_k == 1:
        token = summary.first_best()
        values[:token], values[token + 1 :] = BANNED, BANNED
    elif summary.best > BANNED:
        summary.cut(top_k, top_p, min_p, top_p_over)
        torch.threshold_(values, summary.floor, BANNED)
    row.copy_(values)


def _only_best(values: Tensor) -> Tensor:
    return (
        torch.arange(values.shape[1], dtype=torch.int32, device=values.device) == values.argmax(1, keepdim=True).int()
    )


def _cut(logits: Tensor, slots: Tensor, temperature: Tensor, cuts: Cuts, active: Tensor) -> None:
    row_temperature, random = temperature_of(temperature, slots)
    active = active & random
    if row_by_row(logits):
        _cut_rows(logits, slots, row_temperature, cuts, active)
        return
    for part in chunks(logits, logits.shape[1]):
        if not idle(active[part]):
            keep = kept(clean(logits[part]), slots[part], row_temperature[part], cuts)
            logits[part].masked_fill_(~keep & active[part], BANNED)


@implements
def apply_temperature(logits: Tensor, slots: Tensor, temperature: Tensor) -> None:
    row_temperature, _ = temperature_of(temperature, slots)
    active = row_temperature != 1
    for part in chunks(logits, logits.shape[1]):
        if not idle(active[part]):
            values = clean(logits[part])
            shift = overflow_shift(values.amax(1, keepdim=True), row_temperature[part], logits.dtype)
            if not idle(shift):
                values -= shift
            divided = values.div_(row_temperature[part]).to(logits.dtype)
            logits[part] = divided if idle(~active[part]) else torch.where(active[part], divided, logits[part])


@implements
def apply_min_p(logits: Tensor, slots: Tensor, temperature: Tensor, min_p: Tensor) -> None:
    _cut(logits, slots, temperature, Cuts(min_p=min_p), setting(min_p, slots, 0.0) > 0)


@implements
def apply_top_k_top_p(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    top_p_over: Tensor | None = None,
) -> None:
    active = slots.new_zeros((slots.shape[0], 1), dtype=torch.bool)
    if top_k is not None:
        k = setting(top_k, slots, 0)
        active = (k > 0) & (k < logits.shape[1])
    if top_p is not None:
        active = active | (setting(top_p, slots, 1.0) < 1)
    if min_p is not None:
        active = active | (setting(min_p, slots, 0.0) > 0)
    if top_k is not None or top_p is not None or min_p is not None:
        _cut(logits, slots, temperature, Cuts(top_k, top_p, min_p, top_p_over), active)


def _drawable(logits: Tensor, slots: Tensor, temperature: Tensor, random: Tensor, cuts: Cuts) -> Tensor:
    values = clean(logits)
    if row_by_row(values):
        _cut_rows(values, slots, temperature, cuts, random)
        keep = values > BANNED
    else:
        keep = kept(values, slots, temperature, cuts)
    return keep if idle(~random) else keep & (random | _only_best(values))


@implements
def sampling_mask(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    top_p_over: Tensor | None = None,
) -> Tensor:
    cuts = Cuts(top_k, top_p, min_p, top_p_over)
    mask = logits.new_empty((logits.shape[0], words_for(logits.shape[1])), dtype=torch.int32)
    row_temperature, random = temperature_of(temperature, slots)
    for part in chunks(logits, logits.shape[1]):
        mask[part] = pack_bits(_drawable(logits[part], slots[part], row_temperature[part], random[part], cuts))
    return mask.mul_(is_live(slots, temperature)[:, None])
