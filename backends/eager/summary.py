"""One long row on a CPU. A single pass finds each tile's maximum; after that only the tiles that matter are read."""

import math
import struct

import torch
from torch import Tensor

from portable_sampling.ops.cuts import OVER_ALL, OVER_TOP_K
from portable_sampling.ops.rows import BANNED, LARGEST, clean
from portable_sampling.ops.stream import TILE

from .mass import MASSLESS_SCORE, cutoff_of, droppable, masses_of, total_of
from .tiles import tile_sums, weights_of

# How far a tile's log-mass can lie above its best score, with room for rounding.
_TILE_SPREAD = math.log(TILE) + 0.01


class Summary:
    """A row's tiles, their maxima, and `floor`: the cuts so far keep exactly the logits above it."""

    def __init__(self, tiles: Tensor, temperature: float) -> None:
        """`tiles` is float32 [T, 128], and is never changed. `temperature` is at most `MAX_TEMPERATURE`."""
        self._read(tiles)
        if not self.best <= LARGEST:  # A NaN or +inf anywhere shows here, so most rows skip this pass.
            self._read(clean(tiles))
        self.temperature, self.floor = temperature, BANNED

    def _read(self, tiles: Tensor) -> None:
        self.tiles, self.maxima = tiles, tiles.amax(1)
        best, self._best_tile = self.maxima.max(0)
        self.best: float = best.item()

    def first_best(self) -> int:
        tile = int(self._best_tile)
        return tile * TILE + int(self.tiles[tile].argmax())

    def cut(self, top_k: int, top_p: float, min_p: float, top_p_over: int) -> None:
        """Set the floor. The row has a token left, and `top_k` is not 1."""
        min_p_keeps_above = min_p_floor(self.best, self.temperature, min_p)
        if top_p < 1 and top_p_over in (OVER_TOP_K, OVER_ALL):  # Top-p takes its total from the cuts before it.
            self._keep_best(top_k if top_p_over == OVER_TOP_K else 0)
            self._keep_from(self._nucleus_cutoff(max(top_p, 0.0)))
            top_p = 1.0
        self.floor = max(self.floor, min_p_keeps_above)
        self._keep_best(top_k)
        if top_p < 1:
            self._keep_from(self._nucleus_cutoff(max(top_p, 0.0)))

    def draw_tile(self, noise: Tensor) -> tuple[int, Tensor]:
        """The winning tile and its scores. Only tiles whose maximum leaves them a chance are summed."""
        least = self._scores(self.maxima).add_(noise)
        contenders = (least >= float(least.amax()) - _TILE_SPREAD).nonzero().view(-1)
        scores = self._scores(self.tiles.index_select(0, contenders))
        winner = 0
        if contenders.shape[0] > 1:
            winner = int(tile_sums(weights_of(scores)).log_().add_(noise.index_select(0, contenders)).argmax())
        return int(contenders[winner]), scores[winner]

    def _scores(self, values: Tensor) -> Tensor:
        if self.floor == BANNED:
            return (values - self.best).div_(self.temperature)
        return torch.threshold(values, self.floor, BANNED).sub_(self.best).div_(self.temperature)

    def _keep_from(self, cutoff: float) -> None:
        self.floor = max(self.floor, _just_below(cutoff))

    def _open(self, floor: float) -> Tensor:
        """The values of every tile that has one above the floor, or all values if that saves a large copy."""
        wanted = (self.maxima > floor).nonzero().view(-1)
        return (self.tiles if 2 * len(wanted) > len(self.tiles) else self.tiles.index_select(0, wanted)).view(-1)

    def _keep_best(self, k: int) -> None:
        if not 0 < k < self.tiles.numel():
            return
        if k <= self.maxima.shape[0]:  # The k-th largest maximum is at most the k-th largest logit.
            self._keep_from(_kth_largest(self.maxima, k))
        if k <= (values := self._open(self.floor)).shape[0]:
            self._keep_from(_kth_largest(values, k))

    def _nucleus_cutoff(self, top_p: float) -> float:
        massless = max(self.floor, _just_below(self.best + self.temperature * MASSLESS_SCORE))
        values = self._open(massless)
        if 4 * values.shape[0] <= self.tiles.numel():  # Few tiles reach the floor, and few of their tokens will.
            values = values[values > massless]
        masses = masses_of(self._scores(values))
        total = total_of(masses)
        spare = int(droppable(total, top_p))
        if values.shape[0] > self.maxima.shape[0]:
            # In a peaked row the maxima alone hold enough mass, which bounds the cutoff from below.
            peaks = masses_of(self._scores(self.maxima))
            if (excess := spare - int(total - total_of(peaks))) >= 0:
                massless = _just_below(cutoff_of(self.maxima, peaks, excess, massless))
                values = self._open(massless)
                values = values[values > massless]
                masses = masses_of(self._scores(values))
                spare -= int(total - total_of(masses))
        return cutoff_of(values, masses, spare, massless)


def min_p_floor(best: float, temperature: float, min_p: float) -> float:
    """Min-p keeps exactly the logits above this."""
    return _just_below(best + temperature * math.log(min(min_p, 1.0))) if min_p > 0 else BANNED


def _kth_largest(values: Tensor, k: int) -> float:
    return float(values.topk(k, sorted=False).values.amin())


def _just_below(value: float) -> float:
    """The largest float32 below a value."""
    if value <= -LARGEST:
        return BANNED
    below: float = struct.unpack("f", struct.pack("f", value))[0]
    if below >= value:
        (bits,) = struct.unpack("i", struct.pack("f", below or -0.0))
        (below,) = struct.unpack("f", struct.pack("i", bits - 1 if below > 0 else bits + 1))
    return below if below < value else -torch.finfo(torch.float32).tiny  # Denormals may be flushed to 0.
