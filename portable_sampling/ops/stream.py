"""The random stream. It is part of the interface: a seed's tokens never change between releases."""

import torch
from torch import Tensor

TILE = 128

# Each kind of draw uses two streams. The one named here picks the tile, and the next one picks the token in it.
DRAW_STREAM = 0
RESIDUAL_STREAM = 3
DRAFT_STREAM = 5
# This stream's first number decides whether a draft is accepted.
ACCEPT_STREAM = 2

_WORD = 0xFFFFFFFF


def philox(counter: tuple[Tensor, ...], key: tuple[int, int]) -> Tensor:
    """Philox4x32-10. The counter is four int64 tensors of 32-bit words, and the outputs form a new last dimension."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57  # int64 keeps all 64 bits of each product.
        c0, c1, c2, c3 = (
            (second >> 32 & _WORD) ^ c1 ^ k0,
            second & _WORD,
            (first >> 32 & _WORD) ^ c3 ^ k1,
            first & _WORD,
        )
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return torch.stack((c0, c1, c2, c3), dim=-1)


def uniform(seed: int, position: int, stream: int, index: Tensor) -> Tensor:
    """Return a float64 value strictly between 0 and 1 for each int64 index."""
    counter = (index // 4, *(torch.full_like(index, word) for word in (position & _WORD, stream, 0)))
    word = philox(counter, (seed & _WORD, seed >> 32 & _WORD)).gather(-1, (index % 4)[..., None])[..., 0]
    return (((word & 0x7FFFFFFF).double() + 0.5) / 2**31).clamp(max=1 - 2**-24)


def gumbel(seed: int, position: int, stream: int, index: Tensor) -> Tensor:
    """Return Gumbel noise. Large noise comes from small uniform values, which float32 holds most precisely."""
    return -torch.log(-torch.log1p(-uniform(seed, position, stream, index)))
