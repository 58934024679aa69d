"""Rows as grammars, earlier ops and models leave them. Each shape changes one float32 row in place.

A shape gets the row, the batch's favourite tokens, and the lowest finite value of the dtype that the row will have.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from portable_sampling.ops.rows import BANNED
from portable_sampling.ops.stream import TILE

RowShape = Callable[[Tensor, Tensor, float], object]


def _keep(row: Tensor, kept: Tensor | slice, others: float = BANNED) -> None:
    values = row[kept].clone()
    row.fill_(others)[kept] = values


def _end(row: Tensor) -> slice:
    """The last sixteenth. From 4,400 tokens on, more than 4,096 come before it."""
    return slice(len(row) - max(len(row) // 16, 1), None)


def _best_in_one_tile(row: Tensor) -> None:
    tile = row[len(row) // 2 // TILE * TILE :][:TILE]
    tile.copy_(6 + torch.arange(len(tile)) / 32)


def _padded_vocabulary(row: Tensor) -> None:
    """The unused rows of an output layer give logits of 0, which here beat most real tokens."""
    row.sub_(4)[_end(row)] = 0


ROW_SHAPES: dict[str, RowShape] = {
    "banned-start": lambda row, favourites, lowest: _keep(row, _end(row)),
    "one-lowest": lambda row, favourites, lowest: row[len(row) // 3].fill_(lowest),
    "banned-end": lambda row, favourites, lowest: _keep(row, slice(max(len(row) // 16, 1))),
    "last-left": lambda row, favourites, lowest: _keep(row, slice(-1, None)),
    "lowest-mask": lambda row, favourites, lowest: _keep(row, favourites, lowest),
    "lowest-start": lambda row, favourites, lowest: _keep(row, _end(row), lowest),
    "banned-ends": lambda row, favourites, lowest: _keep(row, slice(len(row) // 2, len(row) // 2 + 70)),
    "first-left": lambda row, favourites, lowest: _keep(row, slice(1)),
    "one-left": lambda row, favourites, lowest: _keep(row, favourites[2:3]),
    "few-left": lambda row, favourites, lowest: _keep(row, favourites[1:6]),
    "one-in-each-tile": lambda row, favourites, lowest: _keep(row, slice(len(row) % TILE // 2, None, TILE)),
    "finite-mask": lambda row, favourites, lowest: _keep(row, _end(row), max(lowest / 2, -1e9)),
    "nan-start": lambda row, favourites, lowest: _keep(row, _end(row), torch.nan),
    "all-lowest": lambda row, favourites, lowest: row.fill_(lowest),
    "all-equal": lambda row, favourites, lowest: row.zero_(),
    "rising": lambda row, favourites, lowest: row.copy_(row.sort().values),
    "falling": lambda row, favourites, lowest: row.copy_(row.sort(descending=True).values),
    "best-in-one-tile": lambda row, favourites, lowest: _best_in_one_tile(row),
    "soft-capped": lambda row, favourites, lowest: row.add_(38).clamp_(max=30),
    "far-below-zero": lambda row, favourites, lowest: row.sub_(120),
    "padded-vocabulary": lambda row, favourites, lowest: _padded_vocabulary(row),
}
