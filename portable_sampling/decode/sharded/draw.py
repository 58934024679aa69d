"""The seeded draw across ranks.

Each rank sends three candidate tiles, each with its mass and the token that would win in it. Every rank then picks the
same winner from the candidates.
"""

import torch
from torch import Tensor

from ...batched.noise import gumbels
from ...ops.rows import BANNED
from ...ops.stream import DRAW_STREAM, TILE
from .link import Link
from .sort_keys import UNIT, id_in, masses_of, ranked
from .window import Window

#: A rank's candidates are its first tile, its last tile, and the best of the tiles between them.
_CANDIDATES = 3


def draw(link: Link, window: Window, scores: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draw a token for each row, as [N, 1]. `scores` covers the window, and its best over all ranks is 0."""
    num_rows = len(scores)
    num_tiles = _divide_up(window.vocab_size, TILE)
    tile_noise = gumbels(seeds, positions, DRAW_STREAM, num_tiles)

    candidates = _candidates(window, scores, tile_noise, seeds, positions)
    by_rank = link.gather(candidates.flatten(1)).unflatten(2, (2, _CANDIDATES))  # [N, ranks, 2, 3]
    masses = by_rank[:, :, 0].flatten(1)
    token_keys = by_rank[:, :, 1].flatten(1)

    # The masses of a tile that several ranks share are added. An unused candidate has no mass and the largest id.
    tiles = (id_in(token_keys) // TILE).clamp(max=num_tiles - 1)
    tile_masses = masses.new_zeros((num_rows, num_tiles)).scatter_add_(1, tiles, masses)
    winner = _winning_tile(tile_masses, tile_noise)
    best_key = token_keys.masked_fill(tiles != winner, 0).amax(1, keepdim=True)
    return id_in(best_key)


def _candidates(window: Window, scores: Tensor, tile_noise: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Return [N, 2, 3]: the masses of this rank's candidate tiles, and the `ranked` keys of their winning tokens."""
    tiles = _as_tiles(scores)
    num_rows, own_tiles, _ = tiles.shape
    masses = masses_of(tiles).sum(2)
    offset = window.low // TILE  # The number of tiles before the window.

    # Another rank may hold part of the first or last tile, so both are always sent. Of the rest, only the best can win.
    first = window.own.start // TILE
    last = (window.own.stop - 1) // TILE
    tile_numbers = masses.new_zeros((num_rows, _CANDIDATES))
    tile_numbers[:, 0].fill_(min(first, own_tiles - 1))
    tile_numbers[:, 1].fill_(max(last, 0))
    if last - first > 1:
        inner_masses = masses[:, first + 1 : last]
        inner_noise = tile_noise[:, offset + first + 1 : offset + last]
        tile_numbers[:, 2:] = first + 1 + _winning_tile(inner_masses, inner_noise)

    opened = tiles.gather(1, tile_numbers[..., None].expand(-1, -1, TILE))
    token_keys = _winning_tokens(opened, (offset + tile_numbers) * TILE, seeds, positions)
    candidates = torch.stack((masses.gather(1, tile_numbers), token_keys), dim=1)
    tiles_in_slice = max(last - first + 1, 0)
    candidates[..., tiles_in_slice:].zero_()  # A slice of fewer than three tiles must not send one twice.
    return candidates


def _as_tiles(scores: Tensor) -> Tensor:
    """Reshape the scores to [N, tiles, TILE], padding the last tile with banned tokens."""
    num_tiles = _divide_up(scores.shape[1], TILE)
    if spare := num_tiles * TILE - scores.shape[1]:
        scores = torch.nn.functional.pad(scores, (0, spare), value=BANNED)
    return torch.unflatten(scores, 1, (num_tiles, TILE))


def _winning_tile(masses: Tensor, noise: Tensor) -> Tensor:
    # Dividing by UNIT keeps the logarithms of the likely winners near 0, where float32 is most precise.
    log_masses = masses.float().div_(UNIT).log_()
    return (log_masses + noise).argmax(1, keepdim=True)


def _winning_tokens(tiles: Tensor, first_ids: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Return the `ranked` key of the token that wins in each tile. `tiles` is [N, 3, TILE], and is overwritten."""
    seeds, positions = (by_row[:, None].expand_as(first_ids).flatten() for by_row in (seeds, positions))
    tiles += gumbels(seeds, positions, DRAW_STREAM + 1, TILE, first_ids.reshape(-1, 1)).view_as(tiles)
    return ranked(tiles.amax(2), first_ids + tiles.argmax(2))


def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size
