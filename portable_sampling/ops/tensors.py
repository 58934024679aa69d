"""The tensor types that annotate the ops' arguments. The argument checks are derived from these annotations.

In a shape, N is the number of rows of logits, V the size of the vocabulary, and W = ceil(V / 32) the words in a mask. R
is the number of request slots, B the number of requests in this step, and S the most drafts that one request has. Any
other name is a size that the caller chooses. It must be the same in every argument of one call.
"""

from typing import Annotated

import torch
from torch import Tensor

ID_BITS = 20
MAX_VOCAB = 1 << ID_BITS
MAX_ROWS = 16_384
MAX_DRAFTS = 64
MAX_STRIDE = 2**30 - 1

LOGIT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int32, torch.int64)


class Layout:
    """A tensor's dimensions, such as "B S" or "B+1", and the dtypes it may have."""

    def __init__(self, shape: str, *dtypes: torch.dtype) -> None:
        self.shape = f"[{', '.join(shape.split())}]"
        self.dims = tuple((name, int(extra or 0)) for name, _, extra in (dim.partition("+") for dim in shape.split()))
        self.dtypes = dtypes


Logits = Annotated[Tensor, Layout("N V", *LOGIT_DTYPES)]
RowIndex = Annotated[Tensor, Layout("N", *INDEX_DTYPES)]
RowTokens = Annotated[Tensor, Layout("N n", *INDEX_DTYPES)]
RowFloat = Annotated[Tensor, Layout("N", torch.float32)]
Marks = Annotated[Tensor, Layout("N 8", torch.int32)]
RowMask = Annotated[Tensor, Layout("N W'", torch.int32)]

RequestIndex = Annotated[Tensor, Layout("B", *INDEX_DTYPES)]
RequestTokens = Annotated[Tensor, Layout("B n", *INDEX_DTYPES)]
Drafts = Annotated[Tensor, Layout("B S", *INDEX_DTYPES)]
Parents = Annotated[Tensor, Layout("B S", *INDEX_DTYPES)]
RowStarts = Annotated[Tensor, Layout("B+1", *INDEX_DTYPES)]
DraftLogits = Annotated[Tensor, Layout("R S V'", *LOGIT_DTYPES)]
DraftColumns = Annotated[Tensor, Layout("V", torch.int32)]

Mask = Annotated[Tensor, Layout("M W'", torch.int32)]
MaskRows = Annotated[Tensor, Layout("M", *INDEX_DTYPES)]

SlotFloat = Annotated[Tensor, Layout("R", torch.float32)]
SlotInt = Annotated[Tensor, Layout("R", torch.int32)]
SlotIndex = Annotated[Tensor, Layout("R", *INDEX_DTYPES)]
Seeds = Annotated[Tensor, Layout("R", torch.int64)]
Seen = Annotated[Tensor, Layout("R W", torch.int32)]
Counts = Annotated[Tensor, Layout("R V", torch.int32)]
History = Annotated[Tensor, Layout("R L", torch.int32)]
BiasIds = Annotated[Tensor, Layout("R biased", torch.int32)]
BiasValues = Annotated[Tensor, Layout("R biased", torch.float32)]
AllowedIds = Annotated[Tensor, Layout("R allowed", torch.int32)]
StopIds = Annotated[Tensor, Layout("R stops", torch.int32)]
BadWordIds = Annotated[Tensor, Layout("R word_tokens", torch.int32)]
BadWordOffsets = Annotated[Tensor, Layout("R words+1", torch.int32)]


def words_for(vocab_size: int) -> int:
    """How many int32 words hold one bit per token."""
    return -(-vocab_size // 32)
