"""Top-k draws on a CPU. Each row gives up its few best tokens, and the rest is done for many rows at once.

The arithmetic is that of `Summary`, bit for bit, so which of the two takes a row never shows in its token.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from portable_sampling.batched.noise import gumbels_at
from portable_sampling.ops.cuts import OVER_KEPT
from portable_sampling.ops.rows import BANNED, LARGEST, clean
from portable_sampling.ops.stream import TILE

from .host_or_device import chunks
from .mass import nucleus_cutoff
from .settings import Row
from .summary import min_p_floor
from .tiles import scores_of, tile_sums, weights_of

_LARGEST_K = 256
_ROOM_FOR_TIES = 14


def fits(row: Row, num_tiles: int) -> bool:
    return 0 < row.top_k <= min(_LARGEST_K, num_tiles - _ROOM_FOR_TIES) and row.top_p_over == OVER_KEPT


def draw_from_shortlists(
    rows: Sequence[Row], read: Callable[[Row], Tensor], seeds: Tensor, positions: Tensor, stream: int
) -> dict[int, int]:
    """Tokens by row number. Rows that need cleaning, have nothing left or have too many ties are left out."""
    length = max(row.top_k for row in rows) + _ROOM_FOR_TIES
    values, opened, at = map(torch.stack, zip(*(_best(read(row), length) for row in rows), strict=True))
    cutoffs = [_cutoff(row, falling) for row, falling in zip(rows, values.tolist(), strict=True)]
    lowest = values.new_tensor([[LARGEST if cutoff is None else cutoff] for cutoff in cutoffs])
    temperature, top_p = values.new_tensor([(row.temperature, row.top_p) for row in rows]).split(1, dim=1)
    values = clean(values).masked_fill_(values < lowest, BANNED)
    values.masked_fill_(values < nucleus_cutoff(values.flip(1), temperature, top_p), BANNED)

    kept = slice(max(int((values > BANNED).sum(1).amax()), 1))
    ids, order = (opened.gather(1, at[:, kept] // TILE) * TILE + at[:, kept] % TILE).sort(1)
    scores, tile = scores_of(values[:, kept], temperature).gather(1, order), ids // TILE
    winner = (_tile_masses(scores, ids).log_() + gumbels_at(seeds, positions, stream, tile)).argmax(1, keepdim=True)
    scores.masked_fill_(tile != tile.gather(1, winner), BANNED).add_(gumbels_at(seeds, positions, stream + 1, ids))
    drawn = zip(rows, ids.gather(1, scores.argmax(1, keepdim=True)).tolist(), cutoffs, strict=True)
    return {row.number: token for row, (token,), cutoff in drawn if cutoff is not None}


def _best(tiles: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best values, falling; the tiles that were opened for them; and where each lies in those tiles."""
    opened = tiles.amax(1).topk(count).indices
    values, at = tiles.index_select(0, opened).view(-1).topk(count)
    return values, opened, at


def _cutoff(row: Row, falling: list[float]) -> float | None:
    """The lowest value that min-p and top-k keep, if the shortlist is enough to tell."""
    best, kth = falling[0], falling[row.top_k - 1]
    if not BANNED < best <= LARGEST or BANNED < kth == falling[-1]:  # `topk` ranks NaN first.
        return None
    floor = min_p_floor(best, row.temperature, row.min_p)
    return kth if kth > floor else min((value for value in falling if value > floor), default=None)


def _tile_masses(scores: Tensor, ids: Tensor) -> Tensor:
    """For rising ids: each tile's mass at its first token, and 0 at its others.

    The tiles are rebuilt, so that each is summed in its usual order.
    """
    tile, length = ids // TILE, ids.shape[1]
    masses, places = weights_of(scores), torch.searchsorted(tile, tile) * TILE + ids % TILE
    for part in chunks(ids, 2 * length * TILE):
        rebuilt = masses.new_zeros((len(ids[part]), length * TILE)).scatter_(1, places[part], masses[part])
        masses[part] = tile_sums(rebuilt.view(-1, length, TILE))
    return masses
