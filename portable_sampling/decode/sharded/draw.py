"""The seeded draw across ranks: each nominates three tiles, with the token that would win in each."""

from typing import Any

import torch
from torch import Tensor

from ...ops.rows import BANNED
from ...ops.stream import DRAW_STREAM, TILE, philox
from .link import Link
from .sort_keys import UNIT, id_in, masses_of, ranked
from .window import Window

_WORD = 0xFFFFFFFF


def _gumbels(seeds: Tensor, positions: Tensor, stream: int, blocks: Tensor) -> Tensor:
    """float32 noise for the four indices of each of the [N, n] blocks, as [N, 4n]."""
    key: Any = seeds & _WORD, seeds >> 32 & _WORD
    counter = blocks, positions.long() & _WORD, torch.full_like(blocks, stream), torch.zeros_like(blocks)
    words = philox(counter, key).flatten(1)
    uniform = (words & 0x7FFFFFFF).float().add_(0.5).mul_(2**-31).clamp_(max=1 - 2**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _winning_tile(masses: Tensor, noise: Tensor) -> Tensor:
    # Scaled so that the likely winners' logarithms are small, and so precise.
    return (masses.float().div_(UNIT).log_() + noise).argmax(1, keepdim=True)


def draw(link: Link, window: Window, scores: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """A token for each row of the window's scores, whose best over all ranks is 0. The rest is [N, 1]."""
    rows, device = len(scores), scores.device
    num_tiles, offset = -(-window.vocab_size // TILE), window.low // TILE
    blocks = torch.arange(-(-num_tiles // 4), device=device).expand(rows, -1)
    tile_noise = _gumbels(seeds, positions, DRAW_STREAM, blocks)[:, :num_tiles]

    own_tiles = -(-scores.shape[1] // TILE)
    if spare := own_tiles * TILE - scores.shape[1]:
        scores = torch.nn.functional.pad(scores, (0, spare), value=BANNED)
    tiles = scores.unflatten(1, (own_tiles, TILE))
    masses = masses_of(tiles).sum(2)

    # A slice's first and last tiles may be shared, so they always stand. Of those between, only the best can win.
    first, last = window.own.start // TILE, (window.own.stop - 1) // TILE
    nominees = masses.new_zeros((rows, 3))
    nominees[:, 0].fill_(min(first, own_tiles - 1))
    nominees[:, 1].fill_(max(last, 0))
    if last - first > 1:
        between = tile_noise[:, offset + first + 1 : offset + last]
        nominees[:, 2:] = first + 1 + _winning_tile(masses[:, first + 1 : last], between)

    firsts = (offset + nominees) * TILE
    blocks = (firsts[..., None] // 4 + torch.arange(TILE // 4, device=device)).flatten(1)
    noisy = tiles.gather(1, nominees[..., None].expand(-1, -1, TILE))
    noisy += _gumbels(seeds, positions, DRAW_STREAM + 1, blocks).unflatten(1, (3, TILE))
    message = torch.stack((masses.gather(1, nominees), ranked(noisy.amax(2), firsts + noisy.argmax(2))), dim=1)
    message[..., max(last - first + 1, 0) :].zero_()  # A slice of fewer than three tiles names none twice.

    all_masses, tokens = link.gather(message.flatten(1)).unflatten(2, (2, 3)).transpose(1, 2).flatten(2).unbind(1)
    their_tiles = (id_in(tokens) // TILE).clamp(max=num_tiles - 1)
    winner = _winning_tile(masses.new_zeros((rows, num_tiles)).scatter_add_(1, their_tiles, all_masses), tile_noise)
    return id_in(tokens.masked_fill(their_tiles != winner, 0).amax(1, keepdim=True))
