"""Floats as integers: keys that order as they do, and masses that add exactly."""

import torch
from torch import Tensor

from ...batched.integers import high_word
from ...ops.rows import LARGEST, clean
from ...ops.tensors import ID_BITS, MAX_VOCAB

#: A `ranked` key has this many bits.
RANKED_BITS = 32 + ID_BITS
#: No mass has more bits than this.
MASS_BITS = 43
#: The best token's mass. A whole vocabulary of them fits an int64.
UNIT = 2.0 ** (MASS_BITS - 1)

_INTEGERS = {torch.float32: torch.int32, torch.float16: torch.int16, torch.bfloat16: torch.int16}


def _reflect(bits: Tensor) -> Tensor:
    """Sign and magnitude to two's complement, or back. The two zeros meet."""
    return torch.where(bits < 0, torch.iinfo(bits.dtype).min - bits, bits)


def keys_of(values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """int32 keys of clean values that `dtype` holds exactly. A 16-bit type has 16-bit keys."""
    return _reflect(values.to(dtype).view(_INTEGERS[dtype])).int()


def values_of(keys: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return clean(_reflect(keys.to(_INTEGERS[dtype])).view(dtype))


def ranked(values: Tensor, ids: Tensor) -> Tensor:
    """Keys that order by value, and equal values by falling id. The key 0 is below all of them."""
    return (keys_of(values).long() + 2**31) * MAX_VOCAB + (MAX_VOCAB - 1 - ids)


def value_in(keys: Tensor) -> Tensor:
    """The value of a `ranked` key, and -inf for the key 0."""
    value_keys = high_word(keys * 2 ** (32 - ID_BITS)) & 0xFFFFFFFF
    return values_of((value_keys - 2**31).clamp(min=1 - 2**31))


def id_in(keys: Tensor) -> Tensor:
    return MAX_VOCAB - 1 - (keys & (MAX_VOCAB - 1))


def scores_of(values: Tensor, best: Tensor, temperature: Tensor | float = 1.0) -> Tensor:
    """A row with nothing left stays all -inf."""
    return (values - best.clamp(min=-LARGEST)).div_(temperature)


def masses_of(scores: Tensor) -> Tensor:
    # Whatever is clamped rounds to 0, and a CPU's exponential is slow far below that.
    return scores.clamp(min=-64.0).exp_().mul_(UNIT).round_().long()
