"""Rows as tiles of 128 tokens, and sums whose order never depends on the batch."""

import torch
from torch import Tensor

from portable_sampling.batched.devices import on_host
from portable_sampling.ops.rows import BANNED, LARGEST
from portable_sampling.ops.stream import TILE

# Below this a weight counts as 0. Asking a CPU for the exponential of anything lower is many times slower.
_LOWEST_SCORE = -80.0
_LOWEST_WEIGHT = 2e-35


def as_tiles(rows: Tensor, fill: float = BANNED) -> Tensor:
    """[..., V] as [..., ceil(V / 128), 128]."""
    if spare := -rows.shape[-1] % TILE:
        rows = torch.nn.functional.pad(rows, (0, spare), value=fill)
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // TILE, TILE)


def tile_sums(tiles: Tensor) -> Tensor:
    if on_host(tiles):  # One thread adds each tile, always in the same order.
        return tiles.sum(-1)
    while (half := tiles.shape[-1] // 2) > 0:  # A device's own sum picks its order by the shape of the batch.
        tiles = tiles[..., :half] + tiles[..., half:]
    return tiles[..., 0]


def row_sums(rows: Tensor) -> Tensor:
    """[N, V] to [N, 1]."""
    while rows.shape[1] > 1:
        rows = tile_sums(as_tiles(rows, 0.0))
    return rows


def best_of(values: Tensor) -> Tensor:
    """As [N, 1], and finite even for a row with nothing left."""
    return values.amax(1, keepdim=True).clamp(min=-LARGEST)


def scores_of(values: Tensor, temperature: Tensor | None = None) -> Tensor:
    """`(value - best) / temperature` for clean values. A row with nothing left stays all -inf."""
    scores = values - best_of(values)
    return scores if temperature is None else scores.div_(temperature)


def weights_of(scores: Tensor, in_place: bool = False) -> Tensor:
    bounded = scores.clamp_(min=_LOWEST_SCORE) if in_place else scores.clamp(min=_LOWEST_SCORE)
    return torch.threshold_(bounded.exp_(), _LOWEST_WEIGHT, 0.0)
