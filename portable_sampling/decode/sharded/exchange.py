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
        verifies_blocks: True if a row's token also depends on the rows of all the drafts after it.
    """

    def __init__(
        self,
        link: Link,
        slices: Sequence[range],
        num_rows: int,
        drafts: Tensor | None = None,
        is_whole: bool = False,
        verifies_blocks: bool = False,
    ) -> None:
        self._link, self._widths = link, [len(each) for each in slices]
        self._ranks_by_token = sorted(range(link.size), key=lambda rank: slices[rank].start)
        share = -(-num_rows // link.size)
        before = after = 0
        if drafts is not None:  # Rejection sampling tests a row's draft only if another row follows it.
            before, after = drafts.shape[1] + 1, drafts.shape[1] if verifies_blocks else 1
        #: The number of rows in a window.
        self.size = num_rows if is_whole else min(before + share + after, num_rows)
        # If every rank needs every row, the exchange is an all-gather. That needs slices of one width.
        self._gathers_logits = self.size == num_rows and len(set(self._widths)) == 1
        self._is_in_order = self._ranks_by_token == list(range(link.size))
        self._overlaps = self.size * link.size != num_rows
        self._windows: list[slice] = []
        self._shares: list[slice] = []  # Each counts from the start of its window.
        for rank in range(link.size):
            first, end = min(rank * share, num_rows), min((rank + 1) * share, num_rows)
            start = min(max(first - before, 0), num_rows - self.size)
            self._windows.append(slice(start, start + self.size))
            self._shares.append(slice(first - start, end - start))
        #: This rank's window.
        self.rows = self._windows[link.rank]

    def whole_rows(self, logits: Tensor) -> Tensor:
        """Send each rank this rank's columns of its window. Returns the whole rows of this rank's window."""
        width = self._widths[self._link.rank]
        own = logits[:, :width]
        sizes = [self.size * each for each in self._widths]
        if self._gathers_logits:
            received = self._link.all_gather(own.contiguous().view(-1)).view(-1)
        else:
            sent = torch.cat([own[rows] for rows in self._windows]) if self._overlaps else own.contiguous()
            received = self._link.all_to_all(sent.view(-1), sizes)
        if self.size == 1 and self._is_in_order:
            return received[None]
        parts = received.split(sizes)
        return torch.cat([parts[rank].view(self.size, self._widths[rank]) for rank in self._ranks_by_token], dim=1)

    def call_for_window(self, call: SampleCall, whole_rows: Tensor) -> SampleCall:
        """The arguments of `sample` for this rank's window. A request outside the window owns no rows in it."""
        rows = self.rows
        by_row = ["slots", "positions", "forced", "marks", *(["mask"] if call.mask_rows is None else [])]
        changes = {name: tensor[rows] for name in by_row if (tensor := getattr(call, name)) is not None}
        if call.mask_rows is not None:
            changes["mask_rows"] = call.mask_rows - rows.start
        if call.row_starts is not None:
            changes["row_starts"] = call.row_starts.clamp(rows.start, rows.stop) - rows.start
        return call.but(logits=whole_rows, **changes)

    def gather(self, results: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Turn results for the rows of this rank's window into results for the whole batch, with one collective."""
        return self.gather_with(results, ())[0]

    def gather_with(self, results: Mapping[str, Tensor], indices: Sequence[Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """As `gather`. It also returns a row of int32 words for each rank, with that rank's `indices` as int64."""
        words = [_as_words(each) for each in (*results.values(), *(each.long() for each in indices))]
        by_rank = self._link.all_gather(words[0] if len(words) == 1 else torch.cat(words), is_last=True)
        gathered, start = {}, 0
        for (name, like), own in zip(results.items(), words, strict=False):
            width = like.shape[1:].numel() * like.element_size() // 4
            windows = by_rank[:, start : start + len(own)].unflatten(1, (self.size, width))
            rows = torch.cat([window[share] for window, share in zip(windows, self._shares, strict=True)])
            gathered[name], start = _flat(rows).view(like.dtype).view(len(rows), *like.shape[1:]), start + len(own)
        return gathered, by_rank[:, start:]


def _as_words(tensor: Tensor) -> Tensor:
    """The tensor's bits as a vector of int32, so that different dtypes can travel together."""
    return _flat(tensor.contiguous()).view(torch.int32)


def _flat(contiguous: Tensor) -> Tensor:
    """A change of dtype needs a stride of 1, which `flatten` does not promise for fewer than two elements."""
    return contiguous.as_strided((contiguous.numel(),), (1,))
