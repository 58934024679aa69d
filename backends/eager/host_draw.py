"""The seeded draw on a CPU, one long row at a time."""

import functools

import torch
from torch import Tensor

from portable_sampling.batched.noise import gumbels
from portable_sampling.ops.rows import BANNED, MAX_TEMPERATURE, is_greedy, live_rows
from portable_sampling.ops.stream import TILE

from .settings import Draws, Row
from .shortlist import draw_from_shortlists, fits
from .summary import Summary

_NOISE_AT_ONCE = 20_000
_FEWEST_SHORTLISTS = 4  # Fewer rows do not repay their calls.


class _Reader:
    """On a CPU: gives a row after its edits as float32 tiles, which last until the next row is read."""

    def __init__(self, call: Draws) -> None:
        self._logits, self._edits, self._vocab_size = call.logits, call.edits, call.logits.shape[1]
        self._is_tiled = call.logits.dtype == torch.float32 and self._vocab_size % TILE == 0

    @functools.cached_property
    def _buffer(self) -> tuple[Tensor, Tensor]:
        """As tiles, and as a batch of one row."""
        tiles = self._logits.new_full((-(-self._vocab_size // TILE), TILE), BANNED, dtype=torch.float32)
        return tiles, tiles.view(1, -1)[:, : self._vocab_size]

    def __call__(self, row: Row) -> Tensor:
        edits = [edit for edit in self._edits if edit.concerns(row.number, row.slot)]
        if self._is_tiled and not edits:
            return self._logits[row.number].view(-1, TILE)
        tiles, copy = self._buffer
        copy.copy_(self._logits[row.number])
        for edit in edits:
            edit.apply(copy, slice(row.number, row.number + 1))
        return tiles


def draw_row_by_row(call: Draws) -> Tensor:
    read, tokens, random = _Reader(call), {}, []
    for number, slot in live_rows(call.slots, call.temperature):
        temperature = float(call.temperature[slot])
        if not is_greedy(temperature) and (cuts := call.cuts.of_slot(slot))[0] != 1:
            random.append(Row(number, slot, 1.0 if call.scaled else min(temperature, MAX_TEMPERATURE), *cuts))
        elif (summary := Summary(read(Row(number, slot)), 1.0)).best > BANNED:
            tokens[number] = summary.first_best()

    num_tiles = -(-call.logits.shape[1] // TILE)
    short = [row for row in random if fits(row, num_tiles)]
    for rows in _groups(short, 8 * max((row.top_k for row in short), default=0)):  # Two blocks of four for a token.
        if len(rows) >= _FEWEST_SHORTLISTS:
            tokens |= draw_from_shortlists(rows, read, *_keys(call, rows), call.stream)
    for rows in _groups([row for row in random if row.number not in tokens], num_tiles):
        tokens |= _draw_from_summaries(rows, read, *_keys(call, rows), call.stream, num_tiles)
    return call.logits.new_tensor([tokens.get(row, -1) for row in range(call.logits.shape[0])], dtype=torch.int64)


def _groups(rows: list[Row], noise_per_row: int) -> list[list[Row]]:
    """Noise is made for many rows at once, since its cost is mostly that of the calls."""
    size = max(_NOISE_AT_ONCE // max(noise_per_row, TILE), 1)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _keys(call: Draws, rows: list[Row]) -> tuple[Tensor, Tensor]:
    """The rows' seeds and positions."""
    slots, numbers = call.slots.new_tensor([[row.slot for row in rows], [row.number for row in rows]])
    return call.seeds.index_select(0, slots), call.positions.index_select(0, numbers)


def _draw_from_summaries(
    rows: list[Row], read: _Reader, seeds: Tensor, positions: Tensor, stream: int, num_tiles: int
) -> dict[int, int]:
    """Tokens by row number, for the rows that have one left."""
    tile_noise = gumbels(seeds, positions, stream, num_tiles)
    opened, firsts = tile_noise.new_zeros((len(rows), TILE)), [-1] * len(rows)
    for index, row in enumerate(rows):
        if (summary := Summary(read(row), row.temperature)).best > BANNED:
            summary.cut(row.top_k, row.top_p, row.min_p, row.top_p_over)
            tile, opened[index] = summary.draw_tile(tile_noise[index])
            firsts[index] = tile * TILE
    opened += gumbels(seeds, positions, stream + 1, TILE, seeds.new_tensor([[max(first, 0)] for first in firsts]))
    drawn = zip(rows, firsts, opened.argmax(1).tolist(), strict=True)
    return {row.number: first + offset for row, first, offset in drawn if first >= 0}
