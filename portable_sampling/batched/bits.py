"""Sets of tokens as int32 words, in the layout of a grammar mask: token t is bit `t % 32` of word `t // 32`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .integers import shift_right


def _bit_values(like: Tensor) -> Tensor:
    """`1 << bit` for the 32 bits of an int32. They are built from floats' exponents, because Ascend must not shift."""
    bit = torch.arange(32, dtype=torch.int32, device=like.device)
    powers = ((bit + 127) * 2**23).view(torch.float32)
    return powers.masked_fill(bit == 31, -(2.0**31)).int()


def word_and_bit(ids: Tensor) -> tuple[Tensor, Tensor]:
    """For int64 ids in the vocabulary: the number of each one's word, and an int32 with only its bit set."""
    return shift_right(ids, 5), _bit_values(ids)[ids & 31]


def unpack_bits(words: Tensor, vocab_size: int) -> Tensor:
    """[..., W] words as [..., vocab_size] flags. Tokens past the last word are False."""
    flags = ((words[..., None] & _bit_values(words)) != 0).flatten(-2)[..., :vocab_size]
    missing = vocab_size - flags.shape[-1]
    return pad(flags, (0, missing)) if missing else flags


def pack_bits(flags: Tensor) -> Tensor:
    """[..., V] flags as [..., W] words. It needs one int32 of scratch for each flag."""
    if spare := -flags.shape[-1] % 32:
        flags = pad(flags, (0, spare))
    return (torch.unflatten(flags, -1, (-1, 32)) * _bit_values(flags)).sum(-1, dtype=torch.int32)
