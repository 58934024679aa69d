"""The draw from a summary, among the tokens in an interval of logits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..common.blocks import groups_from
from ..common.launch import Runtime, as_words, index, optional_index
from ..common.noise import exponential, uniform, uniform_at
from ..common.scalars import BANNED, LARGEST, MAX_INT, SMALLEST, TILE, larger, read_below, smaller, weight
from .cutoff import between
from .edits import load_edited
from .summary import load_summary, tiles_in

_TRIES = constexpr(16)
# Added to every bound, so that a tile is opened if its weight may have underflowed and no tile has a real lead.
_LEAST_BOUND = constexpr(2.0**-80)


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


class Drawn(NamedTuple):
    """What the second phase finds for each row, as kernel arguments."""

    #: int64, with -1 for no token.
    tokens: Tensor
    #: The interval (low, high] of edited logits that the row keeps.
    lows: Tensor
    highs: Tensor
    #: The only token that a greedy, top-k 1 or forced row keeps, and otherwise BY_THRESHOLD or UNCUT.
    only_tokens: Tensor

    @classmethod
    def empty(cls, runtime: Runtime, rows: int) -> "Drawn":
        return cls._make(
            runtime.empty(dtype, rows) for dtype in (torch.int64, torch.float32, torch.float32, torch.int32)
        )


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
def open_between(
    logits: tensor,
    vocab: tensor,
    edited: tensor,
    record: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    repetition: tensor,
    inverse: tensor,
    frequency: tensor,
    presence: tensor,
    tile: tensor,
    low: tensor,
    high: tensor,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
) -> tensor:
    """The edited logits of one tile, with -inf for those outside (low, high]."""
    group = groups_from(tile * TILE, 1, GROUP)
    x = load_edited(
        logits,
        vocab,
        tile * TILE,
        group,
        edited,
        record,
        mask,
        seen,
        counts,
        repetition,
        inverse,
        frequency,
        presence,
        GROUP,
        SIMT,
        CAPPED,
    )
    x = tl.reshape(x, (TILE,))
    return tl.where((x > low) & (x <= high), x, BANNED)


@triton.jit
def winning_tile(
    logits: tensor,
    vocab: tensor,
    edited: tensor,
    record: tensor,
    mask: tensor,
    seen: tensor,
    counts: tensor,
    repetition: tensor,
    inverse: tensor,
    frequency: tensor,
    presence: tensor,
    summary: tensor,
    low: tensor,
    high: tensor,
    crowd: tensor,
    best: tensor,
    temperature: tensor,
    takes_best: tensor,
    key_low: tensor,
    key_high: tensor,
    position: tensor,
    stream: tensor,
    CHUNK: constexpr,
    GROUP: constexpr,
    SIMT: constexpr,
    CAPPED: constexpr,
    UNSIGNED: constexpr,
    JOIN: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """The tile that wins among the logits in (low, high], or -1; the largest of those that it has; and the share of
    their mass that it must keep to stay the winner. With `takes_best` it is the first tile with the largest such logit.

    A cut only takes mass away, and leaves a tile at most `crowd` tokens, so the summary bounds each tile's score. The
    tiles of each chunk are opened in the order of their bounds, until one beats the next bound.
    """
    tiles, highest, winner = tiles_in(vocab), smaller(best, high), -1
    # Bounds and `lead` are relative to `highest`. A cut may leave only logits whose weights then underflow, so scores
    # are compared relative to the winner's own maximum.
    lead, score, maximum, runner_up = tl.full((), BANNED, tl.float32), 0.0, tl.full((), -LARGEST, tl.float32), 0.0
    for first in range(0, tiles, CHUNK):
        lane = first + tl.arange(0, CHUNK)
        top = tl.load(summary + lane, mask=lane < tiles, other=BANNED)
        # If the best logits are cut, `takes_best` opens the tiles in their own order, so that the first tie wins.
        bounds = tl.where(top > tl.where(high < best, BANNED, LARGEST), high, top)
        if takes_best == 0:
            noise = exponential(uniform(key_low, key_high, position, stream, first, CHUNK, UNSIGNED, JOIN))
            sums = tl.load(summary + tiles + lane, mask=lane < tiles, other=0.0)
            mass = tl.where(sums < crowd, sums, crowd) * weight(top, highest, temperature)
            bounds = tl.where(mass < crowd, mass, crowd) / noise + _LEAST_BOUND
        bounds = tl.where(top > low, bounds, BANNED)
        bound, tile = tl.max(bounds), -1
        while bound > lead:  # It carries no vector, which Ascend's compiler could not place.
            tile = tl.min(tl.where((bounds == bound) & (lane > tile), lane.to(tl.float32), LARGEST)).to(tl.int32)
            x = open_between(
                logits,
                vocab,
                edited,
                record,
                mask,
                seen,
                counts,
                repetition,
                inverse,
                frequency,
                presence,
                tile,
                low,
                high,
                GROUP,
                SIMT,
                CAPPED,
            )
            own_maximum = tl.max(x)
            own_lead, own_score, wins = own_maximum, 0.0, own_maximum > lead
            if (takes_best == 0) & (own_maximum > BANNED):
                own_noise = exponential(uniform_at(key_low, key_high, position, stream, tile, UNSIGNED))
                own_score = tl.sum(weight(x, own_maximum, temperature)) / own_noise
                own_lead = own_score * weight(own_maximum, highest, temperature)
                wins = (winner < 0) | (own_score * weight(own_maximum, maximum, temperature) > score)
            runner_up, winner = larger(runner_up, tl.where(wins, lead, own_lead)), tl.where(wins, tile, winner)
            lead, score = tl.where(wins, own_lead, lead), tl.where(wins, own_score, score)
            maximum = tl.where(wins, own_maximum, maximum)
            following = tl.max(tl.where((bounds < bound) | ((bounds == bound) & (lane > tile)), bounds, BANNED))
            bound, tile = following, tl.where(following == bound, tile, -1)
        runner_up = larger(runner_up, bound)
    return winner, maximum, runner_up / larger(lead, SMALLEST)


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
