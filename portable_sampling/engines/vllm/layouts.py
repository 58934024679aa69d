"""Converts vLLM's tensors to the layouts that the ops take. Nothing here waits for the device."""

import functools

import torch
from torch import Tensor

from ...ops.tensors import LOGIT_DTYPES, MAX_DRAFTS, MAX_ROWS, MAX_VOCAB
from ...values import MAX_LEN
from .process import process


def fits(logits: Tensor, num_drafts: int = 0) -> bool:
    """Return whether a call is within the ops' limits. vLLM's own code serves the calls that are not."""
    return (
        len(shape := logits.shape) == 2
        and shape[0] <= MAX_ROWS
        and shape[1] <= MAX_VOCAB
        and logits.stride()[1] == 1
        and logits.dtype in LOGIT_DTYPES
        and num_drafts <= MAX_DRAFTS
    )


def drafts_of(input_ids: Tensor, row_starts: Tensor, num_drafts: int) -> Tensor:
    """Return the drafts, [B, S]. A request's drafts are the input tokens of all its rows but the first.

    If a request has fewer than S drafts, the rest of its entries hold other tokens. The ops never read those, because
    they read a draft only if the request has a row for it.
    """
    padded = torch.cat((input_ids[1:], _padding(num_drafts + 1, input_ids.dtype, input_ids.device)))
    return padded.unfold(0, num_drafts, 1).index_select(0, row_starts[:-1])


@functools.cache
def _padding(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The cache saves a kernel launch in every step that has drafts."""
    return torch.full((count,), -1, dtype=dtype, device=device)


def drafts_by_offset(input_ids: Tensor, offsets: Tensor, num_drafts: int) -> tuple[Tensor | None, Tensor | None]:
    """Return `drafts` and `row_starts`, given each row's offset within its request.

    The host does not know the number of requests here. The result has one for each row, and the spare ones own no rows.
    """
    if num_drafts == 0:
        return None, None
    ordinals = torch.arange(1, len(offsets) + 2, device=offsets.device)
    row_starts = torch.searchsorted((offsets == 0).cumsum(0), ordinals)
    return drafts_of(input_ids, row_starts, num_drafts), row_starts


def mask_rows(keys: Tensor, row_starts: Tensor, stride: int) -> Tensor:
    """Return the row of each grammar mask, or -1 if its draft was dropped. A key is `request * stride + offset`."""
    requests = keys // stride
    rows = row_starts[requests] + keys % stride
    return torch.where(rows < row_starts[requests + 1], rows, -1)


def draft_positions(pos: Tensor, steps: Tensor) -> Tensor:
    """Return the positions whose noise a drafter uses, given each row's step within its request's drafts.

    A position that is drafted again has another step. So the step makes its noise new, where verification needs that.
    """
    return pos if process.standard_verification else torch.add(pos, steps, alpha=MAX_LEN)


def store_draft_logits(cache: Tensor, rows: Tensor, steps: Tensor, logits: Tensor) -> None:
    """Do `cache[rows, steps] = logits`, except where a row is negative.

    Filtering those rows out would need a device sync. They are written to `cache[0, 0]`, which is then restored.
    """
    cache, live = cache[:, :, : logits.shape[1]], rows >= 0
    rows, steps = torch.where(live, rows, 0), torch.where(live, steps, 0)
    is_owned, owner = (live & (rows == 0) & (steps == 0)).int().max(dim=0, keepdim=True)
    first = torch.where(is_owned.bool(), logits.index_select(0, owner)[0], cache[0, 0])
    cache[rows, steps] = logits
    cache[0, 0] = first
