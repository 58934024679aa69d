"""A step's rows arranged by request and by draft, for running users' stages without a sync."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..batched.drafts import Tree, draft_runs, rows_by_node, run_before
from ..ops.rows import in_vocabulary
from .call import SampleCall


class DraftRows(NamedTuple):
    """Node 0 of a request is its first row, and node j + 1 is the row that follows draft j."""

    #: int64 [B, S+1]: each node's row, or N if the node has no row or its draft is dead.
    rows: Tensor
    #: int64 [B, S]: the node that each draft follows.
    parents: Tensor
    #: int64 [B, S+1, S]: the drafts that lead to each node, padded with -1.
    paths: Tensor
    #: bool [B, S+1], for a tree. It is false for a draft that repeats an earlier sibling, and for its descendants.
    reachable: Tensor | None = None

    @classmethod
    def of(cls, call: SampleCall) -> "DraftRows":
        num_rows, device = call.slots.shape[0], call.slots.device
        drafts, row_starts = call.drafts, call.row_starts
        if drafts is None or row_starts is None:
            drafts, row_starts = call.slots.new_empty((num_rows, 0)), torch.arange(num_rows + 1, device=device)
        nodes, vocab_size = torch.arange(drafts.shape[1] + 1, device=device), call.logits.shape[1]
        rows = rows_by_node(row_starts, num_rows, drafts.shape[1] + 1)
        if call.parents is None:
            paths = run_before(draft_runs(drafts, vocab_size)[:, None], nodes[:, None])
            return cls(rows, nodes[:-1].expand_as(drafts), paths)
        tree = Tree.of(call.parents)
        alive = tree.reached(in_vocabulary(drafts, vocab_size))
        reachable = tree.reached(tree.first_among_siblings(drafts))
        return cls(rows.masked_fill(~alive, num_rows), tree.parents, tree.paths(drafts, alive), reachable)

    def by_row(self, by_node: Tensor, num_rows: int, fill: int) -> Tensor:
        """Rearrange a [B, S+1, ...] tensor as [N, ...]. A row that no request owns gets `fill`."""
        spread = by_node.new_full((num_rows + 1, *by_node.shape[2:]), fill)
        spread[self.rows] = by_node
        return spread[:-1]

    def last_nodes(self, runs: Tensor, live: Tensor) -> Tensor:
        """Return int64 [B]: the `live` node that gave the last token of each run. `runs` and `live` are [B, S+1]."""
        accepted = runs[:, :-1].masked_fill(runs[:, 1:] < 0, -1)
        if self.reachable is not None:
            live = live & self.reachable
        return ((self.paths == accepted[:, None]).all(2) & live).int().argmax(1)
