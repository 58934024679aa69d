"""Which request each row of logits belongs to, and which drafts come before it.

Node 0 of a request is its first row, and node j + 1 is the row that follows draft j.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ops.rows import in_vocabulary
from ..ops.tensors import MAX_ROWS
from .integers import arange, leading, sort_integers
from .slots import rows_of

_ROW_BITS = MAX_ROWS.bit_length()


class Tree(NamedTuple):
    """The shape of each request's tree of drafts."""

    #: bool [B, S]: whether the draft's parent is the root or an earlier draft.
    linked: Tensor
    #: int64 [B, S]: the node that each draft follows, which is 0 if it is not linked.
    parents: Tensor
    #: bool [B, S+1, S]: the drafts that lead to each node.
    ancestry: Tensor

    @classmethod
    def of(cls, parents: Tensor) -> "Tree":
        width = parents.shape[1]
        nodes = arange(width + 1, parents)
        linked = (parents >= -1) & (parents < nodes[:-1])
        follows = (parents.long() + 1).masked_fill(~linked, 0)
        ancestry = (nodes[:, None] == nodes[1:]).expand(parents.shape[0], -1, -1)
        above, reach = pad(follows, (1, 0)), 1
        while reach < width:  # Each round looks twice as far up.
            ancestry = ancestry | ancestry.gather(1, above[..., None].expand(-1, -1, width))
            above, reach = above.gather(1, above), 2 * reach
        return cls(linked, follows, ancestry)

    def reached(self, passable: Tensor) -> Tensor:
        """bool [B, S+1]: whether every draft on the way to a node is linked and `passable`, which is [B, S]."""
        return ~(self.ancestry & ~(passable & self.linked)[:, None]).any(2)

    def first_among_siblings(self, drafts: Tensor) -> Tensor:
        """bool [B, S]: whether no earlier draft has the same parent and id."""
        order = arange(drafts.shape[1], drafts)
        equal = (drafts[:, :, None] == drafts[:, None]) & (self.parents[:, :, None] == self.parents[:, None])
        return ~(equal & self.linked[:, None] & (order < order[:, None])).any(2)

    def paths(self, drafts: Tensor, alive: Tensor) -> Tensor:
        """int64 [B, S+1, S]: the drafts that lead to each node that is `alive`, in order and padded with -1."""
        return packed_left(drafts.long()[:, None].expand_as(self.ancestry), self.ancestry & alive[..., None])


def packed_left(values: Tensor, kept: Tensor) -> Tensor:
    """The kept values in order along the last dimension, followed by -1."""
    width = values.shape[-1]
    places = (kept.cumsum(-1, dtype=torch.int32) - 1).long().masked_fill(~kept, width)
    return values.new_full((*values.shape[:-1], width + 1), -1).scatter(-1, places, values)[..., :width].contiguous()


def draft_runs(drafts: Tensor, vocab_size: int) -> Tensor:
    """The drafts, with -1 from the first id outside the vocabulary on."""
    return drafts.long().masked_fill(~leading(in_vocabulary(drafts, vocab_size)), -1)


def run_before(runs: Tensor, nodes: Tensor) -> Tensor:
    """The drafts of a chain that lead to each node, padded with -1. `runs` is [..., S], and `nodes` is [..., 1]."""
    return torch.where(arange(runs.shape[-1], runs) < nodes, runs, -1)


def rows_by_node(row_starts: Tensor, num_rows: int, num_nodes: int) -> Tensor:
    """int64 [B, num_nodes]: the row of each request's nodes, or `num_rows` where the request has too few rows."""
    bounds = row_starts.long().clamp(0, num_rows)
    rows = bounds[:-1, None] + arange(num_nodes, bounds)
    return rows.masked_fill(rows >= bounds[1:, None], num_rows)


def owners(row_starts: Tensor, num_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its request, its node (-1 if no request owns it), and how many of the request's rows follow it."""
    bounds, rows = row_starts.long().clamp(0, num_rows), arange(num_rows, row_starts)
    starts, ends = bounds[:-1], bounds[1:]
    ordered, order = sort_integers(starts.masked_fill(ends <= starts, num_rows), _ROW_BITS)  # Empty requests go last.
    request = rows_of(order, torch.searchsorted(ordered, rows, right=True) - 1)
    node, following = rows - rows_of(starts, request), rows_of(ends, request) - rows - 1
    return request, node.masked_fill((node < 0) | (following < 0), -1), following


def ancestors(drafts: Tensor, parents: Tensor, vocab_size: int, request: Tensor, node: Tensor) -> Tensor:
    """The drafts of a tree that lead to each row, as [N, S] padded with -1. A dead or spare row has none."""
    tree, num_nodes = Tree.of(parents), drafts.shape[1] + 1
    paths = tree.paths(drafts, tree.reached(in_vocabulary(drafts, vocab_size)))
    spare = (node < 0) | (node >= num_nodes)
    return rows_of(paths.flatten(0, 1), request * num_nodes + node).masked_fill(spare[:, None], -1)


def earlier_drafts(
    logits: Tensor, drafts: Tensor | None, row_starts: Tensor | None, parents: Tensor | None = None
) -> Tensor:
    """The drafts before each row, as [N, S] padded with -1."""
    if drafts is None or row_starts is None:
        return logits.new_empty((logits.shape[0], 0), dtype=torch.int64)
    request, node, _ = owners(row_starts, logits.shape[0])
    if parents is not None:
        return ancestors(drafts, parents, logits.shape[1], request, node)
    return run_before(rows_of(draft_runs(drafts, logits.shape[1]), request), node[:, None])
