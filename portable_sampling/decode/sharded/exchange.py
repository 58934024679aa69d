"""Dividing a batch's rows among the ranks, and the two collectives that move the logits and the results."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ...stages.call import SampleCall
from .link import Link


def check_cover(slices: Sequence[range], vocab_size: int) -> None:
    """Check that each token belongs to exactly one rank."""
    held = sorted((each.start, each.stop) for each in slices if each)
    for (_, stop), (start, next_stop) in pairwise([(0, 0), *held, (vocab_size, vocab_size)]):
        if stop < start:
            raise ValueError(f"no rank holds tokens {stop} to {start - 1}")
        if stop > start:
            raise ValueError(f"more than one rank holds tokens {start} to {min(stop, next_stop) - 1}")


class Exchange:
    """Which rank works on which rows of one batch.

    A rank's *share* is the consecutive rows whose results it provides, so all ranks use the same result for each row.
    Its *window* is the rows that it computes, which include its share. All windows have the same size, so they overlap
    if the rows do not divide evenly. In a very small batch every window is the whole batch.

    Args:
        slices: each rank's tokens.
        drafts: the batch's drafts. A row then depends on the other rows of its request. The host does not know where
            a request starts, so each window reaches far enough beyond its share to hold the longest one.
        is_whole: True if every rank must compute every row.
    """

    def __init__(
        self, link: Link, slices: Sequence[range], num_rows: int, drafts: Tensor | None = None, is_whole: bool = False
    ) -> None:
        self._link, self._widths = link, [len(each) for each in slices]
        self._ranks_by_token = sorted(range(link.size), key=lambda rank: slices[rank].start)
        share = -(-num_rows // link.size)
        # Rejection sampling tests a row's draft only if another row follows it.
        before, after = (0, 0) if drafts is None else (drafts.shape[1] + 1, 1)
        #: The number of rows in a window.
        self.size = num_rows if is_whole else min(before + share + after, num_rows)
        self._overlaps = self.size * link.size != num_rows
        self._windows: list[slice] = []
        self._shares: list[slice] = []  # These count the rows of all the windows, one window after another.
        for rank in range(link.size):
            first, end = min(rank * share, num_rows), min((rank + 1) * share, num_rows)
            start = min(max(first - before, 0), num_rows - self.size)
            self._windows.append(slice(start, start + self.size))
            self._shares.append(slice(rank * self.size + first - start, rank * self.size + end - start))
        #: This rank's window.
        self.rows = self._windows[link.rank]

    def whole_rows(self, logits: Tensor) -> Tensor:
        """Send each rank this rank's columns of its window. Returns the whole rows of this rank's window."""
        width = self._widths[self._link.rank]
        own = logits[:, :width]
        sent = torch.cat([own[rows] for rows in self._windows]) if self._overlaps else own.contiguous()
        sizes = [self.size * each for each in self._widths]
        parts = self._link.all_to_all(sent.view(-1), sizes).split(sizes)
        return torch.cat([parts[rank].view(self.size, self._widths[rank]) for rank in self._ranks_by_token], dim=1)

    def call_for_window(self, call: SampleCall, whole_rows: Tensor) -> SampleCall:
        """The arguments of `sample` for this rank's window. A request outside the window owns no rows in it."""
        rows = self.rows
        by_row = ["slots", "positions", "forced", *(["mask"] if call.mask_rows is None else [])]
        changes = {name: tensor[rows] for name in by_row if (tensor := getattr(call, name)) is not None}
        if call.mask_rows is not None:
            changes["mask_rows"] = call.mask_rows - rows.start
        if call.row_starts is not None:
            changes["row_starts"] = call.row_starts.clamp(rows.start, rows.stop) - rows.start
        return call.but(logits=whole_rows, **changes)

    def gather(self, results: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Turn results for the rows of this rank's window into results for the whole batch, with one collective."""
        words = [_as_words(result) for result in results.values()]
        gathered = self._link.all_gather(words[0] if len(words) == 1 else torch.cat(words, dim=1))
        if self._overlaps:
            gathered = torch.cat([gathered[rows] for rows in self._shares])
        parts = [gathered]
        if len(words) > 1:
            columns = gathered.split([each.shape[1] for each in words], dim=1)
            parts = [each.clone(memory_format=torch.contiguous_format) for each in columns]
        return {
            name: _flat(part).view(like.dtype).view(part.shape[0], *like.shape[1:])
            for (name, like), part in zip(results.items(), parts, strict=True)
        }


def _as_words(result: Tensor) -> Tensor:
    """The bits of each row as int32, so that results of different dtypes can travel together."""
    width = result.shape[1:].numel() * result.element_size() // 4
    return _flat(result.contiguous()).view(torch.int32).view(result.shape[0], width)


def _flat(contiguous: Tensor) -> Tensor:
    """A change of dtype needs a stride of 1, which `flatten` does not promise for fewer than two elements."""
    return contiguous.as_strided((contiguous.numel(),), (1,))
