"""vLLM's tensors in the forms that the ops take. Nothing here waits for the device."""

import torch
from torch import Tensor

from ...ops.tensors import LOGIT_DTYPES, MAX_DRAFTS, MAX_ROWS, MAX_VOCAB


def fits(logits: Tensor, num_drafts: int = 0) -> bool:
    """Whether a call is within the ops' limits. vLLM's own code serves the others."""
    return (
        len(shape := logits.shape) == 2
        and shape[0] <= MAX_ROWS
        and shape[1] <= MAX_VOCAB
        and logits.stride()[1] == 1
        and logits.dtype in LOGIT_DTYPES
        and num_drafts <= MAX_DRAFTS
    )


def drafts_of(input_ids: Tensor, row_starts: Tensor, num_drafts: int) -> Tensor:
    """[B, S] from each row's input token: a request's drafts are the inputs of its rows after the first.

    A request with fewer rows runs on into its neighbour's inputs, which no op reads: a draft counts only with its row.
    """
    windows = torch.nn.functional.pad(input_ids[1:], (0, num_drafts + 1), value=-1).unfold(0, num_drafts, 1)
    return windows.index_select(0, row_starts[:-1])


def drafts_by_offset(input_ids: Tensor, offsets: Tensor, num_drafts: int) -> tuple[Tensor | None, Tensor | None]:
    """`drafts` and `row_starts` from each row's offset in its request.

    The number of requests is unknown here, so there is one per row and the spare ones own no rows.
    """
    if num_drafts == 0:
        return None, None
    ordinals = torch.arange(1, len(offsets) + 2, device=offsets.device)
    row_starts = torch.searchsorted((offsets == 0).cumsum(0), ordinals)
    return drafts_of(input_ids, row_starts, num_drafts), row_starts


def mask_rows(keys: Tensor, row_starts: Tensor, stride: int) -> Tensor:
    """The row of each grammar mask, or -1 for a draft that was dropped. A key is `request * stride + offset`."""
    requests = keys // stride
    rows = row_starts[requests] + keys % stride
    return torch.where(rows < row_starts[requests + 1], rows, -1)


def store_draft_logits(cache: Tensor, rows: Tensor, steps: Tensor, logits: Tensor) -> None:
    """`cache[rows, steps] = logits`, except where a row is negative.

    Leaving those out would take a host read. They land on the first cell, which is then put right.
    """
    cache, live = cache[:, :, : logits.shape[1]], rows >= 0
    rows, steps = torch.where(live, rows, 0), torch.where(live, steps, 0)
    is_owned, owner = (live & (rows == 0) & (steps == 0)).int().max(dim=0, keepdim=True)
    first = torch.where(is_owned.bool(), logits.index_select(0, owner)[0], cache[0, 0])
    cache[rows, steps] = logits
    cache[0, 0] = first


def playable(tokens: Tensor) -> Tensor:
    """vLLM cannot fail one request from here, and would feed -1 to the model. Its own draw gives token 0 instead."""
    return tokens.clamp_min_(0)
