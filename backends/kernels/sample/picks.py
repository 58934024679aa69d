"""The draw from a summary, among the tokens above a threshold."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..common.launch import as_words, index, optional_index
from ..common.noise import exponential, uniform
from ..common.scalars import BANNED, LARGEST, MAX_INT, TILE, read_below
from .cutoff import between
from .summary import load_summary

_TRIES = constexpr(16)


class Draws(NamedTuple):
    """What decides a draw besides the logits, as kernel arguments."""

    seeds: Tensor
    positions: Tensor
    position_step: int
    stream: int
    forced: Tensor
    forced_step: int

    @classmethod
    def of(cls, seeds: Tensor, positions: Tensor, stream: int, forced: Tensor | None = None) -> "Draws":
        words = as_words(seeds)
        return cls(words, *index(positions), stream, *optional_index(forced, words))

    @classmethod
    def none(cls, words: Tensor) -> "Draws":
        """For a kernel that will not draw. `words` is any int32 tensor, and is never read."""
        return cls(words, words, 0, 0, words, 0)


@triton.jit
def read_forced(forced: tensor, forced_step: tensor, row: tensor, vocab: tensor) -> tensor:
    token = -1
    if forced_step > 0:
        token = read_below(forced, forced_step, row, vocab)
    return token


@triton.jit
def leading_tile(
    summary: tensor,
    tiles: tensor,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    after_score: tensor,
    after_tile: tensor,
    key_low: tensor,
    key_high: tensor,
    position: tensor,
    stream: tensor,
    CHUNK: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Rank the tiles that reach above the threshold by their score, which is their uncut mass over their noise.

    Returns the first tile that ranks below the given one, its score, and the next tile's score. A score is -1 where
    there is no such tile.
    """
    leader, lead, runner_up = 0, -1.0, -1.0
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        top, mass = load_summary(summary, tiles, tile, best, temperature)
        score = mass / exponential(uniform(key_low, key_high, position, stream, first, CHUNK, UNSIGNED, JOIN))
        later = (score < after_score) | ((score == after_score) & (tile > after_tile))
        score = tl.where((top > threshold) & later, score, -1.0)
        highest = tl.max(score)
        where = tl.min(tl.where(score == highest, tile, MAX_INT))
        second = tl.max(tl.where(tile == where, -1.0, score))
        runner_up = tl.maximum(tl.maximum(runner_up, second), tl.minimum(lead, highest))
        leader, lead = tl.where(highest > lead, where, leader), tl.maximum(lead, highest)
    return leader, lead, runner_up


@triton.jit
def pick_in_tile(
    weights: tensor,
    tile: tensor,
    key_low: tensor,
    key_high: tensor,
    position: tensor,
    stream: tensor,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> tensor:
    """The token that wins within a tile. `stream` is the one that picked the tile."""
    score = weights / exponential(uniform(key_low, key_high, position, stream + 1, tile * TILE, TILE, UNSIGNED, JOIN))
    return tile * TILE + tl.min(tl.where(score == tl.max(score), tl.arange(0, TILE), TILE - 1))


@triton.jit
def needed_logit(x: tensor, weights: tensor, pick: tensor, share_to_win: tensor) -> tensor:
    """A logit of the leading tile such that, if the cuts keep it, both the tile and its picked token still win.

    The tile must keep `share_to_win` of its mass. A higher logit is likelier to be kept, so this is the highest of a
    few evenly spaced tries that is enough.
    """
    lowest = tl.min(tl.where(weights > 0, x, LARGEST))
    picked = tl.max(tl.where(tl.arange(0, TILE) == pick, x, BANNED))
    tries = between(lowest, picked, tl.arange(0, _TRIES).to(tl.float32) / (_TRIES - 1))
    from_here_up = tl.sum(tl.where(x[:, None] >= tries[None, :], weights[:, None], 0.0), axis=0)
    return tl.min(
        tl.where(x >= tl.max(tl.where(from_here_up > share_to_win * tl.max(from_here_up), tries, lowest)), x, LARGEST)
    )
