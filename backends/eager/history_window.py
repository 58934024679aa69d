"""The last tokens of each row's text, and the repeats in them, in time that is nearly linear in the window."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from portable_sampling.batched.devices import on_host
from portable_sampling.batched.integers import arange, sort_integers
from portable_sampling.batched.slots import setting
from portable_sampling.stages.history_window import capped

from .host_or_device import chunks, idle
from .tables import pick


class Windows(NamedTuple):
    """Some rows of the batch."""

    part: slice
    #: int64 [n, width], newest first. Those beyond a row's window are negative.
    tokens: Tensor
    #: int64 [n, 1]: how many tokens each window holds.
    size: Tensor


def windows(
    slots: Tensor, sizes: Tensor, history: Tensor, lengths: Tensor, earlier: Tensor, reach: int | None
) -> Iterator[Windows]:
    """`sizes` is [N, 1]: negative for the whole text, and 0 for a row to leave out."""
    width = capped(history.shape[1] + earlier.shape[1], reach)
    if not (width and history.shape[0]) or idle(sizes != 0):
        return
    length = setting(lengths, slots, 0).long().clamp(0, history.shape[1])
    drafted = (earlier >= 0).sum(1, keepdim=True)
    count = (length + drafted).minimum(sizes.long().masked_fill(sizes < 0, width)).clamp(max=width)
    for part in chunks(slots, _needed(count, width)):
        if idle(count[part] > 0):
            continue
        back = arange(_needed(count[part], width), slots)
        tokens = pick(earlier[part], drafted[part] - 1 - back)
        if history.shape[1]:
            rows = slots[part, None].clamp(0, history.shape[0] - 1)
            columns = (length[part] + drafted[part] - 1 - back).clamp(0, history.shape[1] - 1)
            tokens = torch.where(back < drafted[part], tokens, history[rows, columns])
        yield Windows(part, torch.where(back < count[part], tokens, -1 - back), count[part])


def _needed(count: Tensor, width: int) -> int:
    return int(count.max()) if on_host(count) else width


def repeat_lengths(window: Windows, longest: int) -> Tensor:
    """For each token: how many of those before it in the text equal the text's last ones, up to `longest`.

    Spans of 1, 2, 4, ... tokens get names, each from the names of its halves. A repeat's length then takes one
    comparison of names for each of its bits. Beyond the window the result is negative.
    """
    names = [window.tokens]
    while 2 ** len(names) <= longest and not idle(names[-1][:, 1:] == names[-1][:, :1]):
        names.append(_names_of_pairs(names[-1], 2 ** (len(names) - 1), longest))
    before, lengths = arange(window.tokens.shape[1], window.tokens) + 1, torch.zeros_like(window.tokens)
    for level in reversed(range(len(names))):
        lengths = lengths + (pick(names[level], before + lengths) == pick(names[level], lengths)) * 2**level
    return lengths.clamp(max=longest).minimum(window.size - before)


def _names_of_pairs(names: Tensor, span: int, longest: int) -> Tensor:
    """Only the text's last `longest` tokens, in whole spans, are ever compared with. A span unlike all those is -1."""
    pairs = names.long() * 2**32 + names.roll(-span, 1)
    known, _ = sort_integers(pairs[:, : longest : 2 * span].contiguous(), 63)
    places = torch.searchsorted(known, pairs)
    return places.int().masked_fill(pick(known, places) != pairs, -1)
