"""Converts SGLang's trees of drafts to the layout that `accept_tree` takes."""

import torch
from torch import Tensor


def parents_of(first_child: Tensor, next_sibling: Tensor) -> Tensor:
    """Return each draft's parent, [B, S], where -1 is the root. A draft that no node links to gets -2.

    Both arguments are [B, S+1] and hold node numbers, or -1 for none. Node 0 is the root.
    """
    requests, width = first_child.shape
    # The extra last column takes the writes of the links that are -1.
    nodes = torch.arange(width + 1, device=first_child.device).repeat(requests, 1)
    # Each node starts by pointing at its previous sibling. Every round doubles the distance, up to the first sibling.
    eldest = nodes.scatter(1, next_sibling.long() % (width + 1), nodes[:, :-1])
    for _ in range((width - 2).bit_length()):
        eldest = eldest.gather(1, eldest)
    parent_of_eldest = torch.full_like(nodes, -1).scatter_(1, first_child.long() % (width + 1), nodes[:, :-1])
    return parent_of_eldest.gather(1, eldest[:, 1:width]) - 1
