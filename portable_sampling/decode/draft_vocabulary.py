"""`DraftVocabulary` maps the columns of a draft model's logits to the target model's tokens."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import values
from ..ops.tensors import MAX_VOCAB


class DraftVocabulary:
    """The reduced vocabulary of a draft model. Give either `token_ids` or `offsets`; it is checked once, on the host.

    Args:
        vocab_size: the size of the target model's vocabulary.
        token_ids: column c of the draft model's logits is the target's token `token_ids[c]`.
        offsets: column c is the target's token `c + offsets[c]`. EAGLE-3's `d2t` has this form.
        device: the device for the two tensors. The default is that of the given tensor, or the CPU for a list.

    Example:
        vocabulary = ps.DraftVocabulary(5, offsets=[1, 2])
        assert vocabulary.token_ids.tolist() == [1, 3] and vocabulary.columns.tolist() == [-1, 0, -1, 1, -1]
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        token_ids: Tensor | Sequence[int] | None = None,
        offsets: Tensor | Sequence[int] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        vocab_size = values.integer("vocab_size", vocab_size, 1, MAX_VOCAB)
        name, given = ("offsets", offsets) if token_ids is None else ("token_ids", token_ids)
        if given is None or (token_ids is not None and offsets is not None):
            raise TypeError("DraftVocabulary takes either token_ids or offsets. EAGLE-3's d2t holds offsets")
        if device is None:
            device = given.device if isinstance(given, Tensor) else "cpu"
        entries = values.in_order(name, given.tolist() if isinstance(given, Tensor) else given, "ints")
        ids = [values.integer(f"an entry of {name}", entry, -MAX_VOCAB, MAX_VOCAB) for entry in entries]
        if offsets is not None:
            ids = [column + offset for column, offset in enumerate(ids)]
        _check_ids(name, ids, vocab_size)

        #: int64 [V']: the target's token for each column. Index it with the columns that were drawn to get `drafts`.
        self.token_ids = torch.tensor(ids, dtype=torch.int64, device=device)
        #: int32 [V]: the column of each of the target's tokens, or -1 if it has none. Pass it as `draft_columns`.
        self.columns = torch.full((vocab_size,), -1, dtype=torch.int32, device=device)
        self.columns[self.token_ids] = torch.arange(len(ids), dtype=torch.int32, device=device)


def _check_ids(name: str, ids: list[int], vocab_size: int) -> None:
    if not ids:
        raise ValueError(f"{name} is empty")
    hint = "If it holds ids, pass token_ids=" if name == "offsets" else "EAGLE-3's d2t holds offsets: pass offsets="
    for column, token in enumerate(ids):
        if not 0 <= token < vocab_size:
            raise ValueError(f"{name} makes column {column} token {token}, but vocab_size is {vocab_size}. {hint}")
    [(token, count)] = Counter(ids).most_common(1)
    if count > 1:
        raise ValueError(f"{name} gives token {token} to {count} columns. {hint}")
