"""Matching the end of a request's tokens, which may span its history and a run: stop sequences and thinking markers."""

import torch
from torch import Tensor

from portable_sampling.ops.thinking import CLOSED

from .tables import arange, pick, tally


def window(history: Tensor, slots: Tensor, length: Tensor, run: Tensor, reach: int) -> Tensor:
    """The last `reach` tokens of each history, then the run. Positions below 0 hold arbitrary values."""
    columns = (length + arange(reach, run) - reach).clamp(0, history.shape[1] - 1)
    return torch.cat((history[slots[:, None], columns].long(), run), dim=1)


def completes_sequence(tokens: Tensor, length: Tensor, entries: Tensor, in_use: Tensor, floor: Tensor) -> Tensor:
    """Whether each token of the run ends one of the sequences, as [B, n]. The window reaches as far as `entries`."""
    reach, steps = entries.shape[1], tokens.shape[1] - entries.shape[1]
    is_id, step = in_use & (entries >= 0), arange(steps, tokens)[:, None]
    sequence = (~is_id).cumsum(1)
    sizes = tally(sequence, is_id, reach + 1)
    from_end = sizes.cumsum(1).gather(1, sequence) - is_id.cumsum(1)
    facing = pick(tokens, (reach + step - from_end[:, None]).flatten(1)).unflatten(1, (steps, reach))
    wrong = (facing != entries[:, None]) & is_id[:, None]
    faults = sizes.new_zeros((len(tokens), steps, reach + 1))
    faults.scatter_add_(2, sequence[:, None].expand(-1, steps, -1), wrong.int())
    longest = (length - floor.clamp(min=0))[:, None] + step + 1
    return ((faults == 0) & (sizes[:, None] > 0) & (sizes[:, None] <= longest)).any(2)


def advance(opened: Tensor, tokens: Tensor, length: Tensor, count: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """The thinking state after `count` tokens of the run. The window reaches as far as the longer marker."""
    reach = max(len(start), len(end))
    tails = tokens.unfold(1, reach, 1)[:, 1:]
    after = length + arange(tails.shape[1], tokens) + 1
    made = after <= length + count
    opens = made & (after >= len(start)) & (tails[..., -len(start) :] == start).all(2)
    closes_from = (after - len(end)).masked_fill(~(made & (tails[..., -len(end) :] == end).all(2)), -1)
    for step in range(tails.shape[1]):
        at = slice(step, step + 1)
        inside = opened.masked_fill(closes_from[:, at] >= opened, CLOSED)
        opened = torch.where(opened >= 0, inside, torch.where(opens[:, at], after[:, at], opened))
    return opened


def next_of_end(tail: Tensor, used: Tensor, end: Tensor) -> Tensor:
    """The token of `end` that follows its longest prefix at the end of `tail`, within the last `used` tokens."""
    column = arange(len(end), end)
    made = column[:, None]
    index = column - len(end) + made
    agrees = ((tail[:, None] == end[index.clamp(min=0)]) | (index < 0)).all(2)
    return end[(column * (agrees & (column <= used))).amax(1)].long()
