"""What the rules on a request's history share: a window on its last tokens, and the repeats in that window.

A row's *text* is `history[:length]` and then the drafts before the row. An id outside the vocabulary, such as an
image's placeholder, takes a position in it and equals only itself, but is never penalized or banned.
"""

from typing import Any

import torch
from torch import Tensor

from .. import values
from ..ops.catalog import Arguments
from ..ops.rows import example_ids, listed
from .base import Limits

#: The window size that stands for the whole text. Any negative size means the same.
WHOLE = -1


def last_n(name: str, given: Any) -> int | None:
    """Check the setting of a window. As in llama.cpp, -1 is the whole history, and 0 turns the rule off."""
    size = values.integer(name, given, WHOLE)
    return None if size == WHOLE else size


def window_entry(size: int | None, limits: Limits) -> int:
    return WHOLE if size is None else min(size, limits.max_len)


def reach_of(size: int | None, max_length: int) -> int:
    """The most tokens that a request's window ever holds."""
    return max_length if size is None else min(size, max_length)


def capped(size: int, limit: int | None) -> int:
    """Limit a size by `reach` or `longest`. A limit of None, 0 or less is no limit."""
    return size if limit is None or limit <= 0 else min(size, limit)


def window_of(history: Tensor, lengths: Tensor, slot: int, earlier: list[int], size: int, reach: int | None) -> Tensor:
    """The last tokens of a row's text, as int64."""
    text = torch.cat((listed(history, lengths, slot).long(), torch.tensor(earlier, dtype=torch.int64)))
    count = capped(len(text) if size < 0 else min(size, len(text)), reach)
    return text[len(text) - count :]


def repeat_lengths(window: Tensor, longest: int | None) -> Tensor:
    """For each token, count how many of the tokens just before it match the window's end, up to `longest`."""
    lengths, places = torch.zeros_like(window), torch.arange(len(window))
    for back in range(1, capped(len(window), longest) + 1):
        places = places[places >= back]
        places = places[window[places - back] == window[-back]]
        if not len(places):
            break
        lengths[places] = back
    return lengths


def example_histories(vocab_size: int) -> Arguments:
    """For a rule's example. Slot 0 ends as it began, 2 has a loop that its drafts continue, and 3 repeats one token."""
    histories = [[9, 8, 1, 2, 4, 6, 7, 9], [1] * 8, [3, 5] * 4, [7] * 8]
    return {"history": example_ids(vocab_size, histories), "lengths": torch.tensor([8, 2, 6, 8], dtype=torch.int32)}
