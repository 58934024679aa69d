"""Presenting a rank's slice as a small vocabulary, so that the backend's ordinary ops can ban and penalize in it."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor

from ...ops.rows import BANNED, in_vocabulary
from ...ops.stream import TILE
from ...ops.tensors import words_for


def check_cover(slices: Iterable[tuple[int, int]], vocab_size: int) -> None:
    """Check that each token belongs to exactly one rank."""
    held = sorted((start, stop) for start, stop in slices if start < stop)
    for (_, stop), (start, next_stop) in pairwise([(0, 0), *held, (vocab_size, vocab_size)]):
        if stop < start:
            raise ValueError(f"no rank holds tokens {stop} to {start - 1}")
        if stop > start:
            raise ValueError(f"more than one rank holds tokens {start} to {min(stop, next_stop) - 1}")


class Window:
    """The tokens `low:high`, which are the rank's slice `start:stop` widened to whole tiles.

    Whole tiles are also whole words of a mask. The added columns are always banned. Unless the slice is the whole
    vocabulary, at least one column is added, and that column stands for every token that another rank holds.
    """

    def __init__(self, vocab_size: int, start: int, width: int) -> None:
        self.vocab_size = vocab_size
        self.start, self.stop = min(start, vocab_size), min(start + width, vocab_size)
        self.low = max(self.start - 1, 0) // TILE * TILE
        self.high = min((self.stop // TILE + 1) * TILE, vocab_size)
        self.own = slice(self.start - self.low, self.stop - self.low)
        self._elsewhere = 0 if self.start else self.high - self.low - 1
        self.words = slice(self.low // 32, words_for(self.high))

    def unpadded(self, logits: Tensor) -> Tensor:
        return logits[:, : self.stop - self.start]

    def ids(self, device: torch.device) -> Tensor:
        return torch.arange(self.low, self.high, device=device)

    def ban_margins(self, x: Tensor) -> None:
        x[:, : self.own.start].fill_(BANNED)
        x[:, self.own.stop :].fill_(BANNED)

    def columns(self, ids: Tensor) -> Tensor:
        """Return each id's column in the window, or -1 for an id outside the vocabulary."""
        columns = (ids - self.low).masked_fill((ids < self.start) | (ids >= self.stop), self._elsewhere)
        return columns.masked_fill(~in_vocabulary(ids, self.vocab_size), -1)
