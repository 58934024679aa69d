"""Gathering the rows that use a stage into a small batch, so that the other rows do not pay for the stage.

The host knows an upper bound on how many requests use the stage, but not which rows are theirs. So the subset has a
fixed size, its spare entries are padding, and nothing here reads a value from the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..batched.slots import without_repeats
from .base import Advance
from .call import SampleCall


class RowSubset(NamedTuple):
    """Some of a batch's requests, each with all of its rows. K is the number of requests, and M that of rows."""

    #: The arguments of `sample` for the subset. Its logits are a float32 copy.
    call: SampleCall
    #: int64 [K]: each request's index in the whole batch.
    requests: Tensor
    #: int64 [M]: each row's index in the whole batch. A padding entry may repeat any index.
    rows: Tensor

    @staticmethod
    def is_smaller(call: SampleCall, count: int) -> bool:
        """Whether a subset for this many requests has fewer requests and fewer rows than the whole batch."""
        if call.drafts is None:
            return count < call.slots.shape[0]
        return count < call.drafts.shape[0] and count * (call.drafts.shape[1] + 1) < call.slots.shape[0]

    @classmethod
    def gather(cls, call: SampleCall, is_used: Tensor, count: int) -> "RowSubset":
        """`is_used` is float32 [N], with 1 in the rows of at most `count` requests and 0 elsewhere.

        A request that the batch names twice takes only one place, so that it cannot push another request out.
        """
        if call.drafts is None or call.row_starts is None:
            chosen, requests = (is_used * (without_repeats(call.slots) >= 0)).topk(count)
            rows, is_real, drafts = requests, chosen > 0, {}
        else:
            num_rows, width = call.slots.shape[0], call.drafts.shape[1] + 1
            starts = call.row_starts.long().clamp(0, num_rows)
            first, end = starts[:-1], starts[1:]
            first_rows = first.clamp(max=num_rows - 1)
            slots = without_repeats(torch.where(first < end, call.slots[first_rows], -1))
            chosen, requests = (is_used[first_rows] * (slots >= 0)).topk(count)
            rows = first[requests, None] + torch.arange(width, device=first.device)
            is_real = ((rows < end[requests, None]) & (chosen[:, None] > 0)).flatten()
            rows = rows.flatten().clamp(max=num_rows - 1)
            drafts = {
                "drafts": call.drafts[requests],
                "row_starts": torch.arange(0, (count + 1) * width, width, device=first.device),
                "parents": None if call.parents is None else call.parents[requests],
            }
        subset = SampleCall(
            logits=call.logits.index_select(0, rows).float(),
            slots=torch.where(is_real, call.slots[rows], -1),
            positions=call.positions[rows],
            state=call.state,
            forced=None if call.forced is None else call.forced[rows],
            marks=None if call.marks is None else call.marks[rows],
            **_mask_of(call, rows, is_real),
            **drafts,
        )
        return cls(subset, requests, rows)

    @staticmethod
    def example(call: SampleCall, count: int) -> SampleCall:
        """A call with the signature that `gather` gives, for planning. Its tensors are not initialized."""
        size = count if call.drafts is None else count * (call.drafts.shape[1] + 1)
        by_row = call.slots.new_empty(size)
        changes = {"slots": by_row, "positions": by_row, "forced": None if call.forced is None else by_row}
        if call.marks is not None:
            changes["marks"] = call.marks.new_empty((size, call.marks.shape[1]))
        if call.drafts is not None:
            shape = count, call.drafts.shape[1]
            changes["drafts"] = call.drafts.new_empty(shape)
            changes["parents"] = None if call.parents is None else call.parents.new_empty(shape)
            changes["row_starts"] = by_row.new_empty(count + 1)
        if call.mask_rows is not None:
            changes["mask_rows"] = by_row.new_empty(call.mask_rows.shape)
        elif call.mask is not None:
            changes["mask"] = call.mask.new_empty((size, call.mask.shape[1]))
        return call.but(logits=call.logits.new_empty((size, call.logits.shape[1]), dtype=torch.float32), **changes)

    def merge_tokens(self, whole: Tensor, own: Tensor) -> Tensor:
        """The whole batch's tokens. `whole` has -1 in the subset's rows, and `own` has -1 in its padding entries."""
        return whole.int().index_add_(0, self.rows, own.int() + 1).long()  # MPS cannot add int64 by index.

    def put_logits(self, whole: Tensor) -> None:
        """Write the subset's logits back into the whole batch's float32 copy."""
        # Padding entries repeat the first entry, so that two writes to one row always carry the same values.
        entries = torch.arange(self.rows.shape[0], device=self.rows.device) * (self.call.slots >= 0)
        whole[self.rows[entries]] = self.call.logits.index_select(0, entries)

    def for_whole_batch(self, advance: Advance) -> Advance:
        """Let an `Advance` of the subset take the new tokens of the whole batch."""
        return lambda runs: advance(runs[self.requests])


def _mask_of(call: SampleCall, rows: Tensor, is_real: Tensor) -> dict[str, Tensor]:
    if call.mask is None:
        return {}
    if call.mask_rows is None:
        return {"mask": call.mask.index_select(0, rows)}
    # The last entry stays -1. It answers for the entries of `mask_rows` that are outside the batch.
    num_rows = call.slots.shape[0]
    places = torch.arange(1, rows.shape[0] + 1, dtype=torch.int32, device=rows.device) * is_real
    place_of_row = places.new_full((num_rows + 1,), -1).index_add_(0, rows, places).long()
    return {"mask": call.mask, "mask_rows": place_of_row[call.mask_rows.long().clamp(-1, num_rows)]}
