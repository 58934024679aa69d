"""The random stream of `ops.stream` for a batch of rows, in float32. `seeds` and `positions` are [N]."""

import functools
import sys

import torch
from torch import Tensor

from .devices import on_host
from .integers import arange, high_word, shift_right

_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_FEW_BLOCKS = 700


def _pair(first: int, second: int, like: Tensor) -> Tensor:
    """Two constants as [2, 1, 1], made on the device: a graph cannot capture a copy from the host."""
    return (arange(2, like) * (second - first) + first).view(2, 1, 1)


def philox(c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor, key_low: Tensor, key_high: Tensor) -> Tensor:
    """Philox4x32-10, as [N, 4n]. `c0` is [N, n], and the other words are [N].

    Every tensor is int64. `c0` and `c2` must be below 2^32. In the others and the result, only the low 32 bits count.
    The counter is held as (c0, c2) and (c1, c3), which halves the number of calls.
    """
    multipliers = _pair(_MULTIPLIERS[1], _MULTIPLIERS[0], c0)
    steps = arange(10, c0).view(10, 1, 1, 1) * _pair(*_KEY_STEPS, c0)
    even, odd = torch.stack((c0, c2[:, None].expand_as(c0))), torch.stack((c1, c3))[..., None]
    for key in (torch.stack((key_low, key_high))[..., None] + steps).unbind():
        product = even.flip(0).mul_(multipliers)  # int64 keeps all 64 bits.
        even, odd = high_word(product).bitwise_xor_(odd).bitwise_xor_(key).bitwise_and_(_WORD), product
    return torch.stack((even[0], odd[0], even[1], odd[1]), dim=-1).flatten(1)


def _philox(seeds: Tensor, positions: Tensor, stream: int, blocks: Tensor) -> Tensor:
    """The words of a stream for [N, n] first counter words, as [N, 4n]."""
    zero = torch.zeros_like(positions)
    return philox(blocks, positions, zero + stream, zero, seeds, high_word(seeds))


def _philox_in_integers(seed: int, position: int, stream: int, first_block: int, blocks: int) -> bytes:
    """The same words for one row, as (c0, c1) for every block and then (c2, c3) for every block.

    Each Python integer holds a 64-bit lane per block. For a few rows this costs less than torch's calls alone.
    """
    ones, ramp = _lanes(blocks)
    low, k0, k1 = ones * _WORD, seed & _WORD, seed >> 32 & _WORD
    c0, c1, c2, c3 = ramp + ones * first_block, ones * (position & _WORD), ones * stream, 0
    for _ in range(10):
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1, c2, c3 = (second >> 32 ^ c1 ^ ones * k0) & low, second, (first >> 32 ^ c3 ^ ones * k1) & low, first
        k0, k1 = (k0 + _KEY_STEPS[0]) & _WORD, (k1 + _KEY_STEPS[1]) & _WORD
    return b"".join((even | (odd & low) << 32).to_bytes(8 * blocks, "little") for even, odd in ((c0, c1), (c2, c3)))


@functools.lru_cache(maxsize=16)
def _lanes(count: int) -> tuple[int, int]:
    """1 in every lane, and each lane's own number."""
    return sum(1 << 64 * lane for lane in range(count)), sum(lane << 64 * lane for lane in range(count))


def _words(seeds: Tensor, positions: Tensor, stream: int, blocks: int, first: Tensor | None) -> Tensor:
    rows = seeds.shape[0]
    if on_host(seeds) and 0 < rows * (blocks + 32) <= _FEW_BLOCKS and sys.byteorder == "little":
        keys = zip(seeds.tolist(), positions.tolist(), [[0]] * rows if first is None else first.tolist(), strict=True)
        data = bytearray().join(
            _philox_in_integers(seed, at, stream, start // 4, blocks) for seed, at, (start,) in keys
        )
        return torch.frombuffer(data, dtype=torch.int32).view(rows, 2, blocks, 2).transpose(1, 2).flatten(1)
    counters = arange(blocks, seeds).expand(rows, -1)
    return _philox(seeds, positions.long(), stream, counters if first is None else counters + shift_right(first, 2))


def uniforms(seeds: Tensor, positions: Tensor, stream: int, count: int, first: Tensor | None = None) -> Tensor:
    """[N, count] values of a stream. They start at index 0, or at `first`, which is [N, 1] multiples of 4."""
    return _as_uniforms(_words(seeds, positions, stream, -(-count // 4), first)[:, :count])


def gumbels(seeds: Tensor, positions: Tensor, stream: int, count: int, first: Tensor | None = None) -> Tensor:
    """Gumbel noise made from `uniforms`."""
    return _as_gumbels(uniforms(seeds, positions, stream, count, first))


def gumbels_at(seeds: Tensor, positions: Tensor, stream: int, indices: Tensor) -> Tensor:
    """The values of `gumbels` at any [N, n] indices."""
    words = _philox(seeds, positions.long(), stream, shift_right(indices, 2)).unflatten(1, (-1, 4))
    return _as_gumbels(_as_uniforms(words.gather(2, (indices & 3)[..., None])[..., 0]))


def _as_uniforms(words: Tensor) -> Tensor:
    return (words & 0x7FFFFFFF).float().add_(0.5).mul_(2**-31).clamp_(max=1 - 2**-24)


def _as_gumbels(uniform: Tensor) -> Tensor:
    return uniform.neg_().log1p_().neg_().log_().neg_()
