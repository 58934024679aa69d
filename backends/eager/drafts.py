"""Which request and which drafts each row of logits belongs to."""

import torch
from torch import Tensor

from portable_sampling.ops.rows import in_vocabulary
from portable_sampling.ops.trees import Tree

from .tables import arange, leading, rows_of


def draft_runs(drafts: Tensor, vocab_size: int) -> Tensor:
    """The drafts, with -1 from the first id outside the vocabulary on."""
    return drafts.long().masked_fill(~leading(in_vocabulary(drafts, vocab_size)), -1)


def owners(row_starts: Tensor, num_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its request, its step in that request (-1 if nobody owns it), and how many rows follow it there."""
    bounds, rows = row_starts.long().clamp(0, num_rows), arange(num_rows, row_starts)
    starts, ends = bounds[:-1], bounds[1:]
    ordered, order = starts.masked_fill(ends <= starts, num_rows).sort()  # Requests without rows go last.
    request = rows_of(order, torch.searchsorted(ordered, rows, right=True) - 1)
    step, following = rows - rows_of(starts, request), rows_of(ends, request) - rows - 1
    return request, step.masked_fill((step < 0) | (following < 0), -1), following


def ancestors(drafts: Tensor, parents: Tensor, vocab_size: int, request: Tensor, step: Tensor) -> Tensor:
    """For rows as `owners` gives them: the drafts that lead to each, as [N, S]. A dead or spare row has only -1."""
    tree, nodes = Tree.of(parents), drafts.shape[1] + 1
    paths = tree.paths(drafts, tree.reached(in_vocabulary(drafts, vocab_size)))
    spare = (step < 0) | (step >= nodes)
    return rows_of(paths.flatten(0, 1), request * nodes + step).masked_fill(spare[:, None], -1)


def earlier_drafts(
    logits: Tensor, drafts: Tensor | None, row_starts: Tensor | None, parents: Tensor | None = None
) -> Tensor:
    """The drafts before each row, as [N, S] padded with -1."""
    if drafts is None or row_starts is None:
        return logits.new_empty((logits.shape[0], 0), dtype=torch.int64)
    request, step, _ = owners(row_starts, logits.shape[0])
    if parents is not None:
        return ancestors(drafts, parents, logits.shape[1], request, step)
    runs = rows_of(draft_runs(drafts, logits.shape[1]), request)
    return runs.masked_fill(arange(drafts.shape[1], drafts) >= step[:, None], -1)
