"""Matching the end of a request's tokens, which may span its history and a run: stop sequences and thinking markers."""

from typing import NamedTuple

import torch
from torch import Tensor

from portable_sampling.batched.integers import arange
from portable_sampling.ops.thinking import CLOSED

from .ragged import by_length
from .tables import pick, tally


def window(history: Tensor, slots: Tensor, length: Tensor, run: Tensor, reach: int) -> Tensor:
    """The last `reach` tokens of each history, then the run. Positions below 0 hold arbitrary values."""
    columns = (length + arange(reach, run) - reach).clamp(0, history.shape[1] - 1)
    return torch.cat((history[slots[:, None], columns].long(), run), dim=1)


def sequence_start(tokens: Tensor, length: Tensor, entries: Tensor, in_use: Tensor) -> Tensor:
    """For each token of the run, where the shortest sequence that it ends starts, or a number below 0, as [B, n].

    The window reaches as far as `entries`.
    """
    reach, steps = entries.shape[1], tokens.shape[1] - entries.shape[1]
    is_id, step = in_use & (entries >= 0), arange(steps, tokens)[:, None]
    sequence = (~is_id).cumsum(1, dtype=torch.int32).long()
    sizes = tally(sequence, is_id, reach + 1)
    from_end = sizes.cumsum(1, dtype=torch.int32).gather(1, sequence) - is_id.cumsum(1, dtype=torch.int32)
    facing = pick(tokens, (reach + step - from_end[:, None]).flatten(1)).unflatten(1, (steps, reach))
    wrong = (facing != entries[:, None]) & is_id[:, None]
    faults = sizes.new_zeros((len(tokens), steps, reach + 1))
    faults.scatter_add_(2, sequence[:, None].expand(-1, steps, -1), wrong.int())
    shortest = torch.where((faults == 0) & (sizes[:, None] > 0), sizes[:, None], reach + 1).amin(2)
    return (length + step[:, 0] + 1 - shortest).masked_fill(shortest > reach, -1)


def completes_sequence(
    history: Tensor, slots: Tensor, length: Tensor, run: Tensor, sequences: Tensor, used: Tensor, floor: Tensor
) -> Tensor:
    """Whether each token of the run ends one of its slot's sequences that starts at `floor` or later, as [B, n]."""
    matches = torch.zeros_like(run, dtype=torch.bool)
    for rows, width in by_length(used, sequences.shape[1], run.shape[1]):
        recent = window(history, slots[rows], length[rows], run[rows], width)
        starts = sequence_start(
            recent, length[rows], sequences[slots[rows], :width], arange(width, run) < used[rows, None]
        )
        matches[rows] = starts >= floor[rows].clamp(min=0)
    return matches


class Markers(NamedTuple):
    """What opens a thinking block, what is forced to close it, and the other sequences that do."""

    start: Tensor
    end: Tensor
    close: Tensor | None

    def reach(self) -> int:  # torch 2.6 cannot trace a named tuple's property.
        return max(len(self.start), len(self.end), 0 if self.close is None else len(self.close))


def thinking_states(opened: Tensor, tokens: Tensor, length: Tensor, markers: Markers) -> Tensor:
    """The thinking state before the run and after each of its tokens, as [B, 1 + n]. `tokens` is a `window`."""
    (start, end, close), reach = markers, markers.reach()
    tails = tokens.unfold(1, reach, 1)[:, 1:]
    after = length + arange(tails.shape[1], tokens) + 1
    opens = (after >= len(start)) & (tails[..., -len(start) :] == start).all(2)
    closes_from = (after - len(end)).masked_fill(~(tails[..., -len(end) :] == end).all(2), -1)
    if close is not None and len(close) and tails.shape[1]:
        entries = close.expand(len(tokens), -1)
        closes_from = closes_from.maximum(
            sequence_start(tokens[:, reach - len(close) :], length, entries, entries >= 0)
        )
    states = [opened]
    for step in range(tails.shape[1]):
        at = slice(step, step + 1)
        inside = opened.masked_fill(closes_from[:, at] >= opened, CLOSED)
        opened = torch.where(opened >= 0, inside, torch.where(opens[:, at], after[:, at], opened))
        states.append(opened)
    return torch.cat(states, dim=1)


def next_of_end(tail: Tensor, used: Tensor, end: Tensor) -> Tensor:
    """The token of `end` that follows its longest prefix at the end of `tail`, within the last `used` tokens."""
    column = arange(len(end), end)
    made = column[:, None]
    index = column - len(end) + made
    agrees = ((tail[:, None] == end[index.clamp(min=0)]) | (index < 0)).all(2)
    return end[(column * (agrees & (column <= used))).amax(1)].long()
