"""Trees of drafts in plain torch, with no host sync. Node 0 is a request's root, and node j + 1 follows draft j."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Tree(NamedTuple):
    #: bool [B, S]: whether the draft's parent is the root or an earlier draft.
    linked: Tensor
    #: int64 [B, S]: the node that each draft follows, which is 0 if it is not linked.
    parents: Tensor
    #: bool [B, S+1, S]: the drafts that lead to each node.
    ancestry: Tensor

    @classmethod
    def of(cls, parents: Tensor) -> "Tree":
        width = parents.shape[1]
        nodes = torch.arange(width + 1, device=parents.device)
        linked = (parents >= -1) & (parents < nodes[:-1])
        follows = (parents.long() + 1).masked_fill(~linked, 0)
        ancestry = (nodes[:, None] == nodes[1:]).expand(parents.shape[0], -1, -1)
        above, reach = pad(follows, (1, 0)), 1
        while reach < width:  # Each round looks twice as far up.
            ancestry = ancestry | ancestry.gather(1, above[..., None].expand(-1, -1, width))
            above, reach = above.gather(1, above), 2 * reach
        return cls(linked, follows, ancestry)

    def reached(self, passable: Tensor) -> Tensor:
        """bool [B, S+1]: the nodes to which only linked drafts lead that are `passable`, [B, S]."""
        return ~(self.ancestry & ~(passable & self.linked)[:, None]).any(2)

    def first_among_siblings(self, drafts: Tensor) -> Tensor:
        """bool [B, S]: whether no earlier draft has the same parent and id."""
        order = torch.arange(drafts.shape[1], device=drafts.device)
        equal = (drafts[:, :, None] == drafts[:, None]) & (self.parents[:, :, None] == self.parents[:, None])
        return ~(equal & self.linked[:, None] & (order < order[:, None])).any(2)

    def paths(self, drafts: Tensor, alive: Tensor) -> Tensor:
        """int64 [B, S+1, S]: the drafts that lead to each node that is `alive`, in order and padded with -1."""
        return packed_left(drafts.long()[:, None].expand_as(self.ancestry), self.ancestry & alive[..., None])


def packed_left(values: Tensor, kept: Tensor) -> Tensor:
    """Along the last dimension: the kept values in order, then -1."""
    width = values.shape[-1]
    places = (kept.cumsum(-1) - 1).masked_fill(~kept, width)
    return values.new_full((*values.shape[:-1], width + 1), -1).scatter(-1, places, values)[..., :width].contiguous()
