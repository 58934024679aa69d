"""Integer forms of floats, for the collectives: keys that sort in the same order, and masses that add exactly."""

import torch
from torch import Tensor

from ...batched.integers import high_word
from ...ops.rows import LARGEST, clean
from ...ops.tensors import ID_BITS, MAX_VOCAB

#: A `ranked` key has this many bits.
RANKED_BITS = 32 + ID_BITS
#: No mass has more bits than this.
MASS_BITS = 43
#: The best token's mass. The sum over a whole vocabulary still fits in an int64.
UNIT = 2.0 ** (MASS_BITS - 1)

_INTEGERS = {torch.float32: torch.int32, torch.float16: torch.int16, torch.bfloat16: torch.int16}


def _reflect(bits: Tensor) -> Tensor:
    """Convert sign-and-magnitude bits to two's complement, or back. Both 0.0 and -0.0 become 0."""
    return torch.where(bits < 0, torch.iinfo(bits.dtype).min - bits, bits)


def keys_of(values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return int32 keys for values without NaN that `dtype` holds exactly. A 16-bit dtype gives 16-bit keys."""
    return _reflect(values.to(dtype).view(_INTEGERS[dtype])).int()


def values_of(keys: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return clean(_reflect(keys.to(_INTEGERS[dtype])).view(dtype))


def ranked(values: Tensor, ids: Tensor) -> Tensor:
    """Pack each value and its id into one positive key. Keys sort by value, and in a tie the lower id is larger."""
    return (keys_of(values).long() + 2**31) * MAX_VOCAB + (MAX_VOCAB - 1 - ids)


def value_in(keys: Tensor) -> Tensor:
    """Unpack the value of a `ranked` key. The key 0, which stands for no token, gives -inf."""
    value_keys = high_word(keys * 2 ** (32 - ID_BITS)) & 0xFFFFFFFF
    return values_of((value_keys - 2**31).clamp(min=1 - 2**31))


def id_in(keys: Tensor) -> Tensor:
    return MAX_VOCAB - 1 - (keys & (MAX_VOCAB - 1))


def scores_of(values: Tensor, best: Tensor, temperature: Tensor | float = 1.0) -> Tensor:
    """`(value - best) / temperature`. A row in which every token is banned stays all -inf."""
    return (values - best.clamp(min=-LARGEST)).div_(temperature)


def masses_of(scores: Tensor) -> Tensor:
    # A score of -64 already rounds to a mass of 0, and a CPU computes the exponential of much lower ones slowly.
    return scores.clamp(min=-64.0).exp_().mul_(UNIT).round_().long()
