"""The draw from a summary, among the tokens above a threshold."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..common.blocks import open_tile
from ..common.launch import as_words, index, optional_index
from ..common.noise import exponential, uniform
from ..common.scalars import BANNED, LARGEST, MAX_INT, TILE, read_below, weight
from .summary import load_summary, tiles_in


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
    """Rank the tiles that reach above the threshold by uncut mass over noise. Of those after the given one: the first,
    its score and the second's. A score is -1 where there is no such tile."""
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
def pick_tile(
    row: tensor,
    vocab: tensor,
    summary: tensor,
    threshold: tensor,
    best: tensor,
    temperature: tensor,
    key_low: tensor,
    key_high: tensor,
    position: tensor,
    stream: tensor,
    CHUNK: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> tuple[tensor, tensor]:
    """The winning tile and its logits.

    A cut only takes mass away, so the summary bounds each score from above. Tiles are opened best bound first, until
    one beats the next bound. That is usually the first.
    """
    winner, x, score = 0, tl.full((TILE,), BANNED, tl.float32), 0.0
    tile, bound, runner_up = -1, tl.full((), LARGEST, tl.float32), 1.0
    while runner_up > score:
        # No change, but Ascend's compiler crashes on a loop that carries a value only for its condition.
        bound = tl.maximum(bound, runner_up)
        tile, bound, runner_up = leading_tile(
            summary,
            tiles_in(vocab),
            threshold,
            best,
            temperature,
            bound,
            tile,
            key_low,
            key_high,
            position,
            stream,
            CHUNK,
            UNSIGNED,
            JOIN,
        )
        opened = open_tile(row, vocab, tile)
        weights = weight(opened, best, temperature)
        tile_noise = tl.sum(weights) / bound
        actual = tl.sum(tl.where(opened > threshold, weights, 0.0)) / tile_noise
        wins = actual > score
        winner, x, score = tl.where(wins, tile, winner), tl.where(wins, opened, x), tl.maximum(score, actual)
    return winner, x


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
