"""The seeded draw across ranks: each nominates three tiles, with the token that would win in each."""

import torch
from torch import Tensor

from ...batched.noise import gumbels
from ...ops.rows import BANNED
from ...ops.stream import DRAW_STREAM, TILE
from .link import Link
from .sort_keys import UNIT, id_in, masses_of, ranked
from .window import Window

#: A rank's first tile, its last, and the best of those between.
_NOMINEES = 3


def draw(link: Link, window: Window, scores: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draw a token for each row, as [N, 1]. `scores` covers the window, and its best over all ranks is 0."""
    num_rows = len(scores)
    num_tiles = _divide_up(window.vocab_size, TILE)
    tile_noise = gumbels(seeds, positions, DRAW_STREAM, num_tiles)

    nominations = _nominate(window, scores, tile_noise, seeds, positions)
    by_rank = link.gather(nominations.flatten(1)).unflatten(2, (2, _NOMINEES))  # [N, ranks, 2, 3]
    masses = by_rank[:, :, 0].flatten(1)
    token_keys = by_rank[:, :, 1].flatten(1)

    # Ranks that share a tile add up its mass. An empty nomination has no mass, and the last id that there can be.
    tiles = (id_in(token_keys) // TILE).clamp(max=num_tiles - 1)
    tile_masses = masses.new_zeros((num_rows, num_tiles)).scatter_add_(1, tiles, masses)
    winner = _winning_tile(tile_masses, tile_noise)
    best_key = token_keys.masked_fill(tiles != winner, 0).amax(1, keepdim=True)
    return id_in(best_key)


def _nominate(window: Window, scores: Tensor, tile_noise: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """[N, 2, 3]: the masses of this rank's three tiles, and the `ranked` keys of their winning tokens."""
    tiles = _as_tiles(scores)
    num_rows, own_tiles, _ = tiles.shape
    masses = masses_of(tiles).sum(2)
    offset = window.low // TILE  # From a tile's place in the window to its place in the vocabulary.

    # A slice's first and last tiles may be shared, so they always stand. Of those between, only the best can win.
    first = window.own.start // TILE
    last = (window.own.stop - 1) // TILE
    nominees = masses.new_zeros((num_rows, _NOMINEES))
    nominees[:, 0].fill_(min(first, own_tiles - 1))
    nominees[:, 1].fill_(max(last, 0))
    if last - first > 1:
        inner_masses = masses[:, first + 1 : last]
        inner_noise = tile_noise[:, offset + first + 1 : offset + last]
        nominees[:, 2:] = first + 1 + _winning_tile(inner_masses, inner_noise)

    nominated = tiles.gather(1, nominees[..., None].expand(-1, -1, TILE))
    token_keys = _winning_tokens(nominated, (offset + nominees) * TILE, seeds, positions)
    nominations = torch.stack((masses.gather(1, nominees), token_keys), dim=1)
    tiles_in_slice = max(last - first + 1, 0)
    nominations[..., tiles_in_slice:].zero_()  # A slice of fewer than three tiles names none twice.
    return nominations


def _as_tiles(scores: Tensor) -> Tensor:
    """[N, tiles, TILE], filled up with banned tokens."""
    num_tiles = _divide_up(scores.shape[1], TILE)
    if spare := num_tiles * TILE - scores.shape[1]:
        scores = torch.nn.functional.pad(scores, (0, spare), value=BANNED)
    return torch.unflatten(scores, 1, (num_tiles, TILE))


def _winning_tile(masses: Tensor, noise: Tensor) -> Tensor:
    # Scaled so that the likely winners' logarithms are small, and so precise.
    log_masses = masses.float().div_(UNIT).log_()
    return (log_masses + noise).argmax(1, keepdim=True)


def _winning_tokens(tiles: Tensor, first_ids: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """The `ranked` key of the token that wins in each of the [N, 3, TILE] tiles. It overwrites them."""
    seeds, positions = (by_row[:, None].expand_as(first_ids).flatten() for by_row in (seeds, positions))
    tiles += gumbels(seeds, positions, DRAW_STREAM + 1, TILE, first_ids.reshape(-1, 1)).view_as(tiles)
    return ranked(tiles.amax(2), first_ids + tiles.argmax(2))


def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size
