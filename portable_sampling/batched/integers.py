"""Integer operations that need another form on Ascend. Each gives the same result on every device.

With torch_npu, a graph cannot capture `>>`, `<<` or `^`, and `>>` does not broadcast. Sorts of integers and running
sums of int64 run on the slow AI CPU. So code that runs on a device uses these functions, multiplies in place of `<<`,
calls `bitwise_xor` by name, and counts flags with `cumsum(dtype=torch.int32)`.
"""

import torch
from torch import Tensor

from . import devices

#: A float32 holds any integer of this many bits exactly.
_FLOAT_BITS = 24
#: An int32 holds the sum of 2^20 integers of this many bits.
_SUMMED_BITS = 11


def arange(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def leading(flags: Tensor) -> Tensor:
    """The flags before the first False of each row."""
    return (~flags).cumsum(1, dtype=torch.int32) == 0


def high_word(values: Tensor) -> Tensor:
    """`values >> 32`, for int64."""
    if not devices.on_ascend(values):
        return values >> 32
    return values[..., None].view(torch.int32)[..., 1].long()


def shift_right(values: Tensor, bits: int) -> Tensor:
    """`values >> bits`, for results within 2^24 of zero."""
    if not devices.on_ascend(values):
        return values >> bits
    return (values & -(1 << bits)).float().mul_(2.0**-bits).to(values.dtype)


def bit_field(values: Tensor, first: int, count: int) -> Tensor:
    """The number in `count` bits of each value, from bit `first` up. `count` is at most 24."""
    return shift_right(values & (2 ** (first + count) - 1), first)


def sort_integers(values: Tensor, bits: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    """A stable sort along the last dimension, of values within 2^bits of zero. Returns the values and their order."""
    if not devices.on_ascend(values):
        ordered, order = values.sort(dim=-1, descending=descending, stable=True)
        return ordered, order
    # A radix sort whose digits are floats. The highest digit keeps the sign.
    order = arange(values.shape[-1], values).expand_as(values)
    for first in range(0, bits, _FLOAT_BITS):
        is_highest = first + _FLOAT_BITS >= bits
        digits = shift_right(values, first) if is_highest else bit_field(values, first, _FLOAT_BITS)
        by_digit = digits.float().sort(dim=-1, descending=descending, stable=True).indices
        values, order = values.gather(-1, by_digit), order.gather(-1, by_digit)
    return values, order


def largest_integers(values: Tensor, k: int, bits: int) -> Tensor:
    """`values.topk(k).values`, for values within 2^bits of zero."""
    if not devices.on_ascend(values):
        return values.topk(k).values
    return sort_integers(values, bits, descending=True)[0][..., :k]


def running_sums(values: Tensor, bits: int) -> Tensor:
    """`values.cumsum(-1)`, for up to 2^20 int64 values in each row, from 0 to below 2^bits."""
    if not devices.on_ascend(values):
        return values.cumsum(-1)
    sums = torch.zeros_like(values)
    for first in range(0, bits, _SUMMED_BITS):
        sums += bit_field(values, first, _SUMMED_BITS).cumsum(-1, dtype=torch.int32).long() * 2**first
    return sums
